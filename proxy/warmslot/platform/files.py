"""The folder that lives in memory, links, and locks on folders. These functions raise OSError."""

import fcntl
import os
from pathlib import Path

RAM_FOLDER = Path("/dev/shm")
"""macOS has none."""


def link(path: Path, target: Path) -> None:
    """Make `path` another name for `target`, which may be on another file system, or not there yet."""
    path.symlink_to(target)


def lock_folder(path: Path) -> int:
    """Returns a descriptor that holds the lock until it is closed. It does not wait for another holder.

    Other users can make names in a temporary folder, so only a real folder of our own user is taken.
    """
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if os.fstat(descriptor).st_uid != os.geteuid():
            raise PermissionError(f"{path} belongs to another user")
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
