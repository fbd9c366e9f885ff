"""One job's hold on a slot, from making it ready to giving it back."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from warmslot.errors import RequestError
from warmslot.llamacpp.capabilities import Feature
from warmslot.llamacpp.views import Progress, SlotView
from warmslot.plugin import JSON
from warmslot.scheduler.planner import FEW_TOKENS
from warmslot.scheduler.prefix import CachedPrefix
from warmslot.scheduler.state import Job, Phase, Plan, Slot
from warmslot.snapshots.disk import StoredSnapshot

if TYPE_CHECKING:
    from warmslot.backends.local.slot_manager import SlotManager

log = logging.getLogger(__name__)

GROWTH_TOKENS = 256
"""How much more of a shared pool a reply takes when it outgrows its room."""
DRAIN_POLL_SECONDS = 0.02


class Lease:
    """Whoever is given a lease must await `prepare`, and in the end call `release`."""

    def __init__(self, pool: "SlotManager", job: Job, plan: Plan) -> None:
        self.job = job
        self.plan = plan
        self.slot = slot = plan.slot
        self.server = pool.servers[slot.replica.number]
        self.restored = False
        self._pool = pool
        self._snapshots = snapshots = pool.snapshots
        self.held = plan.displaced
        """What the slot really holds, while the scheduler's picture shows what it is going to hold."""

        self._arrival: asyncio.Lock | None = None
        self._encoding_since: float | None = None
        self._is_counted = False

        # Snapshots are announced now, before the scheduler's next decision.
        self._unfinished_prefill = pool.prefills.pop(slot, None)
        if self._unfinished_prefill:
            self._unfinished_prefill.cancel()
        self._source = self._claim_source()
        self._eviction = snapshots.expect(plan.displaced) if plan.save and plan.displaced else None
        self._clearing = self._announce(plan.cleared)

    @property
    def fields(self) -> JSON:
        """What the request must carry."""
        clean = self.job.no_cache or self.slot.scope not in (None, self.job.content.scope)
        pin = self.slot.id if self.plan.pinned else None
        return {"cache_prompt": not clean, **self._snapshots.costs.capabilities.fields_for(pin)}

    @property
    def should_share(self) -> bool:
        return self.job.awaited and self.job.max_tokens > FEW_TOKENS and self.slot.job is self.job

    async def prepare(self) -> None:
        """Save what is displaced, and restore what is needed."""
        client = self.server.client
        async with self._pool.evicting[self.slot.replica.number]:
            if self._eviction:
                await self._finish_prefill(self._eviction)
                await self._snapshots.save(client, self.slot.id, self._eviction)
            await self._clear(self._clearing)
        if self._source:
            self.held = None
            self.restored = await self._snapshots.restore(client, self.slot.id, self._source)
            if self.restored:
                self.held, self.slot.scope = self._source.content, self._source.content.scope
            self._pool.events["restore" if self.restored else "failed_restore"] += 1
        await self._keep_order()

    def accepted(self) -> None:
        """The server has put the request in the slot."""
        self._arrived()
        self.held, self.slot.scope = self.job.content, self.job.content.scope

    def prefilling(self, progress: Progress) -> None:
        job, total, cached = self.job, progress.total, progress.cached
        if not self._is_counted:
            self._is_counted = True
            job.room += total - job.content.tokens
            self.held = job.content = job.content.counted(total)
            self._check_prediction(cached)
            if job.content.media_tokens:
                self._pool.on_counted(job.content)
                is_as_planned = self.plan.pictures and cached < self.plan.reused + job.content.media_tokens / 2
                self._encoding_since = time.monotonic() if is_as_planned and not progress.is_done else None
        job.unevaluated = total - max(cached, progress.processed)
        if not job.unevaluated:
            self._encoded(total - cached)

    def generating(self, generated: int) -> None:
        job = self.job
        job.generated = generated
        if job.phase is Phase.PREFILL:
            job.phase = Phase.DECODE
            self._pool.dispatch()
        if self.slot.replica.pool and job.content.tokens + generated > job.room - GROWTH_TOKENS // 4:
            self._grow()

    async def share(self) -> None:
        """Save the prompt for those who wait for it. The request has been closed, and is to be sent again."""
        await self.drain()
        if snapshot := self._snapshots.expect(self.job.content):
            await self._snapshots.save(self.server.client, self.slot.id, snapshot)
        self.job.awaited = self.job.no_cache = False
        self._pool.events["shared_prefill"] += 1
        self.generating(0)

    async def drain(self, is_ours: Callable[[SlotView], bool] = lambda view: False) -> SlotView | None:
        """Wait until the server shows the slot idle, and return what it shows of it.

        `is_ours` tells the slot from others when the server chose it.
        """
        while self._snapshots.costs.capabilities.has(Feature.SLOT_STATES):
            views = await self.server.client.slots()
            if self.plan.pinned:
                if not views[self.slot.id].is_busy:
                    return views[self.slot.id]
            elif sum(view.is_busy for view in views) < len(self.slot.replica.jobs) or not self.slot.job:
                return self._find(views, is_ours)
            await asyncio.sleep(DRAIN_POLL_SECONDS)
        return None

    def ending(self) -> None:
        self.job.phase = Phase.RELEASING

    def release(self, reply_text: bytes = b"", reply_tokens: int = 0, *, lost: bool = False) -> CachedPrefix | None:
        """Give the slot back with the reply added. `lost` says that its content can't be told."""
        self._arrived()
        content = None if lost else self.held
        if content is self.job.content:
            # The last token was sampled, but never evaluated.
            content = content.extended(reply_text, max(reply_tokens - 1, 0))
        if lost and self.slot.scope != self.job.content.scope:
            self.slot.scope = "\0unknown"
        self._pool.release(self.slot, self.job, content)
        return content

    async def _keep_order(self) -> None:
        """The server deals out slots in order of arrival, and a request with pictures is easily overtaken."""
        lock = self._pool.arriving[self.slot.replica.number]
        is_placed_by_server = not self._snapshots.costs.capabilities.snapshots
        if is_placed_by_server and any(job.content.media_tokens for job in self.slot.replica.jobs):
            await lock.acquire()
            self._arrival = lock

    def _arrived(self) -> None:
        if self._arrival:
            self._arrival.release()
        self._arrival = None

    def _encoded(self, evaluated: int) -> None:
        costs, content = self._snapshots.costs, self.job.content
        if self._encoding_since is not None:
            words = min(evaluated, content.tokens - content.media_tokens) * costs.prefill.value
            costs.encode.observe(max(time.monotonic() - self._encoding_since - words, 0), self.plan.pictures)
        self._encoding_since, self.job.unencoded = None, 0

    def _find(self, views: list[SlotView], is_ours: Callable[[SlotView], bool]) -> SlotView | None:
        ours = [view for view in views if not view.is_busy and is_ours(view)]
        view = next((view for view in ours if view.id == self.slot.id), ours[0] if ours else None)
        if view:
            self._pool.scheduler.relabel(self.slot, view.id, self.plan.displaced)
        return view

    def _claim_source(self) -> StoredSnapshot | None:
        source = self.plan.source
        if isinstance(source, Slot):
            holder, source = source, self._snapshots.expect(source.content) if source.content else None
            self._pool.tasks.spawn(self._copy(holder, source))
        if not isinstance(source, StoredSnapshot):
            return None
        self._snapshots.store.claim(source)
        return source

    async def _copy(self, slot: Slot, snapshot: StoredSnapshot | None) -> None:
        job = slot.job
        try:
            if snapshot:
                await self._snapshots.save(self._pool.servers[slot.replica.number].client, slot.id, snapshot)
        finally:
            if job:
                self._pool.release(slot, job, slot.content, slot.last_used)

    async def _finish_prefill(self, snapshot: StoredSnapshot) -> None:
        """A snapshot that can't rewind is of use only if it is a prefix of the next turn."""
        if self._unfinished_prefill and not self._snapshots.costs.capabilities.rewinds:
            with contextlib.suppress(RequestError):
                finished = await self._unfinished_prefill.finish(self.server.client, self.slot.id)
                self.held = snapshot.content = finished or snapshot.content

    def _announce(self, cleared: list[tuple[Slot, CachedPrefix]]) -> list[tuple[Slot, StoredSnapshot | None]]:
        for slot, _ in cleared:
            if prefill := self._pool.prefills.pop(slot, None):
                prefill.cancel()
        return [(slot, self._snapshots.expect(content)) for slot, content in cleared]

    async def _clear(self, clearing: list[tuple[Slot, StoredSnapshot | None]]) -> None:
        client = self.server.client
        if not self._snapshots.costs.capabilities.snapshots:
            await self._hand_to_server([slot for slot, _ in clearing])
            return
        for slot, snapshot in clearing:
            job = slot.job
            with contextlib.suppress(RequestError):
                if snapshot:
                    await self._snapshots.save(client, slot.id, snapshot)
                await self._snapshots.erase(client, slot.id)
                slot.scope = None
            if job:
                self._pool.release(slot, job, None, -math.inf)

    async def _hand_to_server(self, slots: list[Slot]) -> None:
        """The server keeps whatever an unpinned request displaces, and gives such requests its slots in turn."""
        if not slots:
            return
        jobs = [slot.job for slot in slots]
        if self.held is not self.job.content:
            self.plan.pinned, self.held = False, None
        with contextlib.suppress(RequestError):
            for _ in self.slot.replica.slots:
                await self.server.client.overwrite(None)
        for slot, job in zip(slots, jobs, strict=True):
            if job:
                self._pool.release(slot, job, None)

    def _grow(self) -> None:
        job = self.job
        if job.room < job.content.tokens + job.max_tokens and self.slot.job is job:
            job.room = min(job.room + GROWTH_TOKENS, job.content.tokens + job.max_tokens)
            self._pool.tasks.spawn(self._clear(self._announce(self._pool.scheduler.make_room(self.slot.replica))))

    def _check_prediction(self, cached: int) -> None:
        predicted = min(self.plan.reused, self.job.content.tokens - 1)
        is_mispredicted = cached < 0.75 * predicted - 2 * FEW_TOKENS
        if self.restored:
            self._snapshots.checks.observe(Feature.SNAPSHOTS, works=not is_mispredicted)
        if is_mispredicted:
            self._pool.events["misprediction"] += 1
            log.debug("%s: expected to reuse %d tokens, and reused %d", self.server.name, predicted, cached)
            if self._source and self.restored and cached < predicted / 4:
                self._snapshots.store.discard(self._source)
