"""The private folder for the servers' sockets, their templates and the snapshots in memory."""

import contextlib
import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from warmslot.errors import SetupError
from warmslot.platform.files import RAM_FOLDER, lock_folder
from warmslot.platform.processes import removed_at_exit

log = logging.getLogger(__name__)

MIN_FREE_BYTES = 8 * 1024**2
_PREFIX = "warmslot-run-"
"""The first release, which locks no folder and may be running, never makes such a name."""


class RuntimeFolder:
    """It is locked for as long as its process lives, which tells it from a leftover."""

    def __init__(self, parent: Path) -> None:
        self.path = parent / f"{_PREFIX}{secrets.token_hex(4)}"
        self.is_in_ram = parent == RAM_FOLDER
        self._lock: int | None = None

    def make(self) -> None:
        """Call this before each use: systemd empties /dev/shm when its owner logs out. Raises OSError."""
        self.path.mkdir(mode=0o700, exist_ok=True)
        if self._lock is None or not os.path.samestat(os.fstat(self._lock), self.path.lstat()):
            self.unlock()
            self._lock = lock_folder(self.path)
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
                stack.callback(os.close, lock_folder(path))
                _end_servers_of(path)
                shutil.rmtree(path)
                log.info("Removed %s, which a killed Warmslot left.", path)


def _parents() -> list[Path]:
    parents = [RAM_FOLDER] if os.access(RAM_FOLDER, os.W_OK) else []
    with contextlib.suppress(FileNotFoundError):  # A read-only container may have none.
        parents.append(Path(tempfile.gettempdir()))
    return parents


def _first_with_room() -> RuntimeFolder:
    remove_leftovers()
    for parent in _parents():
        try:
            if shutil.disk_usage(parent).free < MIN_FREE_BYTES:
                raise OSError(f"it has less than {MIN_FREE_BYTES >> 20} MB free")
            folder = RuntimeFolder(parent)
            folder.make()
        except OSError as error:
            log.warning("Can't keep sockets and snapshots in %s: %s.", parent, error.strerror or error)
        else:
            return folder
    raise SetupError(f"There is no room for a runtime folder. Free some in {RAM_FOLDER}, or set TMPDIR.")


def _end_servers_of(folder: Path) -> None:
    for process in psutil.process_iter(["cmdline"]):
        match process.info["cmdline"]:
            case [*_, "--host", socket] if Path(socket).parent == folder:
                with contextlib.suppress(psutil.Error):
                    process.kill()
