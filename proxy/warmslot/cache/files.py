"""The files of both tiers, and the room that their file systems really have."""

import asyncio
import contextlib
import shutil
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from warmslot.cache.disk import DiskTier, checksum
from warmslot.cache.snapshot import Snapshot, Tier
from warmslot.file_watch import Stamp, stamps_of

FLOOR_SHARE = 0.05
MAX_FLOOR_BYTES = 5 * 1024**3
"""What is left free for other programs: that share of a file system, up to this much."""


class SnapshotFiles:
    """Servers read and write one folder, `folder`, which is in memory. A snapshot on disk is a link there."""

    def __init__(self, runtime: Path, disk: DiskTier | None) -> None:
        self.folder = runtime / "slots"
        self.folder.mkdir(mode=0o700)
        self.disk = disk
        self._removing: Counter[Tier] = Counter()
        self._thread = ThreadPoolExecutor(1)
        """Removing gigabytes takes long. With one thread, a manifest is never written after its removal."""

    def path(self, snapshot: Snapshot) -> Path:
        return self.folder / f"{snapshot.name}.kv"

    def stamp(self, snapshot: Snapshot) -> Stamp | None:
        return stamps_of([self.path(snapshot)])[self.path(snapshot)]

    def room(self, tier: Tier) -> float:
        """Bytes above the floor, once the removals in hand are done. Others may have removed the folders."""
        try:
            self.folder.parent.mkdir(mode=0o700, exist_ok=True)
            self.folder.mkdir(mode=0o700, exist_ok=True)
            if disk := tier is Tier.DISK and self.disk:
                disk.make_folder()
            usage = shutil.disk_usage(disk.folder if disk else self.folder)
        except OSError:
            return -float("inf")
        return usage.free + self._removing[tier] - min(FLOOR_SHARE * usage.total, MAX_FLOOR_BYTES)

    def create(self, snapshot: Snapshot) -> None:
        if snapshot.tier is Tier.DISK and self.disk:
            self.path(snapshot).symlink_to(self.disk.reserve(snapshot))
        else:
            self.path(snapshot).touch(0o600)

    def link(self, snapshot: Snapshot) -> None:
        if snapshot.tier is Tier.DISK and self.disk:
            with contextlib.suppress(OSError):
                self.path(snapshot).symlink_to(self.disk.data(snapshot))

    async def checksum(self, snapshot: Snapshot) -> str:
        return await asyncio.to_thread(checksum, self.path(snapshot))

    async def write_manifest(self, snapshot: Snapshot) -> None:
        if snapshot.tier is Tier.DISK and self.disk:
            await self._in_order(self.disk.write_manifest, snapshot)

    def touch(self, snapshot: Snapshot) -> None:
        if snapshot.tier is Tier.DISK and self.disk:
            self._thread.submit(self.disk.touch, snapshot)

    async def move_to_disk(self, snapshot: Snapshot) -> None:
        assert self.disk
        try:
            await asyncio.to_thread(self.disk.copy_in, snapshot, self.path(snapshot))
            await self._in_order(self._replace_by_link, snapshot, self.disk.data(snapshot))
        except OSError:
            await self._in_order(self.disk.remove, snapshot)
            raise

    def remove(self, snapshot: Snapshot) -> None:
        size = Counter({snapshot.tier: snapshot.size})
        self._removing += size
        removal = asyncio.wrap_future(self._thread.submit(self._remove, snapshot))
        removal.add_done_callback(lambda _: self._removing.subtract(size))

    async def remove_unlisted(self, listed: Callable[[], set[str]]) -> None:
        """`listed` is asked for the names to keep once the folder has been read, so that none is too new for it."""
        with contextlib.suppress(OSError):
            found = await asyncio.to_thread(lambda: {path.stem for path in self.folder.glob("*.kv")})
            for name in sorted(found - listed()):
                await self._in_order((self.folder / f"{name}.kv").unlink, True)

    async def settled(self) -> None:
        """Until the removals in hand are done."""
        if self._removing.total():
            await self._in_order(lambda: None)

    async def close(self) -> None:
        await self._in_order(lambda: None)

    async def _in_order(self, work: Callable[..., None], *arguments: object) -> None:
        await asyncio.wrap_future(self._thread.submit(work, *arguments))

    def _replace_by_link(self, snapshot: Snapshot, target: Path) -> None:
        """In one step, so that a restore in progress finds one file or the other."""
        link = self.path(snapshot).with_suffix(".link")
        link.unlink(missing_ok=True)
        link.symlink_to(target)
        link.replace(self.path(snapshot))

    def _remove(self, snapshot: Snapshot) -> None:
        for suffix in (".kv", ".link"):
            with contextlib.suppress(OSError):
                self.path(snapshot).with_suffix(suffix).unlink()
        if self.disk:
            self.disk.remove(snapshot)
