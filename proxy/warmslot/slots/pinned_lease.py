"""Carrying out a plan of `scheduler.pinned`: evicting, restoring, and making resume points on the way."""

import bisect
import contextlib
import math
from collections.abc import AsyncIterator, Callable
from dataclasses import replace

from warmslot.cache.snapshot import Snapshot
from warmslot.cache.store import Insertion
from warmslot.errors import RequestError
from warmslot.llamacpp.capabilities import Feature, Resume
from warmslot.llamacpp.client import Listener
from warmslot.llamacpp.views import Progress
from warmslot.plugin import JSON
from warmslot.prefix.prefix import START, UNKNOWN_SCOPE, Prefix
from warmslot.scheduler.planner import FEW_TOKENS
from warmslot.scheduler.state import Slot
from warmslot.slots.cuts import Cutter
from warmslot.slots.lease import Evicted, Eviction, SlotLease
from warmslot.slots.prefill import Prefiller, Slice
from warmslot.slots.snapshot_manager import SnapshotManager
from warmslot.slots.steps import Pace


class PinnedLease(SlotLease):
    def reserving(self, snapshots: SnapshotManager) -> "PinnedLease":
        """Pin the snapshot that the plan reads, and reserve those that it writes."""
        self._snapshots, plan, source = snapshots, self.plan, self.plan.source
        self._source = source if isinstance(source, Snapshot) else None
        self._copy, self._earlier = None, Progress(0, 0, 0)
        """What the calls before the request itself have done: `total` is 0 until there is one."""
        if isinstance(source, Slot):
            self._copied = self._reserve(source.content)
            self._source = self._copied.snapshot
            self._copy = source, self._borrow(source, source.content), self._slots.client_of(source)
        self._pin = self._resources.enter_context(contextlib.ExitStack())
        if self._source:
            self._pin.enter_context(
                snapshots.store.lock(self._source, is_leaving=self._source.is_left_behind_by(self.job.content))
            )
        self._displaced = self._reserve(plan.displaced if plan.save else None)
        self._evict = self._eviction_of(plan.cleared)
        if plan.skips_save:
            self._slots.events["save_skipped"] += 1
        return self

    async def prepare(self) -> None:
        if self._copy:
            holder, job, client = self._copy
            await self._snapshots.save(client, holder.id, self._copied)
            self._slots.release(holder, job, holder.content, holder.last_used)
        async with self._slots.evicting[self.slot.replica.number]:
            await self._finish_idle_work()
            await self._snapshots.save(self.client, self.slot.id, self._displaced)
            await self._evict()
            if self.job.pooling:
                await self._take_all_slots()
        if self._source:
            self.held, self.slot.scope = None, UNKNOWN_SCOPE
            self.restored = await self._snapshots.restore(self.client, self.slot.id, self._source, self.job.content)
            if self.restored:
                self.held, self.slot.scope = self._source.content, self._source.content.scope
            self._slots.events["restore" if self.restored else "failed_restore"] += 1
        self._pin.close()
        if self._snapshots.has_changed():
            self.slot.scope = UNKNOWN_SCOPE  # The job was queued before a write to the model's files.

    async def stream(self, path: str, body: JSON, listener: Listener) -> None:
        """The client sees one request, however many calls its prefill takes."""
        prefill: Progress | None = None

        def until_awaited(event: JSON) -> bool:
            nonlocal prefill
            progress = Progress.of(event.get("prompt_progress"))
            if listener(self._as_one(event)):
                return True
            if progress and progress.is_done and self.job.awaited and self.job.max_tokens > FEW_TOKENS:
                prefill, self._is_accepted = progress, False
            return prefill is not None

        if await self.prefill(lambda progress: listener({"prompt_progress": progress.fields()})):
            return
        await super().stream(path, body, until_awaited)
        if prefill:
            self._earlier = self._with_earlier(prefill)
            await self._share()
            await super().stream(path, body, lambda event: listener(self._as_one(event)))

    async def prefill(self, report: Callable[[Progress], bool]) -> bool:
        """Evaluate up to each branch point and save there, and take a long prompt in steps.

        Returns True if `report` did, which ends it.
        """
        job, pace = self.job, Pace(self._slots, self.job, self.slot.replica)
        try:
            job.is_stepping = pace.is_needed
            if not self.generation or not (job.branches or job.is_stepping):
                return False
            async for piece, is_branch in self._cuts(
                Cutter(self.generation.turn.request, job.content, self._model), pace
            ):
                step = await self._evaluate(piece, report)
                if is_branch:
                    await self._save_branch()
                if report(self._earlier):
                    return True
                if job.is_stepping:
                    await pace.after(step)
            return False
        finally:
            job.branches, job.sent, job.is_stepping = [], len(job.content.text), False

    async def _cuts(self, cutter: Cutter, pace: Pace) -> AsyncIterator[tuple[Slice, bool]]:
        """Each is chosen once the one before is done, as a job that arrives meanwhile may ask for a branch point."""
        job, ends = self.job, await cutter.tokens()
        if not job.content.media_tokens:
            job.content = job.content.counted(len(ends))
        while len(ends) < self.server.context:  # Otherwise the server will refuse the prompt.
            start = START
            if self.held and self._may_reuse:
                start = self.held.reusable_for(job.content, self._slots.costs.capabilities.live)
            done = max(bisect.bisect_right(ends, start.length), self._earlier.processed)
            goal = bisect.bisect_right(ends, job.branches[0]) if job.branches else len(ends)
            if job.is_stepping and goal - done > 1.5 * pace.step:
                job.sent = ends[done + pace.step - 1]
                yield await cutter.first(done + pace.step), False
            elif job.branches:
                job.sent = job.branches[0]
                if piece := await cutter.before(job.sent):
                    yield piece, True
                job.branches = [length for length in job.branches if length > job.sent]
                self._slots.dispatch()
            else:
                return

    async def _evaluate(self, piece: Slice, report: Callable[[Progress], bool]) -> Progress:
        job, capabilities = self.job, self._slots.costs.capabilities

        def on_progress(progress: Progress) -> None:
            job.unevaluated = max(job.content.tokens - max(progress.processed, progress.cached), 1)
            report(replace(self._with_earlier(progress), total=max(job.content.tokens, progress.total + 1)))

        held = (self.held or Prefix("", b"", 0)) if self._may_reuse else None
        self._is_lost = True
        self.held, step = await Prefiller(self.client, self.slot.id, capabilities).evaluate(piece, held, on_progress)
        self.slot.scope, self._is_lost = job.content.scope, False
        self._check_prediction(step.cached, step.total)
        self._earlier = replace(self._with_earlier(step), total=max(job.content.tokens, step.total + 1))
        return step

    async def _save_branch(self) -> None:
        if self.held:
            # Within the system prompt and tools, or where strangers part, it belongs to no one conversation.
            is_own = self.plan.is_own_branch and self.job.sent > max(self.job.preamble, default=0)
            content = self.held if is_own else replace(self.held, conversation_key="")
            insertion = self._resources.enter_context(self._snapshots.insert(content, is_branch=True))
            await self._snapshots.save(self.client, self.slot.id, insertion)
            self._slots.events["resume_point"] += insertion.is_new

    def _with_earlier(self, progress: Progress) -> Progress:
        if not (earlier := self._earlier).total:
            return progress
        # What the server could not reuse of an earlier call, it has evaluated twice.
        cached = max(earlier.cached - max(earlier.processed - progress.cached, 0), 0)
        return replace(progress, cached=cached, milliseconds=earlier.milliseconds + progress.milliseconds)

    def _as_one(self, event: JSON) -> JSON:
        if self._earlier.total and (progress := Progress.of(event.get("prompt_progress"))):
            event["prompt_progress"] |= self._with_earlier(progress).fields()
        if self._earlier.total and (counts := Progress.of_timings(event.get("timings"))):
            event["timings"] |= self._with_earlier(counts).timings()
        return event

    async def _share(self) -> None:
        """Others wait for this prompt. The request has been closed after its prefill, and is to be sent again."""
        assert self.read_back
        await self.read_back.until_idle()
        await self._snapshots.save(self.client, self.slot.id, self._reserve(self.job.content))
        self.job.awaited = self.job.no_cache = False
        self._slots.events["shared_prefill"] += 1
        self.generating(0)

    def _reserve(self, content: Prefix | None) -> Insertion:
        return self._resources.enter_context(self._snapshots.insert(content))

    def _eviction_of(self, cleared: Evicted) -> Eviction:
        async def evict() -> None:
            for slot, job, insertion in borrowed:
                with contextlib.suppress(RequestError):
                    await self._snapshots.save(self.client, slot.id, insertion)
                    await self._snapshots.erase(self.client, slot.id)
                    slot.scope = None
                self._slots.release(slot, job, None, -math.inf)

        for slot, _ in cleared:
            self._slots.stop_idle_work(slot)
        borrowed = [(slot, self._borrow(slot, content), self._reserve(content)) for slot, content in cleared]
        return evict

    async def _finish_idle_work(self) -> None:
        """A snapshot that resumes only from its end is of use only if it is a prefix of the next turn."""
        displaced = self._displaced.snapshot if self._displaced.is_new else None
        if displaced and self._unfinished_work and self._slots.costs.capabilities.saved is Resume.END:
            with contextlib.suppress(RequestError):
                self.held = await self._unfinished_work.finish(self.client, displaced.content) or self.held
                displaced.content = replace(self.held or displaced.content, checkpoints=())

    def _note_reuse(self, cached: int, *, is_right: bool) -> None:
        if not (self._source and self.restored):
            return
        content = self._source.content
        real = tuple(point for point in content.checkpoints if not cached < point.tokens <= self.plan.start.tokens)
        if is_right or real == content.checkpoints:
            self._slots.checks.observe(Feature.SNAPSHOTS, works=is_right)
        else:
            self._source.content = replace(content, checkpoints=real)
