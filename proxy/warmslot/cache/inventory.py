"""Which snapshots there are, which tiers have a copy of each, and which copies give way."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from warmslot.cache.catalog import Catalog
from warmslot.cache.disk import DiskTier
from warmslot.cache.files import FileTier
from warmslot.cache.retention import eviction_order
from warmslot.cache.snapshot import Snapshot
from warmslot.cache.tier import Tier

log = logging.getLogger(__name__)

MAX_SNAPSHOTS = 10_000


class Inventory:
    def __init__(self, memory: FileTier) -> None:
        self.memory = memory
        self.disk: DiskTier | None = None
        self.scratch: FileTier | None = None
        """On disk, for a file that memory can't hold, on its way to or from `disk`."""
        self.catalogs: defaultdict[str, Catalog] = defaultdict(lambda: Catalog(self._fetch_seconds, self.spare_memory))
        self.writing: dict[Snapshot, asyncio.Event] = {}
        """Those whose file is being written, each with the event that is set at the end."""
        self.reached_disk = asyncio.Event()
        """Set when a snapshot has, and cleared by the shared tier."""
        self.locks: Counter[Snapshot] = Counter()
        self._leaving: Counter[Snapshot] = Counter()
        self._listed: dict[Snapshot, None] = {}

    def __contains__(self, snapshot: Snapshot) -> bool:
        return snapshot in self._listed

    def __iter__(self) -> Iterator[Snapshot]:
        """The oldest first. The inventory may change meanwhile."""
        return iter(list(self._listed))

    def __len__(self) -> int:
        return len(self._listed)

    @property
    def file_tiers(self) -> list[FileTier]:
        return [self.memory, self.scratch] if self.scratch else [self.memory]

    @property
    def tiers(self) -> list[Tier[Any]]:
        """The nearest first."""
        return [*self.file_tiers, self.disk] if self.disk else [*self.file_tiers]

    def file_tier(self, snapshot: Snapshot) -> FileTier | None:
        return next((tier for tier in self.file_tiers if snapshot in tier), None)

    def is_on_disk(self, snapshot: Snapshot) -> bool:
        return self.disk is not None and snapshot in self.disk

    def is_busy(self, snapshot: Snapshot) -> bool:
        return snapshot in self.locks or snapshot in self.writing

    def add(self, snapshot: Snapshot) -> None:
        self._listed[snapshot] = None
        self.catalogs[snapshot.fingerprint].put(snapshot)
        if len(self) > MAX_SNAPSHOTS:
            order = eviction_order(self._spare(self), time.monotonic())
            for least in itertools.islice(order, 1):
                self.evict(least)

    def add_disk(self, disk: DiskTier, scratch: FileTier) -> None:
        self.disk = disk
        self.scratch = scratch
        for snapshot in list(disk):
            self.add(snapshot)
        self._free(disk, disk.size - disk.limit, disk)

    def evict(self, snapshot: Snapshot) -> None:
        """A file that is being written is left to `end_writing`, as its writer would make it again."""
        self._listed.pop(snapshot, None)
        self.catalogs[snapshot.fingerprint].remove(snapshot)
        if snapshot not in self.writing:
            for tier in self.tiers:
                tier.remove(snapshot)

    def drop(self, snapshot: Snapshot, tier: Tier[Any]) -> None:
        """Remove one copy, and with the last one the snapshot."""
        tier.remove(snapshot)
        if not any(snapshot in other for other in self.tiers):
            self.evict(snapshot)

    def supersede(self, snapshot: Snapshot, *, only_stale: bool = False) -> None:
        """Let its conversation's earlier turns go. One on disk is what a crash would leave, until this is there too."""
        tiers = self.tiers if self.is_on_disk(snapshot) else self.file_tiers
        for older in self._spare(self.catalogs[snapshot.fingerprint].superseded_by(snapshot)):
            if only_stale and not older.is_stale:
                continue
            snapshot.returns = max(snapshot.returns, older.returns)
            older.is_stale = True
            for tier in tiers:
                self.drop(older, tier)

    @contextlib.contextmanager
    def lock(self, snapshot: Snapshot, *, is_leaving: bool = False) -> Iterator[None]:
        leaving = Counter([snapshot] if is_leaving else [])
        self.locks[snapshot] += 1
        self._leaving += leaving
        try:
            yield
        finally:
            self.locks -= Counter([snapshot])
            self._leaving -= leaving
            self.trim()

    def is_leaving_alone(self, snapshot: Snapshot) -> bool:
        """Whether its only user is the conversation that goes on from it."""
        return self.locks[snapshot] == self._leaving[snapshot] == 1

    def place(self, snapshot: Snapshot, *, is_early: bool = False) -> FileTier | None:
        """Make room for a snapshot's file, and create it. None if there is no room.

        A file that memory can't hold goes to disk. Moving another there for it would write just as much. One that
        `is_early` may never be needed, so it goes only to memory, and only stale ones give way to it.
        """
        if is_early:
            if not self._fits_memory(snapshot, [one for one in self.memory if one.is_stale]):
                return None
            tier = self.memory
        elif self._fits_memory(snapshot, filter(self._is_redundant, self.memory)):
            tier = self.memory
        elif self.disk and self.scratch and self._fits_scratch(snapshot, self.scratch, self.disk):
            tier = self.scratch
        elif self._fits_memory(snapshot, self.memory):
            tier = self.memory
        else:
            return None
        try:
            tier.create(snapshot)
        except OSError as error:
            log.warning("A snapshot's file could not be made: %s", error)
            return None
        return tier

    async def until_room(self, snapshot: Snapshot) -> None:
        """Wait for the files that must go before this snapshot's is written. One in memory never waits for the disk."""
        if snapshot not in self.memory:
            for tier in self.tiers:
                await tier.settled()
        elif self.memory.freeing > self._free_memory():
            await self.memory.settled()

    def begin_writing(self, snapshot: Snapshot) -> None:
        self.writing[snapshot] = asyncio.Event()

    def end_writing(self, snapshot: Snapshot, size: int) -> bool:
        """Returns whether the file has `size` bytes, and so is kept."""
        self.writing.pop(snapshot).set()
        tier = self.file_tier(snapshot)
        if not tier or snapshot not in self:
            self.evict(snapshot)
            return False
        if not tier.commit(snapshot, size):
            self.drop(snapshot, tier)
            return False
        snapshot.size = size
        return True

    def make_room_on_disk(self, snapshot: Snapshot, added: int) -> bool:
        """Make room for `added` bytes that `disk` already counts, but has not written."""
        assert self.disk
        self.disk.allow_for(snapshot.size)
        shortfall = max(self.disk.size - self.disk.limit, added - self.disk.room())
        return self._free(self.disk, shortfall, self.disk)

    def trim(self) -> None:
        """Come back within the limits. What memory then still can't hold is left for the next sweep."""
        if self.scratch:
            for snapshot in self._spare(filter(self._is_redundant, self.scratch)):
                self.drop(snapshot, self.scratch)
        if self.memory_excess > 0:
            droppable = [one for one in self.memory if self._is_redundant(one) or not self.disk]
            self._drop_least(self.memory, self.memory_excess, self._spare(droppable))

    def spare_memory(self) -> float:
        """The bytes that memory could take with nothing lost."""
        droppable = self.memory.size_of(self._spare(filter(self._is_redundant, self.memory)))
        return self._free_memory() + droppable

    @property
    def memory_excess(self) -> int:
        """Those that are leaving do not count, or each swap of two large conversations would send one to disk."""
        return self.memory.size - self.memory.size_of(self._leaving) - self.memory.limit

    def _free_memory(self) -> float:
        """Once the removals in hand are done."""
        return min(-self.memory_excess, self.memory.room())

    def _fits_memory(self, snapshot: Snapshot, droppable: Iterable[Snapshot]) -> bool:
        if snapshot.size > self.memory.limit or not self.memory.limit:
            return False
        counted = 0 if snapshot in self._leaving else snapshot.size
        shortfall = max(self.memory_excess + counted, snapshot.size - self.memory.room())
        return self._free(self.memory, shortfall, droppable)

    def _fits_scratch(self, snapshot: Snapshot, scratch: FileTier, disk: DiskTier) -> bool:
        """The two share a file system, and each stays within the disk's limit."""
        disk.allow_for(snapshot.size)
        if not self._free(scratch, scratch.size + snapshot.size - disk.limit, scratch):
            return False
        shortfall = snapshot.size - scratch.room() - disk.freeing
        return self._free(disk, shortfall, disk) or self._free(scratch, shortfall, scratch)

    def _free(self, tier: Tier[Any], size: float, droppable: Iterable[Snapshot]) -> bool:
        """Drop copies to free `size` bytes, unless even dropping them all would not do."""
        if size <= 0:
            return True
        spare = self._spare(droppable)
        if tier.size - tier.size_of(set(tier).difference(spare)) < size:
            return False
        self._drop_least(tier, size, spare)
        return True

    def _drop_least(self, tier: Tier[Any], size: float, spare: list[Snapshot]) -> None:
        goal = tier.size - size
        for snapshot in eviction_order(spare, time.monotonic()):
            if tier.size <= goal:
                return
            self.drop(snapshot, tier)

    def _spare(self, snapshots: Iterable[Snapshot]) -> list[Snapshot]:
        return [snapshot for snapshot in snapshots if not self.is_busy(snapshot)]

    def _is_redundant(self, snapshot: Snapshot) -> bool:
        """Whether its file can go at no loss, as a slot or the disk has the same state."""
        return snapshot.is_stale or self.is_on_disk(snapshot)

    def _fetch_seconds(self, snapshot: Snapshot) -> float:
        return min((tier.fetch_seconds(snapshot) for tier in self.tiers if snapshot in tier), default=0.0)
