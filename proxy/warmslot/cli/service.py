"""`warmslot service`."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from warmslot.cli.common import (
    ConfigOption,
    ContextOption,
    FlagsArgument,
    ListenOption,
    ModelOption,
    PresetOption,
    ServingCommand,
    reporting,
    server_flags,
)
from warmslot.config.reference import is_on_hub
from warmslot.errors import SetupError
from warmslot.platform.services import MARK, STOP_SECONDS, Launchd, Systemd, service_manager

if TYPE_CHECKING:
    from warmslot.config.schema import Config

app = typer.Typer(help="Run Warmslot whenever you are logged in, with systemd or launchd.", no_args_is_help=True)

_KEPT = re.compile(r"PATH|PYTHONPATH|LD_LIBRARY_PATH|XDG_(DATA|CACHE)_HOME|\w+_VISIBLE_DEVICES|(WARMSLOT|HF|GGML)_\w+")
"""A service does not get the shell's environment, and without these it would find other programs, models or GPUs."""


@app.command(cls=ServingCommand)
@reporting
def install(
    config: ConfigOption = None,
    model: ModelOption = None,
    listen: ListenOption = None,
    preset: PresetOption = None,
    context: ContextOption = None,
    flags: FlagsArgument = None,
) -> None:
    """Start `warmslot serve` with these options, now and at every login."""
    from warmslot.config_loader import ConfigSource

    manager = service_manager()
    flags = server_flags(flags)
    settings = ConfigSource(config, model, listen, preset=preset, context=context, flags=flags).load().config
    options = {
        "--config": config and config.absolute(),
        "--model": model and (model if is_on_hub(model) else Path(model).expanduser().absolute()),
        "--listen": listen,
        "--preset": preset,
        "--context": context,
    }
    arguments = [str(word) for flag, value in options.items() if value for word in (flag, value)]
    if flags:
        arguments += ["--", *flags]
    env = _environment(settings, config)
    text = manager.text([sys.executable, "-m", "warmslot", "serve", *arguments], env)
    if _is_installed(manager.path):
        with contextlib.suppress(SetupError):  # It may not be running.
            _run(manager.stop)
        _wait_until_gone(manager)
    try:
        manager.path.parent.mkdir(parents=True, exist_ok=True)
        manager.path.touch(mode=0o600)  # The environment may hold keys.
        manager.path.write_text(text, "utf-8", "surrogateescape")
    except OSError as error:
        raise SetupError(f"Can't write {manager.path}: {error.strerror}.") from None
    typer.echo(f"Wrote {manager.path}, with the present values of {', '.join(sorted(env))}.")
    for command in (*manager.reread, manager.start):
        _run(command)
    typer.echo(f"Warmslot is starting. The status page is {settings.listen.url}/ui\n{manager.hint}")


@app.command()
@reporting
def remove() -> None:
    """Stop the service and remove it. Models, snapshots and the configuration stay."""
    manager = service_manager()
    if not _is_installed(manager.path):
        typer.echo("No service is installed.")
        return
    try:
        _run(manager.stop)
    except SetupError as error:
        typer.echo(f"It may not have been running. {error}", err=True)
    _wait_until_gone(manager)
    manager.path.unlink()
    with contextlib.suppress(SetupError):
        for command in manager.reread:
            _run(command)
    typer.echo(f"Removed {manager.path}.")


def _environment(settings: "Config", file: Path | None) -> dict[str, str]:
    """Credentials are kept only if the configuration needs them."""
    text = file.read_bytes().replace(b"\0", b"") if file else b""  # UTF-16 has NULs.
    needed = {name.decode() for name in re.findall(rb"\$\{(\w+)", text)}
    if (settings.cache.shared or "").startswith("s3://"):
        needed.update(name for name in os.environ if name.startswith("AWS_"))
    if any(model.kubernetes for model in settings.models.values()):
        needed.add("KUBECONFIG")
    return {name: value for name, value in os.environ.items() if _KEPT.fullmatch(name) or name in needed}


def _is_installed(path: Path) -> bool:
    if path.exists() and MARK.encode() not in path.read_bytes():
        raise SetupError(f"{path} was not written by this command, and is left alone. Move it away first.")
    return path.exists()


def _wait_until_gone(manager: Systemd | Launchd) -> None:
    """The manager kills a service that takes longer than `STOP_SECONDS`."""
    deadline = time.monotonic() + STOP_SECONDS + 5
    with contextlib.suppress(SetupError):
        while manager.lingers and time.monotonic() < deadline:
            _run(manager.lingers)
            time.sleep(0.2)


def _run(command: Sequence[str]) -> None:
    try:
        subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise SetupError(f"There is no `{command[0]}` here to run the service. Run `warmslot serve` instead.") from None
    except subprocess.CalledProcessError as error:
        raise SetupError(f"`{shlex.join(command)}` failed: {error.stderr.strip()}") from None
