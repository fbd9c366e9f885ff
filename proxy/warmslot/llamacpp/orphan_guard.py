"""Ending what Warmslot started, even when Warmslot is killed.

A small shell waits on a pipe that only Warmslot holds open. The kernel closes the pipe however Warmslot
ends, and the shell then acts. Unlike a parent-death signal, this works on macOS too.
"""

import contextlib
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

# The guard stays in the command's process group, so the group's id can't have passed to anyone else.
_GUARDED = 'exec 3<&0; (trap "" TERM; read _ <&3; kill -KILL 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
_SWEEPER = 'trap "" TERM HUP; read _; rm -rf -- "$1"'


def guarded(command: Sequence[str]) -> list[str]:
    """A command whose process group is killed when its standard input closes. Start it in a new session."""
    return ["/bin/sh", "-c", _GUARDED, "orphan-guard", *command]


@contextlib.contextmanager
def removed_at_exit(folder: Path) -> Iterator[None]:
    """Removes a folder when the block or this process ends."""
    sweeper = ["/bin/sh", "-c", _SWEEPER, "sweeper", str(folder)]
    with subprocess.Popen(sweeper, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True):
        yield
