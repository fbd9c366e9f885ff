"""What systemd and launchd need, to run a command for one user. No I/O."""

import os
import plistlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from warmslot.platform import machine

MARK = "Written by `warmslot service install`, which replaces this file."
NAME = "warmslot"
STOP_SECONDS = 120
"""For running requests to end, and slots to be saved."""

_UNIT = """\
# {mark}
[Unit]
Description=Warmslot, an OpenAI endpoint for llama.cpp

[Service]
ExecStart={command}
ExecReload=kill -HUP $MAINPID
Restart=on-failure
RestartSec=5
{environment}
# Only Warmslot gets SIGTERM: its servers must stay up while their slots are saved.
KillMode=mixed
TimeoutStopSec={stop_seconds}
OOMPolicy=continue

[Install]
WantedBy=default.target
"""


@dataclass(frozen=True)
class Systemd:
    path: Path

    hint = f"Its log: journalctl --user -u {NAME} -f\nTo keep it running after you log out: loginctl enable-linger"
    stop = ("systemctl", "--user", "disable", "--now", NAME)
    reread = (("systemctl", "--user", "daemon-reload"),)
    lingers = None
    """A command that succeeds until a stopped service has gone. `systemctl` waits for that by itself."""
    start = ("systemctl", "--user", "enable", "--now", NAME)

    def text(self, command: Sequence[str], env: Mapping[str, str]) -> str:
        # With the colon, systemd leaves a $ in the arguments alone.
        words = " ".join(map(_quoted, [f":{command[0]}", *command[1:]]))
        lines = "".join(f"Environment={_quoted(f'{name}={value}')}\n" for name, value in env.items())
        return _UNIT.format(mark=MARK, command=words, environment=lines, stop_seconds=STOP_SECONDS)


@dataclass(frozen=True)
class Launchd:
    path: Path
    log: Path

    reread = ()

    @property
    def hint(self) -> str:
        return f"Its log: {self.log}"

    @property
    def stop(self) -> Sequence[str]:
        return "launchctl", "bootout", f"gui/{os.getuid()}/{NAME}"

    @property
    def lingers(self) -> Sequence[str]:
        """`bootout` returns at once, and `bootstrap` fails for as long as the label is known."""
        return "launchctl", "print", f"gui/{os.getuid()}/{NAME}"

    @property
    def start(self) -> Sequence[str]:
        return "launchctl", "bootstrap", f"gui/{os.getuid()}", str(self.path)

    def text(self, command: Sequence[str], env: Mapping[str, str]) -> str:
        agent = {
            "Label": NAME,
            "Comment": MARK,
            "ProgramArguments": list(command),
            "EnvironmentVariables": dict(env),
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ExitTimeOut": STOP_SECONDS,
            "ProcessType": "Interactive",  # Or launchd would throttle its CPU and disk.
            **dict.fromkeys(("StandardOutPath", "StandardErrorPath"), str(self.log)),
        }
        return plistlib.dumps(agent).decode()


def service_manager() -> Systemd | Launchd:
    if machine.is_macos():
        library = Path.home() / "Library"
        return Launchd(library / "LaunchAgents" / f"{NAME}.plist", library / "Logs" / f"{NAME}.log")
    return Systemd(platformdirs.user_config_path("systemd") / "user" / f"{NAME}.service")


def _quoted(word: str) -> str:
    escapes = {"\\": "\\\\", '"': '\\"', "%": "%%", "\n": "\\n", "\r": "\\r"}
    return f'"{word.translate(str.maketrans(escapes))}"'
