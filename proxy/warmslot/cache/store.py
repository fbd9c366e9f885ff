"""All models' snapshots: in memory first, then on disk, each under a budget."""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from warmslot.cache.catalog import Catalog, Match
from warmslot.cache.disk import DiskTier
from warmslot.cache.files import SnapshotFiles
from warmslot.cache.retention import eviction_order
from warmslot.cache.snapshot import Snapshot, Tier
from warmslot.file_watch import Stamp
from warmslot.llamacpp.capabilities import Resume
from warmslot.prefix.prefix import SHARED_SCOPE, Prefix, Selector
from warmslot.tasks import Tasks, give_way

log = logging.getLogger(__name__)

MAX_SNAPSHOTS = 10_000
QUIET_SECONDS = 120
"""Most states are outdated by their conversation's next turn. Only those that last this long go to disk."""
RETRY_SECONDS = 600
SWEEP_SECONDS = 5


@dataclass(frozen=True)
class Insertion:
    snapshot: Snapshot | None = None
    """What will hold the text: a new snapshot, or one that covers it already. None if there is no room."""

    is_new: bool = False
    """Whether a server has to write it."""


class SnapshotStore:
    def __init__(self, runtime: Path, state: Path | None, *, memory: int, disk: int) -> None:
        self.files = SnapshotFiles(runtime, DiskTier(state) if state and disk else None)
        self.folder = self.files.folder
        self.limits = {Tier.MEMORY: memory, Tier.DISK: disk if state else 0}
        self.sizes: Counter[Tier] = Counter()
        self.written: Counter[Tier] = Counter()
        self.snapshots: dict[Snapshot, float] = {}
        """Each with the time at which it is due to move to disk."""
        self._indexes: defaultdict[str, Catalog] = defaultdict(Catalog)
        self._unwritten: set[Snapshot] = set()
        self._unchecked: dict[Snapshot, asyncio.Event] = {}
        self._pins: Counter[Snapshot] = Counter()
        self._leaving: set[Snapshot] = set()
        self._moving = asyncio.Lock()
        self._tasks = Tasks()
        self.quiet_seconds: float = QUIET_SECONDS

    async def open(self) -> None:
        if self.files.disk:
            await self.open_disk(self.files.disk, self.limits[Tier.DISK])
        self._tasks.spawn(self._sweep())

    async def open_disk(self, disk: DiskTier, limit: int) -> None:
        """A store that began with no disk may be given one later."""
        try:
            found = await asyncio.to_thread(disk.open)
        except OSError as error:
            log.warning("Snapshots will be kept in memory only: %s", error)
            self.files.disk = None
            self.limits[Tier.DISK] = 0
            return
        self.files.disk = disk
        self.limits[Tier.DISK] = limit
        for snapshot in found:
            self._add(snapshot)
        self._trim(Tier.DISK)

    async def close(self) -> None:
        await self._flush(lambda snapshot: True)
        await self._tasks.cancel()
        await self.files.close()

    def __contains__(self, snapshot: Snapshot) -> bool:
        return snapshot in self.snapshots

    @property
    def has_disk(self) -> bool:
        return bool(self.limits[Tier.DISK])

    @property
    def sweep_seconds(self) -> float:
        return min(self.quiet_seconds, SWEEP_SECONDS)

    def status(self) -> dict[str, object]:
        tiers = {
            tier.name.lower(): {"bytes": self.sizes[tier], "limit": self.limits[tier], "written": self.written[tier]}
            for tier in Tier
        }
        return {"count": len(self.snapshots), **tiers}

    def last_tier(self) -> tuple[str, int, float]:
        tier = Tier.DISK if self.has_disk else Tier.MEMORY
        return tier.name.lower(), self.limits[tier], self.files.room(tier)

    def catalog(self, fingerprint: str) -> Catalog:
        return self._indexes[fingerprint]

    def match(self, fingerprint: str, wanted: Prefix, resume: Resume) -> list[Match]:
        return self._indexes[fingerprint].match(wanted, resume)

    @contextlib.contextmanager
    def insert(self, snapshot: Snapshot, *, exactly: bool) -> Iterator[Insertion]:
        if covering := self.catalog(snapshot.fingerprint).covering(snapshot.content, exactly=exactly):
            covering.is_stale = False
            covering.is_branch |= snapshot.is_branch and covering.content.scope == SHARED_SCOPE
            yield Insertion(covering)
            return
        with self.reserve(snapshot) as reserved:
            yield Insertion(reserved, is_new=bool(reserved))

    async def adopt(self, former: str, fingerprint: str) -> None:
        """File under `fingerprint` the snapshots that were filed under `former`."""
        adopted = [snapshot for snapshot in self.snapshots if snapshot.fingerprint == former]
        for snapshot in adopted:
            self._indexes[former].remove(snapshot)
            snapshot.fingerprint = fingerprint
            self._indexes[fingerprint].put(snapshot)
        for snapshot in adopted:
            with contextlib.suppress(OSError):  # It is adopted again at the next start.
                if snapshot in self.snapshots:
                    await self.files.write_manifest(snapshot)

    @contextlib.contextmanager
    def reserve(self, snapshot: Snapshot) -> Iterator[Snapshot | None]:
        """List a snapshot before it is written, so that its conversation can already plan on it.

        None if there is no room. It is discarded unless `commit` is called within the block.
        """
        if not self._place(snapshot):
            yield None
            return
        try:
            yield snapshot
        finally:
            self.abort(snapshot)

    def abort(self, snapshot: Snapshot) -> None:
        if snapshot in self._unwritten:
            self._unwritten.remove(snapshot)
            self._unchecked.pop(snapshot).set()
            self.discard(snapshot)

    def commit(self, snapshot: Snapshot, written: int) -> bool:
        """The server says that it wrote `written` bytes. Returns whether it did. Checking goes on in the background."""
        stamp = self.files.stamp(snapshot)
        # A full disk is reported as success, with nothing written or with the end missing.
        if not (written and stamp and stamp.size == written and snapshot in self.snapshots):
            return False
        self._unwritten.remove(snapshot)
        self.sizes[snapshot.tier] += written - snapshot.size
        self.written[snapshot.tier] += written
        snapshot.size = written
        self._indexes[snapshot.fingerprint].put(snapshot)
        self._tasks.spawn(self._finish(snapshot, stamp))
        return True

    @contextlib.contextmanager
    def lock(self, snapshot: Snapshot, *, is_leaving: bool = False) -> Iterator[None]:
        """Keep a snapshot from eviction.

        One that `is_leaving` is about to be restored, and can go then. Meanwhile memory may exceed its budget by its
        size, or each swap of two large conversations would write one of them to disk.
        """
        self._pins[snapshot] += 1
        self._leaving |= {snapshot} if is_leaving else set()
        try:
            yield
        finally:
            self._pins -= Counter([snapshot])
            self._leaving.discard(snapshot)
            self._trim(Tier.MEMORY)

    async def check(self, snapshot: Snapshot) -> Callable[[], Awaitable[bool]] | None:
        """None unless a pinned snapshot is intact: a cut file would abort the server, a damaged one mislead it.

        What it returns otherwise tells whether the file is still intact, once the server has read it.
        """

        async def is_unchanged() -> bool:
            return self.files.stamp(snapshot) == stamp or await self._verify(snapshot)

        if unchecked := self._unchecked.get(snapshot):
            await unchecked.wait()
        if snapshot not in self.snapshots:
            return None
        self.files.link(snapshot)
        stamp = self.files.stamp(snapshot)
        return is_unchanged if await self._verify(snapshot) else None

    def discard(self, snapshot: Snapshot) -> None:
        if self.snapshots.pop(snapshot, None) is not None:
            self.sizes[snapshot.tier] -= snapshot.size
            self._indexes[snapshot.fingerprint].remove(snapshot)
        self.files.remove(snapshot)

    async def select(self, which: Selector) -> list[Snapshot]:
        found = []
        for snapshot in list(self.snapshots):
            await give_way()
            if which(snapshot.content):
                found.append(snapshot)
        return found

    async def forget(self, which: Selector) -> None:
        """Discard snapshots of any model, and return once none of their files is left or being written."""
        deleted = await self.select(which)
        for snapshot in deleted:
            self.discard(snapshot)
        for snapshot in deleted:
            if writing := self._unchecked.get(snapshot):
                await writing.wait()
        async with self._moving:
            await self.files.settled()

    async def flush(self, model: str) -> None:
        """Move a model's snapshots to disk, once its servers have ended."""
        await self._flush(lambda snapshot: snapshot.model == model and not snapshot.is_stale)

    async def _flush(self, which: Callable[[Snapshot], bool]) -> None:
        # A server goes on with a save that was cancelled, and so may have made its file again after the abort.
        await self.files.remove_unlisted(lambda: {snapshot.name for snapshot in self.snapshots})
        for snapshot in list(filter(which, self.snapshots)):
            if writing := self._unchecked.get(snapshot):
                await writing.wait()
        await self._move_to_disk(list(filter(which, self.snapshots)))

    def _place(self, snapshot: Snapshot) -> bool:
        """A newcomer that memory can't hold goes to disk. Moving another there for it would write just as much."""
        size, has_disk = snapshot.size, bool(self.limits[Tier.DISK])
        if snapshot.tier is Tier.MEMORY and not self._make_room(Tier.MEMORY, size, stale_only=has_disk):
            snapshot.tier = Tier.DISK
        if snapshot.tier is Tier.DISK and not self._make_room(Tier.DISK, size):
            snapshot.tier = Tier.MEMORY
            if not self._make_room(Tier.MEMORY, size):
                return False
        snapshot.name = secrets.token_hex(12)
        try:
            self.files.create(snapshot)
        except OSError as error:
            log.warning("A snapshot could not be saved: %s", error)
            self.files.remove(snapshot)
            return False
        self._add(snapshot)
        self._unwritten.add(snapshot)
        self._unchecked[snapshot] = asyncio.Event()
        return True

    def _add(self, snapshot: Snapshot) -> None:
        self.snapshots[snapshot] = time.monotonic() + self.quiet_seconds if snapshot.tier is Tier.MEMORY else math.inf
        self.sizes[snapshot.tier] += snapshot.size
        self._indexes[snapshot.fingerprint].put(snapshot)

    def _is_busy(self, snapshot: Snapshot) -> bool:
        return snapshot in self._pins or snapshot in self._unchecked

    def _make_room(self, tier: Tier, size: int, *, stale_only: bool = False) -> bool:
        """Evict the least valuable, unless even evicting all would not do."""
        promised = sum(one.size for one in self._unwritten if one.tier is tier)
        room = min(-self._excess(tier), self.files.room(tier) - promised)
        if len(self.snapshots) >= MAX_SNAPSHOTS:
            self._evict([one for one in self.snapshots if not self._is_busy(one)], 1)
        if size <= room:
            return bool(self.limits[tier])
        spare = [one for one in self._spare(tier) if one.is_stale or not stale_only]
        if is_possible := size - room <= sum(one.size for one in spare):
            self._evict(spare, size - room)
        return is_possible

    def _trim(self, tier: Tier) -> None:
        """A snapshot may be larger than was expected. What memory then can't hold is due to move to disk."""
        if (excess := self._excess(tier)) <= 0:
            return
        can_move = tier is Tier.MEMORY and self.limits[Tier.DISK]
        self._evict([one for one in self._spare(tier) if one.is_stale or not can_move], excess)

    def _excess(self, tier: Tier) -> int:
        leaving = sum(one.size for one in self._leaving if one.tier is tier is Tier.MEMORY and one in self.snapshots)
        return self.sizes[tier] - leaving - self.limits[tier]

    def _spare(self, tier: Tier) -> list[Snapshot]:
        return [one for one in self.snapshots if one.tier is tier and not self._is_busy(one)]

    def _evict(self, spare: list[Snapshot], size: float) -> None:
        for snapshot in eviction_order(spare, time.monotonic()):
            if size <= 0:
                break
            size -= snapshot.size
            self.discard(snapshot)

    async def _finish(self, snapshot: Snapshot, committed: Stamp) -> None:
        try:
            snapshot.checksum = await self.files.checksum(snapshot)
            if snapshot in self.snapshots and self.files.stamp(snapshot) != committed:
                raise OSError("its file changed before it had a checksum")
            if snapshot in self.snapshots:
                await self.files.write_manifest(snapshot)
                self._supersede(snapshot)
        except OSError as error:
            if snapshot in self.snapshots:
                log.warning("A snapshot was not saved: %s", error)
            self.discard(snapshot)
        finally:
            self._unchecked.pop(snapshot).set()
        self._trim(snapshot.tier)

    def _supersede(self, snapshot: Snapshot) -> None:
        for older in self._indexes[snapshot.fingerprint].superseded_by(snapshot):
            if not self._is_busy(older):
                snapshot.returns = max(snapshot.returns, older.returns)
                # A copy on disk is what a crash would leave, until this one is there too.
                older.is_stale = True
                if older.tier <= snapshot.tier:
                    self.discard(older)

    async def _verify(self, snapshot: Snapshot) -> bool:
        try:
            is_intact = await self.files.checksum(snapshot) == snapshot.checksum
        except FileNotFoundError:
            is_intact = False
        except OSError as error:  # Such as a lack of descriptors, which says nothing of the file.
            log.warning("Snapshot %s can't be read now: %s", snapshot.name, error)
            return False
        if is_intact:
            snapshot.used = time.monotonic()
            self.files.touch(snapshot)
        else:
            log.warning("Snapshot %s is damaged or missing. Its prompt will be evaluated again.", snapshot.name)
            self.discard(snapshot)
        return is_intact and snapshot in self.snapshots

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(self.sweep_seconds)
            due = [one for one, at in self.snapshots.items() if at <= time.monotonic() and not one.is_stale]
            if self._excess(Tier.MEMORY) > 0:
                due += self._spare(Tier.MEMORY)[:1]
            await self._move_to_disk(due)

    async def _move_to_disk(self, snapshots: list[Snapshot]) -> None:
        async with self._moving:
            for snapshot in snapshots if self.limits[Tier.DISK] else ():
                if snapshot.tier is Tier.MEMORY and snapshot in self.snapshots and snapshot not in self._unchecked:
                    await self._move(snapshot)

    async def _move(self, snapshot: Snapshot) -> None:
        self.snapshots[snapshot] = time.monotonic() + RETRY_SECONDS
        if not self._make_room(Tier.DISK, snapshot.size) or snapshot not in self.snapshots:
            return
        try:
            await self.files.settled()
            await self.files.move_to_disk(snapshot)
        except OSError as error:
            if snapshot in self.snapshots:
                log.warning("A snapshot could not be written to disk: %s", error)
            return
        self.written[Tier.DISK] += snapshot.size
        if snapshot not in self.snapshots:
            self.files.remove(snapshot)
            return
        self.sizes[Tier.MEMORY] -= snapshot.size
        self.sizes[Tier.DISK] += snapshot.size
        self.snapshots[snapshot], snapshot.tier = math.inf, Tier.DISK
        self._supersede(snapshot)
