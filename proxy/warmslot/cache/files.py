"""A tier of whole files, which servers write and read."""

import asyncio
import contextlib
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from warmslot.cache.snapshot import Snapshot
from warmslot.cache.tier import Tier
from warmslot.platform.files import link


@dataclass(slots=True)
class _File:
    name: str
    size: int

    stamp: tuple[int, ...] | None = None
    """None until it has been written."""


class FileTier(Tier[_File]):
    """Servers use only `slot_folder`, so a file that lies elsewhere has a link there.

    These files are private, and do not outlast the process. One whose stamp has not changed is trusted with no
    checksum, so that a swap costs only the server's own save and restore.
    """

    def __init__(self, folder: Path, slot_folder: Path, limit: int, *, is_linked: bool = False) -> None:
        """If it `is_linked`, its files may be the disk tier's too, under other names."""
        super().__init__(folder, limit)
        self._is_linked = is_linked
        self._slot_folder = slot_folder

    def fetch_seconds(self, snapshot: Snapshot) -> float:
        return 0.0

    def size_of(self, snapshots: Iterable[Snapshot]) -> int:
        return sum(self._copies[snapshot].size for snapshot in snapshots if snapshot in self)

    def room(self) -> float:
        return super().room() - sum(file.size for file in self._copies.values() if not file.stamp)

    def path(self, snapshot: Snapshot) -> Path:
        return self._slot_folder / self._copies[snapshot].name

    def create(self, snapshot: Snapshot) -> None:
        """Make an empty file, to be filled and then committed. Raises OSError."""
        # The name is new, as the snapshot's last file may still be waiting for its removal.
        file = _File(f"{secrets.token_hex(12)}.kv", snapshot.size)
        self._copies[snapshot] = file
        self.size += file.size
        try:
            (self.folder / file.name).touch(0o600)
            if self.folder != self._slot_folder:
                link(self.path(snapshot), self.folder / file.name)
        except OSError:
            self.remove(snapshot)
            raise

    def commit(self, snapshot: Snapshot, size: int) -> bool:
        """Trust the file from now on, if it has `size` bytes."""
        stamp = self._stamp(snapshot)
        if not (size and stamp and stamp[0] == size):
            return False
        file = self._copies[snapshot]
        self.size += size - file.size
        self.written += 0 if file.stamp else size
        file.size = size
        file.stamp = stamp
        return True

    def is_intact(self, snapshot: Snapshot) -> bool:
        stamp = self._stamp(snapshot)
        return stamp is not None and stamp == self._copies[snapshot].stamp

    def remove(self, snapshot: Snapshot) -> None:
        if file := self._copies.pop(snapshot, None):
            self._free(file.size, self._unlink, file.name)

    async def remove_strays(self) -> None:
        """A server goes on with a save that was cancelled, and so may make a file again after its removal."""
        with contextlib.suppress(OSError):
            found = await asyncio.to_thread(lambda: {path.name for path in self.folder.glob("*.kv") if _is_own(path)})
            for name in sorted(found - {file.name for file in self._copies.values()}):
                self._free(0, self._unlink, name)

    def _stamp(self, snapshot: Snapshot) -> tuple[int, ...] | None:
        """No program can set `st_ctime`, so no write can be hidden. But it also changes with the number of names."""
        try:
            status = self.path(snapshot).stat()
        except (KeyError, OSError):
            return None
        return status.st_size, status.st_ino, status.st_mtime_ns, 0 if self._is_linked else status.st_ctime_ns

    def _make_folder(self) -> None:
        for folder in dict.fromkeys([self._slot_folder.parent, self._slot_folder, self.folder.parent, self.folder]):
            folder.mkdir(mode=0o700, exist_ok=True)

    def _unlink(self, name: str) -> None:
        for folder in dict.fromkeys([self._slot_folder, self.folder]):
            with contextlib.suppress(OSError):
                (folder / name).unlink()


def _is_own(path: Path) -> bool:
    """A link is another tier's."""
    return not path.is_symlink()
