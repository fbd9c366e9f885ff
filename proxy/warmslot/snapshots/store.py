"""All models' snapshots: in memory first, then on disk, each under a budget."""

import asyncio
import contextlib
import logging
import secrets
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from warmslot.file_watch import stamps_of
from warmslot.scheduler.prefix import CachedPrefix, PrefixIndex
from warmslot.scheduler.state import Snapshot
from warmslot.snapshots.disk import DiskTier, StoredSnapshot, checksum
from warmslot.tasks import Tasks

log = logging.getLogger(__name__)

MAX_SNAPSHOTS = 10_000
SETTLE_SECONDS = 120
"""Most snapshots are outdated by their conversation's next turn. Only those that last go to disk."""
SWEEP_SECONDS = 5


class SnapshotStore:
    """Servers read and write one folder, `folder`. A snapshot on disk is a link there."""

    def __init__(self, runtime: Path, state: Path | None, *, memory: int, disk: int) -> None:
        self.folder = runtime / "slots"
        self.folder.mkdir(mode=0o700)
        self.limits = {False: memory, True: disk if state else 0}
        self.sizes: Counter[bool] = Counter()
        """Bytes held, by whether they are on disk."""
        self.snapshots: dict[StoredSnapshot, None] = {}
        """Least recently used first."""
        self._disk = DiskTier(state) if state and disk else None
        self._indexes: defaultdict[str, PrefixIndex[Snapshot]] = defaultdict(PrefixIndex)
        self._unfinished: dict[Snapshot, asyncio.Event] = {}
        self._unwritten: set[Snapshot] = set()
        self._pins: Counter[Snapshot] = Counter()
        self._moving = asyncio.Lock()
        self._crowded = asyncio.Event()
        self._tasks = Tasks()
        self._files = ThreadPoolExecutor(1)
        """Removing gigabytes takes long. With one thread, a snapshot's manifest is never written after its removal."""

    async def open(self) -> None:
        try:
            for snapshot in await asyncio.to_thread(self._disk.open) if self._disk else ():
                self._add(snapshot)
        except OSError as error:
            log.warning("Snapshots will be kept in memory only: %s", error)
            self._disk, self.limits[True] = None, 0
        self._make_room(0, on_disk=True)
        self._tasks.spawn(self._sweep())

    async def close(self) -> None:
        await self.flush()
        await self._tasks.cancel()
        await self._in_order(lambda: None)

    def index(self, fingerprint: str) -> PrefixIndex[Snapshot]:
        return self._indexes[fingerprint]

    async def adopt(self, former: str, fingerprint: str) -> None:
        """File under `fingerprint` the snapshots that an earlier release filed under `former`."""
        adopted = [snapshot for snapshot in self.snapshots if snapshot.fingerprint == former]
        self._indexes.pop(former, None)
        for snapshot in adopted:
            snapshot.fingerprint = fingerprint
            self._indexes[fingerprint].put(snapshot, snapshot.content)
        for snapshot in adopted:
            with contextlib.suppress(OSError):  # It is adopted again at the next start.
                if self._disk:
                    await self._in_order(self._disk.write_manifest, snapshot)

    @contextlib.contextmanager
    def reserve(
        self, model: str, fingerprint: str, content: CachedPrefix, size: int
    ) -> Iterator[StoredSnapshot | None]:
        """List a snapshot before it is written, so that its conversation can already plan on it.

        None if there is no room. It is discarded unless `commit` is called within the block.
        """
        snapshot = self._reserve(model, fingerprint, content, size)
        try:
            yield snapshot
        finally:
            if snapshot in self._unwritten:
                self._unwritten.remove(snapshot)
                self._unfinished.pop(snapshot).set()
                self.discard(snapshot)

    def _reserve(self, model: str, fingerprint: str, content: CachedPrefix, size: int) -> StoredSnapshot | None:
        free = min(self.limits[False] - self.sizes[False], shutil.disk_usage(self.folder).free)
        on_disk = size > free and size <= self.limits[True]
        if not self._make_room(size, on_disk=on_disk):
            return None
        snapshot = StoredSnapshot(
            content, secrets.token_hex(12), model=model, fingerprint=fingerprint, size=size, used=time.time()
        )
        snapshot.on_disk = on_disk
        try:
            if on_disk and self._disk:
                self.path(snapshot).symlink_to(self._disk.reserve(snapshot))
            else:
                self.path(snapshot).touch(0o600)
        except OSError as error:
            log.warning("A snapshot could not be saved: %s", error)
            return None
        self._add(snapshot)
        self._unfinished[snapshot] = asyncio.Event()
        self._unwritten.add(snapshot)
        return snapshot

    def commit(self, snapshot: StoredSnapshot, written: int, content: CachedPrefix, *, rewinds: bool) -> None:
        """The server says that it wrote `written` bytes: 0 if it failed. Checking goes on in the background."""
        self._unwritten.remove(snapshot)
        self._tasks.spawn(self._finish(snapshot, written, content, rewinds))

    def path(self, snapshot: Snapshot) -> Path:
        return self.folder / f"{snapshot.name}.kv"

    @contextlib.contextmanager
    def pin(self, snapshot: Snapshot) -> Iterator[None]:
        """Keep a snapshot from eviction."""
        self._pins[snapshot] += 1
        try:
            yield
        finally:
            self._pins -= Counter([snapshot])

    async def check(self, snapshot: StoredSnapshot) -> Callable[[], Awaitable[bool]] | None:
        """None unless a pinned snapshot is intact: a cut file would abort the server, a damaged one mislead it.

        What it returns otherwise tells whether the file is still intact, once the server has read it.
        """

        async def is_unchanged() -> bool:
            return stamps_of([self.path(snapshot)]) == stamp or await self._verify(snapshot)

        if unfinished := self._unfinished.get(snapshot):
            await unfinished.wait()
        self._link(snapshot)
        stamp = stamps_of([self.path(snapshot)])
        return is_unchanged if snapshot in self.snapshots and await self._verify(snapshot) else None

    def discard(self, snapshot: StoredSnapshot) -> None:
        if snapshot in self.snapshots:
            del self.snapshots[snapshot]
            self.sizes[snapshot.on_disk] -= snapshot.size
            self._indexes[snapshot.fingerprint].put(snapshot, None)
        self._files.submit(self._remove, snapshot)

    async def flush(self) -> None:
        """Move every snapshot to disk."""
        for event in list(self._unfinished.values()):
            await event.wait()
        await self._move_to_disk(everything=True)

    def _remove(self, snapshot: Snapshot) -> None:
        self.path(snapshot).unlink(missing_ok=True)
        if self._disk:
            self._disk.remove(snapshot)

    async def _in_order(self, work: Callable[..., None], *arguments: object) -> None:
        await asyncio.wrap_future(self._files.submit(work, *arguments))

    def _add(self, snapshot: StoredSnapshot) -> None:
        self.snapshots[snapshot] = None
        self.sizes[snapshot.on_disk] += snapshot.size
        self._indexes[snapshot.fingerprint].put(snapshot, snapshot.content)

    def _is_busy(self, snapshot: Snapshot) -> bool:
        return snapshot in self._pins or snapshot in self._unfinished

    def _make_room(self, size: int, *, on_disk: bool) -> bool:
        if size > self.limits[on_disk]:
            return False
        while (crowded := len(self.snapshots) >= MAX_SNAPSHOTS) or self.sizes[on_disk] + size > self.limits[on_disk]:
            spare = (s for s in self.snapshots if (crowded or s.on_disk == on_disk) and not self._is_busy(s))
            if (oldest := next(spare, None)) is None:
                return False
            self.discard(oldest)
        return True

    async def _finish(self, snapshot: StoredSnapshot, written: int, content: CachedPrefix, rewinds: bool) -> None:
        try:
            # A full disk is reported as success, with nothing written or with the end missing.
            if not written or self.path(snapshot).stat().st_size != written:
                raise OSError("the server did not write all of it")
            snapshot.checksum = await asyncio.to_thread(checksum, self.path(snapshot))
            if snapshot in self.snapshots:
                self._accept(snapshot, written, content, rewinds)
                if snapshot.on_disk and self._disk:
                    await self._in_order(self._disk.write_manifest, snapshot)
        except OSError as error:
            log.log(logging.WARNING if content.tokens else logging.DEBUG, "A snapshot was not saved: %s", error)
            self.discard(snapshot)
        finally:
            self._unfinished.pop(snapshot).set()
        self._make_room(0, on_disk=snapshot.on_disk)
        if 2 * self.sizes[False] > self.limits[False]:
            self._crowded.set()

    def _accept(self, snapshot: StoredSnapshot, size: int, content: CachedPrefix, rewinds: bool) -> None:
        self.sizes[snapshot.on_disk] += size - snapshot.size
        snapshot.size, snapshot.content = size, content
        index = self._indexes[snapshot.fingerprint]
        index.put(snapshot, content)
        # Without rewinds, an earlier state is the only way back to a regenerated or edited turn.
        for shared, older in index.nearest(content, 4) if rewinds else ():
            assert isinstance(older, StoredSnapshot)
            covered = older.content.tokens - older.content.tokens_in(shared) <= 2
            if older is not snapshot and covered and not self._is_busy(older):
                self.discard(older)

    def _link(self, snapshot: StoredSnapshot) -> None:
        if snapshot.on_disk and self._disk and snapshot in self.snapshots:
            with contextlib.suppress(OSError):
                self.path(snapshot).symlink_to(self._disk.data(snapshot))

    async def _verify(self, snapshot: StoredSnapshot) -> bool:
        path = self.path(snapshot)
        with contextlib.suppress(OSError):
            if await asyncio.to_thread(checksum, path) == snapshot.checksum and snapshot in self.snapshots:
                snapshot.used = time.time()
                self.snapshots[snapshot] = self.snapshots.pop(snapshot)
                if snapshot.on_disk and self._disk:
                    self._disk.touch(snapshot)
                return True
        log.warning("Snapshot %s is damaged or missing. Its prompt will be evaluated again.", snapshot.name)
        self.discard(snapshot)
        return False

    async def _sweep(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._crowded.wait(), SWEEP_SECONDS)
            self._crowded.clear()
            await self._move_to_disk(everything=False)

    async def _move_to_disk(self, *, everything: bool) -> None:
        async with self._moving:
            for snapshot in [s for s in self.snapshots if not s.on_disk] if self._disk else ():
                due = time.time() - snapshot.used > SETTLE_SECONDS or 2 * self.sizes[False] > self.limits[False]
                if (everything or due) and snapshot in self.snapshots and snapshot not in self._unfinished:
                    await self._move(snapshot)

    async def _move(self, snapshot: StoredSnapshot) -> None:
        assert self._disk
        if not self._make_room(snapshot.size, on_disk=True) or snapshot not in self.snapshots:
            return
        try:
            await asyncio.to_thread(self._disk.copy_in, snapshot, self.path(snapshot))
            if snapshot not in self.snapshots:
                raise FileNotFoundError
            # Swapped in one step, so that a restore in progress finds one file or the other.
            link = self.path(snapshot).with_suffix(".link")
            link.symlink_to(self._disk.data(snapshot))
            link.replace(self.path(snapshot))
        except OSError as error:
            self._files.submit(self._disk.remove, snapshot)
            if snapshot in self.snapshots:
                log.warning("A snapshot could not be written to disk: %s", error)
                snapshot.used = time.time()
            return
        self.sizes[False] -= snapshot.size
        self.sizes[True] += snapshot.size
        snapshot.on_disk = True
