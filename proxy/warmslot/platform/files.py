"""The folder that lives in memory, links, and locks on folders. These functions raise OSError."""

import contextlib
import fcntl
import os
import tempfile
from pathlib import Path

RAM_FOLDER = Path("/dev/shm")
"""macOS has none."""


def link(path: Path, target: Path) -> None:
    """Make `path` another name for `target`, which may be on another file system, or not there yet."""
    path.symlink_to(target)


def can_hard_link(folder: Path, other: Path) -> bool:
    """Whether one file can have a name in both. Only a trial tells: two mounts of one device can't."""
    with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(dir=other) as file:
        name = folder / Path(file.name).name
        name.hardlink_to(file.name)
        name.unlink()
        return True
    return False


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
