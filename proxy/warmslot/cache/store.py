"""All models' snapshots, in whichever tiers they are."""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from warmslot.cache.catalog import Catalog, Match
from warmslot.cache.disk import DiskTier
from warmslot.cache.fetcher import Fetcher, UnavailableError
from warmslot.cache.files import FileTier
from warmslot.cache.folder import SCRATCH_FOLDER
from warmslot.cache.inventory import Inventory
from warmslot.cache.shared.tier import Share, SharedTier
from warmslot.cache.snapshot import Snapshot
from warmslot.cache.write_back import WriteBack
from warmslot.erasure import Erasure
from warmslot.llamacpp.capabilities import Resume
from warmslot.platform.files import can_hard_link
from warmslot.plugin import JSON
from warmslot.prefix.prefix import SHARED_SCOPE, Point, Prefix, Selector, selector_of
from warmslot.tasks import Tasks, give_way

log = logging.getLogger(__name__)

QUIET_SECONDS = 120
"""Most states are outdated by their conversation's next turn. Only those that last this long go to disk."""
WHOLE_FILE_PATIENCE = 7.5
"""One that can't be cut into blocks is written in full each time, so it waits this many times as long."""
SWEEP_SECONDS = 5
SHARING_SWEEP_SECONDS = 0.25


@dataclass(slots=True)
class Insertion:
    snapshot: Snapshot | None = None
    """What will hold the text: a new snapshot, or one that covers it already. None if there is no room."""

    path: Path | None = None
    """The file that a server is to fill, for a new one."""

    is_open: bool = False
    """True until a new one is committed or aborted."""

    @property
    def is_new(self) -> bool:
        return self.path is not None


