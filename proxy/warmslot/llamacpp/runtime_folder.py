"""The private folder for the servers' sockets, their templates and the snapshots in memory."""

import contextlib
import fcntl
import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from warmslot.errors import SetupError
from warmslot.llamacpp.orphan_guard import removed_at_exit

log = logging.getLogger(__name__)

SHARED_MEMORY = Path("/dev/shm")
MIN_FREE_BYTES = 8 * 1024**2
_PREFIX = "warmslot-run-"
"""The first release, which locks no folder and may be running, never makes such a name."""


class RuntimeFolder:
    """It is locked for as long as its process lives, which tells it from a leftover."""

    def __init__(self, parent: Path) -> None:
        self.path = parent / f"{_PREFIX}{secrets.token_hex(4)}"
        self._lock: int | None = None

    def make(self) -> None:
        """Call this before each use: systemd empties /dev/shm when its owner logs out. Raises OSError."""
        self.path.mkdir(mode=0o700, exist_ok=True)
        if self._lock is None or not os.path.samestat(os.fstat(self._lock), self.path.lstat()):
            self.unlock()
            self._lock = _lock(self.path)
            self.path.chmod(0o700)

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
        self._lock = None


@contextlib.contextmanager
def runtime_folder() -> Iterator[RuntimeFolder]:
    """A folder that does not outlive this process. It is in memory where the system allows."""
    folder = _first_with_room()
    with removed_at_exit(folder.path):
        try:
            yield folder
        finally:
            shutil.rmtree(folder.path, ignore_errors=True)
            folder.unlock()


def remove_leftovers() -> None:
    """A kill of a whole process tree or cgroup ends the guards too, before they can act."""
    for parent in _parents():
        for path in parent.glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                stack.callback(os.close, _lock(path))
                _end_servers_of(path)
                shutil.rmtree(path)
                log.info("Removed %s, which a killed Warmslot left.", path)


def _parents() -> list[Path]:
    parents = [SHARED_MEMORY] if os.access(SHARED_MEMORY, os.W_OK) else []
    with contextlib.suppress(FileNotFoundError):  # A read-only container may have none.
        parents.append(Path(tempfile.gettempdir()))
    return parents


def _first_with_room() -> RuntimeFolder:
    remove_leftovers()
    for parent in _parents():
        try:
            if shutil.disk_usage(parent).free < MIN_FREE_BYTES:
                raise OSError(f"it has less than {MIN_FREE_BYTES >> 20} MB free")
            (folder := RuntimeFolder(parent)).make()
        except OSError as error:
            log.warning("Can't keep sockets and snapshots in %s: %s.", parent, error.strerror or error)
        else:
            return folder
    raise SetupError(f"There is no room for a runtime folder. Free some in {SHARED_MEMORY}, or set TMPDIR.")


def _lock(path: Path) -> int:
    """Others can make names in the same parent, so only a real folder of our own user is taken."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if os.fstat(descriptor).st_uid != os.geteuid():
            raise PermissionError(f"{path} belongs to another user")
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _end_servers_of(folder: Path) -> None:
    for process in psutil.process_iter(["cmdline"]):
        match process.info["cmdline"]:
            case [*_, "--host", socket] if Path(socket).parent == folder:
                with contextlib.suppress(psutil.Error):
                    process.kill()
