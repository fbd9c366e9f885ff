"""What differs by operating system."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from warmslot.platform import processes

SENTENCE = "Warmslot runs on Linux and macOS. On Windows, run it in WSL.\n"
ON_WINDOWS = """
# These libraries need POSIX on Linux, and have other code for Windows.
import asyncio, filelock, platformdirs, psutil
import os, runpy, signal, socket, sys, types
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "readline", "resource", "termios", "uvloop"]))
del os.getuid, os.geteuid, os.killpg, os.O_NOFOLLOW, os.O_NONBLOCK, signal.SIGHUP, signal.SIGKILL, socket.AF_UNIX
from warmslot import platform
platform.os = types.SimpleNamespace(name="nt")
"""
SIGNALLED = """
import asyncio, os, signal, sys
from warmslot.platform import event_loop

async def main():
    event_loop.handle_signals(stop=lambda: print("stop", flush=True), reload=lambda: print("reload", flush=True))
    print("ready", flush=True)
    await asyncio.to_thread(sys.stdin.read)

os.close(os.open(sys.argv[1], os.O_RDWR))  # The first terminal that a session's leader opens becomes its own.
signal.signal(signal.SIGHUP, getattr(signal, sys.argv[2]))
event_loop.run(main())
"""


@pytest.mark.parametrize(
    "start",
    [
        "from warmslot.cli import app; app(['check'])",
        "from warmslot.cli import app; app(['server', 'install'])",
        "sys.argv[1:] = ['serve']; runpy.run_module('warmslot', run_name='__main__')",
        "from warmslot.cli.drop_in import main; main()",
    ],
)
def test_a_system_without_posix_modules_gets_a_sentence(start):
    outcome = subprocess.run([sys.executable, "-c", ON_WINDOWS + start], capture_output=True, text=True)
    assert (outcome.returncode, outcome.stderr) == (1, SENTENCE)


def test_git_bash_gets_the_same_sentence():
    script = Path(__file__).parents[2] / "scripts/run.sh"
    outcome = subprocess.run([script, "--help"], env=os.environ | {"OSTYPE": "msys"}, capture_output=True, text=True)
    assert (outcome.returncode, outcome.stderr) == (1, SENTENCE)


@pytest.mark.parametrize(
    ("has_terminal", "at_start", "outcome"),
    [(True, "SIG_DFL", "stop"), (True, "SIG_IGN", "reload"), (False, "SIG_DFL", "reload")],
    ids=["terminal", "nohup", "service"],
)
def test_sighup_stops_only_what_has_lost_its_terminal(has_terminal, at_start, outcome):
    with ExitStack() as stack, ExitStack() as window:
        ends = pty.openpty()
        for end in ends:
            window.callback(os.close, end)
        command = [sys.executable, "-c", SIGNALLED, os.ttyname(ends[1]) if has_terminal else os.devnull, at_start]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        child = stack.enter_context(subprocess.Popen(command, start_new_session=True, **pipes))
        assert child.stdout.readline() == "ready\n"
        child.send_signal(signal.SIGHUP)
        assert child.stdout.readline() == "reload\n"
        window.close()
        child.send_signal(signal.SIGHUP)
        assert child.stdout.readline() == f"{outcome}\n"
        child.send_signal(signal.SIGHUP)
        assert "stop" not in child.communicate()[0]


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the limit.")
@pytest.mark.parametrize(("megabytes", "status"), [(10, 0), (200, 1)])
def test_a_child_cannot_take_more_than_its_memory_limit(megabytes, status):
    with processes.start_python("-c", "bytearray(int(input()) << 20)") as child:
        processes.limit_memory(child.pid, 100 << 20)
        child.communicate(b"%d\n" % megabytes)
    assert child.returncode == status
