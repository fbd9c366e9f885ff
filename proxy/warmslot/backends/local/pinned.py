"""Carrying out the plans of `scheduler.pinned`: saving, restoring and erasing slots."""

import contextlib
import functools
import math
from dataclasses import replace

from warmslot.backends.local.backend import LocalBackend
from warmslot.backends.local.lease import UNKNOWN_SCOPE, Evicted, Eviction, SlotLease
from warmslot.backends.local.snapshot_manager import SnapshotManager
from warmslot.errors import RequestError
from warmslot.llamacpp.capabilities import Feature
from warmslot.llamacpp.client import Listener
from warmslot.llamacpp.views import Progress
from warmslot.pipeline.context import RequestContext
from warmslot.plugin import JSON
from warmslot.scheduler.cost_model import CostModel
from warmslot.scheduler.pinned import PinnedScheduler
from warmslot.scheduler.planner import FEW_TOKENS
from warmslot.scheduler.prefix import CachedPrefix
from warmslot.scheduler.state import Job, Plan, Slot
from warmslot.snapshots.disk import StoredSnapshot


class PinnedBackend(LocalBackend):
    @functools.cached_property
    def snapshots(self) -> SnapshotManager:
        return SnapshotManager(
            self._store, self.model.name, self.launched.fingerprint, self.slots.costs, self.slots.checks
        )

    async def save_all(self) -> None:
        await super().save_all()
        for replica in self.slots.scheduler.replicas:
            for slot in sorted(replica.slots, key=lambda slot: slot.last_used):
                with self.snapshots.reserve(None if slot.job else slot.content) as snapshot:
                    await self.snapshots.save(self.slots.client_of(slot), slot.id, snapshot)

    def _scheduler(self, costs: CostModel) -> PinnedScheduler:
        return PinnedScheduler(costs, self._store.index(self.launched.fingerprint))

    def _lease(self, ctx: RequestContext, job: Job, plan: Plan) -> SlotLease:
        return PinnedLease(self.slots, ctx, self.model, job, plan).reserving(self.snapshots)

    async def _erase(self, slot: Slot) -> None:
        if slot.content:
            self.snapshots.forget(slot.content)
        await self.snapshots.erase(self.slots.client_of(slot), slot.id)


class PinnedLease(SlotLease):
    def reserving(self, snapshots: SnapshotManager) -> "PinnedLease":
        """Reserve the snapshots that the plan writes, and pin the one that it reads."""
        self._snapshots, source = snapshots, self.plan.source
        self._source = source if isinstance(source, StoredSnapshot) else None
        self._copy = None
        if isinstance(source, Slot):
            self._source = self._reserve(source.content)
            self._copy = source, self._borrow(source, source.content), self._slots.client_of(source)
        if self._source:
            self._resources.enter_context(snapshots.store.pin(self._source))
        self._displaced = self._reserve(self.plan.displaced if self.plan.save else None)
        self._evict = self._eviction_of(self.plan.cleared)
        return self

    async def prepare(self) -> None:
        if self._copy:
            holder, job, client = self._copy
            await self._snapshots.save(client, holder.id, self._source)
            self._slots.release(holder, job, holder.content, holder.last_used)
        async with self._slots.evicting[self.slot.replica.number]:
            await self._finish_idle_work()
            await self._snapshots.save(self.client, self.slot.id, self._displaced)
            await self._evict()
        if self._source:
            self.held, self.slot.scope = None, UNKNOWN_SCOPE
            self.restored = await self._snapshots.restore(self.client, self.slot.id, self._source)
            if self.restored:
                self.held, self.slot.scope = self._source.content, self._source.content.scope
            self._slots.events["restore" if self.restored else "failed_restore"] += 1
        for slot in self.slot.replica.slots if self.job.pooling else ():
            slot.scope = UNKNOWN_SCOPE

    async def stream(self, path: str, body: JSON, listener: Listener) -> None:
        """If others wait for this prompt, the request is closed after its prefill, saved, and sent again."""
        prefill: Progress | None = None

        def until_awaited(event: JSON) -> bool:
            nonlocal prefill
            progress = Progress.of(event.get("prompt_progress"))
            if listener(event):
                return True
            if progress and progress.is_done and self.job.awaited and self.job.max_tokens > FEW_TOKENS:
                prefill, self._is_accepted = progress, False
            return prefill is not None

        await super().stream(path, body, until_awaited)
        if earlier := prefill:
            await self._share()
            await super().stream(path, body, lambda event: listener(_after(earlier, event)))

    async def _share(self) -> None:
        assert self.read_back
        await self.read_back.until_idle()
        await self._snapshots.save(self.client, self.slot.id, self._reserve(self.job.content))
        self.job.awaited = self.job.no_cache = False
        self._slots.events["shared_prefill"] += 1
        self.generating(0)

    def _reserve(self, content: CachedPrefix | None) -> StoredSnapshot | None:
        return self._resources.enter_context(self._snapshots.reserve(content))

    def _eviction_of(self, cleared: Evicted) -> Eviction:
        async def evict() -> None:
            for slot, job, snapshot in borrowed:
                with contextlib.suppress(RequestError):
                    await self._snapshots.save(self.client, slot.id, snapshot)
                    await self._snapshots.erase(self.client, slot.id)
                    slot.scope = None
                self._slots.release(slot, job, None, -math.inf)

        for slot, _ in cleared:
            self._slots.stop_idle_work(slot)
        borrowed = [(slot, self._borrow(slot, content), self._reserve(content)) for slot, content in cleared]
        return evict

    async def _finish_idle_work(self) -> None:
        """A snapshot that can't rewind is of use only if it is a prefix of the next turn."""
        if self._displaced and self._unfinished_work and not self._slots.costs.capabilities.rewinds:
            with contextlib.suppress(RequestError):
                finished = await self._unfinished_work.finish(self.client)
                self.held = self._displaced.content = finished or self._displaced.content

    def _check_prediction(self, cached: int) -> bool:
        is_right = super()._check_prediction(cached)
        if self._source and self.restored:
            self._slots.checks.observe(Feature.SNAPSHOTS, works=is_right)
            if not is_right and cached < self.plan.reused / 4:
                self._snapshots.store.discard(self._source)
        return is_right


def _after(earlier: Progress, event: JSON) -> JSON:
    """An event of a request that was sent again, as if the earlier prefill had been its own."""
    if progress := Progress.of(event.get("prompt_progress")):
        event["prompt_progress"] |= {"cache": earlier.cached, "time_ms": earlier.milliseconds + progress.milliseconds}
    if counts := Progress.of_timings(event.get("timings")):
        whole = replace(counts, cached=earlier.cached, milliseconds=earlier.milliseconds + counts.milliseconds)
        event["timings"] |= whole.timings()
    return event