class SnapshotStore:
    def __init__(self, runtime: Path, *, memory: int, is_in_ram: bool = True, share: Share | None = None) -> None:
        self.share = share
        self.shared: SharedTier | None = None
        """It opens with the disk tier, through which all that it sends and fetches goes."""
        self.holders: list[Callable[[Selector], None]] = []
        """Each sees that one model's slots give up such content."""
        self._is_in_ram = is_in_ram
        self.links = False
        """Whether the disk tier keeps the servers' own files, as they are on its disk already."""
        self.folder = runtime / "slots"
        """The only one in which servers read and write."""
        self.folder.mkdir(mode=0o700)
        self.quiet_seconds: float = QUIET_SECONDS
        self._inventory = Inventory(FileTier(self.folder, self.folder, memory, is_linked=not is_in_ram))
        self._write_back = WriteBack(self._inventory)
        self._tasks = Tasks()
        self._fetcher = Fetcher(self._inventory, self._tasks)

    def __contains__(self, snapshot: Snapshot) -> bool:
        return snapshot in self._inventory

    @property
    def has_disk(self) -> bool:
        return self._inventory.disk is not None

    @property
    def sweep_seconds(self) -> float:
        return min(self.quiet_seconds, SHARING_SWEEP_SECONDS if self.shared else SWEEP_SECONDS)

    def quiet_seconds_for(self, *, can_cut: bool) -> float:
        return self.quiet_seconds * (1 if can_cut else WHOLE_FILE_PATIENCE)

    def status(self) -> JSON:
        inventory = self._inventory
        disk = inventory.disk.status() if inventory.disk else {"bytes": 0, "limit": 0, "written": 0}
        disk["written"] += inventory.scratch.written if inventory.scratch else 0
        tiers = {"memory": inventory.memory.status(), "disk": disk}
        return {"count": len(inventory), **tiers, **({"shared": self.shared.status()} if self.shared else {})}

    def last_tier(self) -> tuple[str, int, float]:
        """The name and limit of the tier in which snapshots end, and the room on its file system."""
        tier = self._inventory.disk or self._inventory.memory
        return "disk" if self.has_disk else "memory", tier.limit, tier.room()

    async def open_disk(self, state: Path, limit: int | None) -> None:
        """Until this is called, snapshots are only in memory. The caller holds the state folder's lock."""
        # A shared tier needs blocks, or each turn would send a whole file.
        if not (self._is_in_ram or self.share):
            self.links = await asyncio.to_thread(can_hard_link, self.folder, state)
        disk = DiskTier(state, limit, links=self.links)
        try:
            await disk.open()
        except OSError as error:
            log.warning("Snapshots will be kept in memory only: %s", error)
            return
        scratch = FileTier(state / SCRATCH_FOLDER, self.folder, disk.limit, is_linked=self.links)
        self._inventory.add_disk(disk, scratch)
        self._tasks.spawn(self._sweep())
        if self.share:
            self.shared = SharedTier(self.share, self._inventory, state, self._forget_with_slots)
            await self.shared.open()

    def hand_over(self) -> None:
        """This machine is draining, and its conversations' next turns go to others. So share them from now on."""
        if self.shared:
            self.quiet_seconds = min(self.quiet_seconds, SHARING_SWEEP_SECONDS)
            for snapshot in self._inventory:
                snapshot.due = 0

    async def close(self) -> None:
        await self._flush(lambda snapshot: True)
        if self.shared:
            await self.shared.close()
        await self._tasks.cancel()
        if scratch := self._inventory.scratch:
            for snapshot in list(scratch):
                self._inventory.drop(snapshot, scratch)
        for tier in self._inventory.tiers:
            await tier.close()

    def catalog(self, fingerprint: str) -> Catalog:
        return self._inventory.catalogs[fingerprint]

    def match(self, fingerprint: str, wanted: Prefix, resume: Resume) -> list[Match]:
        return self.catalog(fingerprint).match(wanted, resume)

    def lock(self, snapshot: Snapshot, *, is_leaving: bool = False) -> contextlib.AbstractContextManager[None]:
        """Keep a snapshot from eviction.

        One that `is_leaving` is about to be restored, and can go then. Until then it does not count against memory.
        """
        return self._inventory.lock(snapshot, is_leaving=is_leaving)

    @contextlib.contextmanager
    def insert(
        self, snapshot: Snapshot, *, exactly: bool, is_quiet: bool = False, context: float = math.inf
    ) -> Iterator[Insertion]:
        """List a snapshot before it is written, so that its conversation can already plan on it.

        It is evicted unless `commit` is called within the block. It is not needed if another has its text or, unless
        `exactly`, starts with it and fits the `context`. One whose conversation `is_quiet` is due on disk at once.
        One that is stale from the start is an early copy of a slot, and is made only where it costs nothing but time.
        """
        if covering := self.catalog(snapshot.fingerprint).within(context).covering(snapshot.content, exactly=exactly):
            covering.is_stale &= snapshot.is_stale
            covering.is_branch |= snapshot.is_branch and covering.content.scope == SHARED_SCOPE
            if is_quiet and self.shared:
                covering.due = min(covering.due, time.monotonic())
            yield Insertion(covering)
            return
        is_early = snapshot.is_stale
        tier = None if is_early and not self._is_in_ram else self._inventory.place(snapshot, is_early=is_early)
        if not tier:
            yield Insertion()
            return
        snapshot.name = secrets.token_hex(12)
        if tier is self._inventory.memory and not is_quiet:
            snapshot.due = time.monotonic() + self.quiet_seconds_for(can_cut=snapshot.can_cut)
        self._inventory.begin_writing(snapshot)
        self._inventory.add(snapshot)
        # Or a swap would hold three states at once, and the third would take fresh pages, which are slow.
        self._inventory.supersede(snapshot, only_stale=True)
        insertion = Insertion(snapshot, tier.path(snapshot), is_open=True)
        try:
            yield insertion
        finally:
            self.abort(insertion)

    async def until_room(self, snapshot: Snapshot) -> None:
        """Wait for the files that must go before this snapshot's is written."""
        await self._inventory.until_room(snapshot)

    def commit(self, insertion: Insertion, size: int) -> bool:
        """The server says that it wrote `size` bytes. Returns whether it did: it says so of a full disk too."""
        snapshot = insertion.snapshot
        if not (snapshot and insertion.is_open):
            return False
        insertion.is_open = False
        if not self._inventory.end_writing(snapshot, size):
            return False
        self.catalog(snapshot.fingerprint).put(snapshot)
        self._inventory.supersede(snapshot)
        self._inventory.trim()
        if snapshot.due <= time.monotonic():
            self._tasks.spawn(self._write_back.write([snapshot]))
        return True

    def abort(self, insertion: Insertion) -> None:
        self.commit(insertion, 0)

    @contextlib.asynccontextmanager
    async def materialize(
        self, snapshot: Snapshot, checkpoints: tuple[Point, ...] | None = None, *, is_use: bool = True
    ) -> AsyncIterator[Path]:
        """A locked snapshot's file. Raises UnavailableError if there is none, or if it has changed by the block's end.

        If the snapshot is leaving, and nobody else needs it, it first loses all but these `checkpoints`. Unless
        this `is_use` of it, its age goes on counting.
        """
        await self._fetcher.fetch(snapshot, checkpoints)
        path = self._fetcher.intact_file(snapshot)
        if is_use:
            snapshot.used = time.monotonic()
            snapshot.content = replace(snapshot.content, used=time.time())
            if self._inventory.disk:
                self._inventory.disk.touch(snapshot)
        yield path
        if self._fetcher.intact_file(snapshot) != path:
            raise UnavailableError

    async def prefetch(self, snapshot: Snapshot) -> bool:
        """Try to bring a locked snapshot into memory before it is needed. Returns whether it has a file there."""
        inventory = self._inventory
        if snapshot not in inventory.memory:
            if not self._is_in_ram or snapshot.size > min(inventory.spare_memory(), inventory.memory.limit):
                return False
            await self._fetcher.fetch(snapshot, None)
        return snapshot in inventory.memory

    def evict(self, snapshot: Snapshot) -> None:
        self._inventory.evict(snapshot)

    async def select(self, which: Selector) -> list[Snapshot]:
        found = []
        for snapshot in self._inventory:
            await give_way()
            if which(snapshot.content):
                found.append(snapshot)
        return found

    async def erase(self, erasure: Erasure) -> list[Snapshot]:
        """Remove from every tier all that the erasure covers, and return it. Raises OSError if a file is left."""
        erased: list[Snapshot] = []
        while forgotten := await self.forget(selector_of(erasure)):  # One may be saved anew while others go.
            erased += forgotten
        if self._inventory.disk and (erased or erasure.scopes):
            await self._inventory.disk.remove_strays()
        return erased

    async def forget(self, which: Selector) -> list[Snapshot]:
        """Evict snapshots of any model, and return once none of their files is left or being written."""
        if self.shared:
            await self.shared.fetching.cancel(which)
        forgotten = await self.select(which)
        for snapshot in forgotten:
            self.evict(snapshot)
            await give_way()
        for snapshot in forgotten:
            await self._fetcher.until_written(snapshot)
        await self._remove_strays()
        for tier in self._inventory.tiers:
            await tier.settled()
        return forgotten

    async def adopt(self, former: str, fingerprint: str) -> None:
        """File under `fingerprint` the snapshots that were filed under `former`."""
        adopted = [snapshot for snapshot in self._inventory if snapshot.fingerprint == former]
        for snapshot in adopted:
            self.catalog(former).remove(snapshot)
            snapshot.fingerprint = fingerprint
            self.catalog(fingerprint).put(snapshot)
        if disk := self._inventory.disk:
            for snapshot in adopted:
                with contextlib.suppress(OSError):  # It is adopted again at the next start.
                    await disk.write_manifest(snapshot)

    async def flush(self, model: str) -> None:
        """Move a model's snapshots to disk, once its servers have ended."""
        await self._flush(lambda snapshot: snapshot.model == model and not snapshot.is_stale)

    async def _forget_with_slots(self, which: Selector) -> None:
        for forget in self.holders:
            forget(which)
        await self.forget(which)

    async def _flush(self, which: Callable[[Snapshot], bool]) -> None:
        await self._remove_strays()
        flushed = list(filter(which, self._inventory))
        for snapshot in flushed:
            await self._fetcher.until_written(snapshot)
        await self._write_back.write(flushed)
        for snapshot in flushed:
            self._write_back.release(snapshot)

    async def _remove_strays(self) -> None:
        for tier in self._inventory.file_tiers:
            await tier.remove_strays()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(self.sweep_seconds)
            await self._write_back.sweep()
