"""Locks on files that several processes may share. The kernel frees one however its holder ends."""

from pathlib import Path
from typing import BinaryIO


def hold(path: Path, *, shared: bool = False) -> BinaryIO:
    """Wait for the lock. It is held until the file is closed."""
    import fcntl

    file = path.open("ab")
    fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
    return file


def is_free(path: Path, *, shared: bool = False) -> bool:
    """Whether `hold` would not have to wait."""
    import fcntl

    with path.open("ab") as file:
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True
