"""Starting, limiting and ending child processes, so that none outlives Warmslot, even when Warmslot is killed.

A small shell, the guard, waits on a pipe that only Warmslot holds open. The kernel closes the pipe however Warmslot
ends, and the guard then acts. Unlike a parent-death signal, this works on macOS too.

Each child gets a session of its own. That keeps the terminal's Ctrl-C from it, so running requests can finish.
"""

import asyncio
import contextlib
import mmap
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import psutil

# The guard stays in the command's process group, so the group's id can't have passed to anyone else.
_GUARDED = 'exec 3<&0; (trap "" TERM; read _ <&3; kill -KILL 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
_SWEEPER = 'trap "" TERM HUP; read _; rm -rf -- "$1"'
_CLEAN_UP_SECONDS = 1.0
_OVERRUN_SECONDS = 0.5


async def start_guarded(command: Sequence[str], **options: Any) -> asyncio.subprocess.Process:
    """Its process group is killed when its `stdin` is closed. `options` are those of `subprocess.Popen`."""
    guarded = ["/bin/sh", "-c", _GUARDED, "orphan-guard", *command]
    return await asyncio.create_subprocess_exec(*guarded, stdin=subprocess.PIPE, start_new_session=True, **options)


def start_python(*arguments: str) -> subprocess.Popen[bytes]:
    """A child with pipes for its input and output. It must end by itself when its input closes."""
    # -P keeps files in the user's working directory from shadowing modules.
    command = [sys.executable, "-P", *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)


@contextlib.contextmanager
def removed_at_exit(folder: Path) -> Iterator[None]:
    """Removes a folder when the block or this process ends."""
    sweeper = ["/bin/sh", "-c", _SWEEPER, "sweeper", str(folder)]
    with subprocess.Popen(sweeper, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True):
        yield


def end_group(pid: int, *, force: bool) -> None:
    """Ask a guarded process and its children to end, or kill them."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL if force else signal.SIGTERM)


def ending_signal(status: int) -> str | None:
    """The name of the signal that ended a child, from its return code."""
    return signal.Signals(-status).name if status < 0 else None


def private_bytes(memory: Any) -> int:
    """From psutil's `memory_info`: resident memory that no file backs. Only Linux tells, and elsewhere it is 0."""
    return int(memory.rss - memory.shared) if psutil.LINUX else 0


def bytes_read(process: psutil.Process) -> int:
    """A count that grows while a process reads files, or pages them in. macOS counts only the latter."""
    if sys.platform == "darwin":
        return process.memory_info().pageins * mmap.PAGESIZE
    else:  # noqa: RET505
        with contextlib.suppress(psutil.AccessDenied, AttributeError):  # Some kernels keep no such counts.
            counters = process.io_counters()
            return counters.read_chars + counters.read_bytes
        return 0


def limit_memory(pid: int, size: int) -> None:
    """Make a child's allocations fail beyond `size` bytes. Call it before the child has input. macOS has no limit."""
    if sys.platform == "linux":
        with contextlib.suppress(psutil.Error):  # The child has ended, or has a lower limit already.
            psutil.Process(pid).rlimit(psutil.RLIMIT_DATA, (size, size))


class OutOfTime(BaseException):
    """No `Exception`, so that the interrupted code does not take it for a fault of its own."""


@contextlib.contextmanager
def cpu_limit(seconds: float) -> Iterator[None]:
    """In a child's main thread: raise OutOfTime once the block has used this much CPU."""

    def give_up(*_: object) -> NoReturn:
        raise OutOfTime

    signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    # The second timer's signal ends the process, in case C code never lets the first one's handler run.
    signal.setitimer(signal.ITIMER_PROF, seconds + _OVERRUN_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def exit_with_parent() -> None:
    """In a child of `start_python` that reads no input: exit when that input closes."""

    def watch() -> None:
        os.read(0, 1)
        # Unwinding lets the child remove its partial files, but native code may never notice the signal.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        time.sleep(_CLEAN_UP_SECONDS)
        os._exit(1)

    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    threading.Thread(target=watch, daemon=True).start()
