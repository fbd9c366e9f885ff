"""Saving and restoring while nobody waits. `scheduler/bets.py` decides what."""

import asyncio
import contextlib
import time

from warmslot.errors import RequestError
from warmslot.prefix.prefix import Prefix, Selector
from warmslot.prompts.model import ServedModel
from warmslot.scheduler.bets import Bets, EarlyRestore
from warmslot.scheduler.planner import snapshot_of
from warmslot.scheduler.state import Job, Plan, Slot
from warmslot.slots.lease import SlotLease
from warmslot.slots.slot_manager import SlotManager

SHORTEST_LULL_SECONDS = 0.25


class Lulls:
    """A save or a restore blocks its server and can't be stopped, so each waits until the quiet has outlasted it."""

    def __init__(self, slots: SlotManager, model: ServedModel) -> None:
        self.bets = Bets(slots.scheduler)
        self._slots = slots
        self._model = model
        self._store = slots.snapshots.store
        self._restored: Prefix | None = None
        """What the last early restore has put in a slot."""
        self._quiet_since = 0.0
        self._is_over = asyncio.Event()
        """Set once a request has ended the present lull."""

    def end(self) -> None:
        """A request has come, or has changed what the slots hold."""
        self._is_over.set()

    def forget(self, which: Selector) -> None:
        self.bets.arrivals.forget(which)
        if self._restored and which(self._restored):
            self._restored = None

    def has_restored_for(self, plan: Plan) -> bool:
        """Whether the plan goes on from what an early restore has left."""
        held = plan.displaced
        return held is not None and held is self._restored and not plan.source and 2 * plan.start.tokens >= held.tokens

    async def run(self) -> None:
        if not self._slots.costs.capabilities.snapshots:
            return
        try:
            while True:
                await self._until_lull()
                # Cancelling a call would free a slot that the server is still working on.
                await asyncio.shield(self._slots.tasks.spawn(self._use_lull()))
                await self._is_over.wait()
        finally:
            self.end()

    async def _until_lull(self) -> None:
        while True:
            self._is_over.clear()
            self._quiet_since = time.monotonic()
            was_quiet = self._is_quiet
            await asyncio.sleep(SHORTEST_LULL_SECONDS)
            if was_quiet and self._is_quiet:
                return

    async def _use_lull(self) -> None:
        with contextlib.suppress(RequestError):
            restore = self.bets.restore()
            if restore and await self._outlasts(restore.seconds):
                await self._restore(restore)
            for save in self.bets.saves(time.monotonic()):
                if not await self._outlasts(save.seconds):
                    return
                await self._save(save.slot)

    async def _outlasts(self, seconds: float) -> bool:
        """Wait until the lull has lasted so long. False if it ends first."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._quiet_since + seconds - time.monotonic()):
                await self._is_over.wait()
        return self._is_quiet

    @property
    def _is_quiet(self) -> bool:
        """An idle prefill comes first, as it changes what there is to save."""
        scheduler = self._slots.scheduler
        is_working = any(replica.grants for replica in scheduler.replicas)
        return not (self._is_over.is_set() or is_working or scheduler.waiting or self._slots.idle_work)

    async def _save(self, slot: Slot) -> None:
        lease = self._lease(slot, slot.content) if self._is_quiet else None
        if lease:
            async with lease:
                insertion = lease.reserve(lease.held, is_early=True)
                await lease.save(insertion)
                self._slots.events["early_save"] += insertion.is_new

    async def _restore(self, bet: EarlyRestore) -> None:
        """It gives up between any two steps if a request has come, and evicts nothing that has no snapshot."""
        snapshot = bet.snapshot
        with self._store.lock(snapshot, is_leaving=True):
            if not await self._store.prefetch(snapshot):
                return
            for slot in bet.slots:
                await self._save(slot)
            if not (self._is_quiet and all(map(self._is_saved, bet.slots))):
                return
            self.bets.note_restore(bet)
            target, *in_the_way = bet.slots
            for slot in in_the_way:
                await self._empty(slot)
            lease = self._lease(target, snapshot.content) if self._is_quiet and self._is_saved(target) else None
            if lease:
                async with lease:
                    lease.reserve(lease.held)  # Its early copy is now all that there is.
                    await lease.restore_early(snapshot)
                    self._restored = lease.held

    async def _empty(self, slot: Slot) -> None:
        lease = self._lease(slot, slot.content) if self._is_quiet and self._is_saved(slot) else None
        if lease:
            async with lease:
                lease.reserve(lease.held)  # Its early copy is now all that there is.
                await lease.erase()

    def _is_saved(self, slot: Slot) -> bool:
        return not slot.content or bool(snapshot_of(slot.content, self._slots.scheduler.catalog, self._slots.costs))

    def _lease(self, slot: Slot, content: Prefix | None) -> SlotLease | None:
        """`content` is what the slot is going to hold."""
        if not content:
            return None
        job = Job(content=content, reserved_tokens=content.tokens, is_chore=True, is_early=True)
        grant = self._slots.scheduler.borrow(slot, job)
        if not grant:
            return None
        self._slots.scheduler.hold(slot, content)
        return SlotLease(self._slots, self._model, grant)
