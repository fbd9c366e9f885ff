"""A local model whose requests are pinned to slots. Where its snapshots do not work, nothing is saved."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Sequence

from warmslot.cache.catalog import Catalog
from warmslot.pipeline.context import RequestContext
from warmslot.plugin import JSON
from warmslot.prefix.prefix import Prefix
from warmslot.scheduler.cost_model import CostModel
from warmslot.scheduler.pinned import PinnedScheduler
from warmslot.scheduler.state import Job, Plan, Slot
from warmslot.slots.backend import LocalBackend
from warmslot.slots.lease import SlotLease
from warmslot.slots.pinned_lease import PinnedLease
from warmslot.slots.shared_prompts import SharedPrompt
from warmslot.slots.snapshot_manager import SnapshotManager


class PinnedBackend(LocalBackend):
    _shared: Sequence[SharedPrompt] = ()

    @functools.cached_property
    def snapshots(self) -> SnapshotManager:
        launched, slots, note = self.launched, self.slots, self._misses.turns.note
        return SnapshotManager(
            self._store, launched.fingerprint, slots.costs, slots.checks, lambda: launched.has_changed, note
        )

    def share(self, prompts: Sequence[JSON]) -> None:
        if not self.launched.capabilities.snapshots:
            super().share(prompts)
            return
        for earlier in self._shared:
            earlier.is_retired = True
        self._shared = [SharedPrompt(body, self.model, self.slots, self.snapshots, self._job) for body in prompts]
        for prompt in self._shared:
            self._housekeeping.spawn(prompt.keep())

    async def save_all(self) -> None:
        await super().save_all()
        for replica in self.slots.scheduler.replicas:
            for slot in sorted(replica.slots, key=lambda slot: slot.last_used):
                await self._save(slot, is_quiet=False)

    def _scheduler(self, costs: CostModel) -> PinnedScheduler:
        # Snapshots of an earlier load may be in the store, though this load's self-test has failed.
        has_snapshots = self.launched.capabilities.snapshots
        return PinnedScheduler(costs, self._store.catalog(self.launched.fingerprint) if has_snapshots else Catalog())

    def _lease(self, ctx: RequestContext, job: Job, plan: Plan) -> SlotLease:
        return PinnedLease(self.slots, ctx, self.model, job, plan).reserving(self.snapshots)

    async def _erase(self, slot: Slot) -> None:
        await self.snapshots.erase(self.slots.client_of(slot), slot.id)

    async def _housekeep(self) -> None:
        """Write each conversation to disk once it has gone quiet, so that a crash loses only the last few minutes."""
        written: dict[tuple[int, int], Prefix | None] = {}
        while self._store.has_disk:
            await asyncio.sleep(self._store.sweep_seconds)
            for slot in [slot for replica in self.slots.scheduler.replicas for slot in replica.slots]:
                is_quiet = time.monotonic() - slot.last_used > self.snapshots.quiet_seconds
                # A save stalls the server's running requests, so it waits for a lull, but not for ever.
                is_overdue = time.monotonic() - slot.last_used > 2 * self.snapshots.quiet_seconds
                is_new = written.get(place := (slot.replica.number, slot.id)) is not slot.content
                if is_new and is_quiet and (is_overdue or not slot.replica.jobs):
                    written[place] = slot.content
                    await self._save(slot, is_quiet=True)

    async def _save(self, slot: Slot, *, is_quiet: bool) -> None:
        if slot.content and (job := self.slots.scheduler.borrow(slot)):
            with contextlib.ExitStack() as stack:
                stack.callback(self.slots.release, slot, job, slot.content, slot.last_used)
                insertion = stack.enter_context(self.snapshots.insert(slot.content, is_quiet=is_quiet))
                await self.snapshots.save(self.slots.client_of(slot), slot.id, insertion)
