"""One job's hold on a slot, from its grant to its release."""

import abc
import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine
from typing import Any, Self, TypeAlias

from warmslot.errors import RequestError
from warmslot.llamacpp.client import Listener
from warmslot.llamacpp.errors import ServerLostError, UpstreamError
from warmslot.llamacpp.views import Progress
from warmslot.pipeline.accumulator import held_text
from warmslot.pipeline.context import RequestContext
from warmslot.pipeline.lease import Lease
from warmslot.plugin import JSON
from warmslot.prefix.prefix import UNKNOWN_SCOPE, Prefix
from warmslot.prefix.resume import after_prefill
from warmslot.prompts.model import ServedModel
from warmslot.scheduler.planner import FEW_TOKENS
from warmslot.scheduler.state import Job, Phase, Plan, Slot
from warmslot.slots.read_back import ReadBack
from warmslot.slots.slot_manager import SlotManager
from warmslot.tasks import Tasks

Evicted: TypeAlias = list[tuple[Slot, Prefix]]
Eviction: TypeAlias = Callable[[], Coroutine[Any, Any, None]]

GROWTH_TOKENS = 256
"""How much more of a unified KV cache a reply takes when it outgrows its share."""


class SlotLease(Lease, abc.ABC):
    """It is bound to one server process. Wherever its block ends, it gives back all that it took at its grant."""

    def __init__(self, slots: SlotManager, ctx: RequestContext, model: ServedModel, job: Job, plan: Plan) -> None:
        self.job = job
        self.plan = plan
        self.slot = plan.slot
        self.server = slots.servers[plan.slot.replica.number]
        self.client = self.server.client
        self.generation = ctx.generation
        self.restored = False
        self.held = plan.displaced
        """What the slot really holds, while the scheduler's view shows what it is going to hold."""
        self.read_back = ReadBack(slots, plan, self.client, ctx.generation) if ctx.generation else None
        self._outcome = ctx.outcome
        self._slots = slots
        self._model = model
        self._resources = contextlib.ExitStack()
        self._background = Tasks()
        self._is_accepted = self._is_checked = self._is_lost = False
        self._reserved_for = job.content.tokens
        self._before: Prefix | None = None
        self._reports: list[Progress] = []
        self._encoding_since: float | None = None
        self._unfinished_work = slots.stop_idle_work(self.slot)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        with self._resources:
            try:
                if isinstance(error, ServerLostError):
                    await self.server.confirm()  # Or a retry could be given a slot of the dead process.
                if not isinstance(error, asyncio.CancelledError):
                    await self._background.wait()
            finally:
                await self._background.cancel()
                self._release()

    @property
    def is_interruptible(self) -> bool:
        """A request that is closed before it has a slot still reaches one later, after the slot was seen idle."""
        return self._is_accepted

    @property
    def is_deserted(self) -> bool:
        """Whether its client has left."""
        return self._outcome.cancelled()

    @property
    def _may_reuse(self) -> bool:
        """Another scope's tokens would show in `cached_tokens`, and in the TTFT."""
        return not self.job.no_cache and self.slot.scope in (None, *self.job.content.scopes)

    async def post(self, path: str, body: JSON) -> Any:
        self._is_lost |= self.job.pooling
        return await self.client.post(path, body)

    async def stream(self, path: str, body: JSON, listener: Listener) -> None:
        def follow(event: JSON) -> bool:
            if not self._is_accepted:
                self._accepted()
            if progress := Progress.of(event.get("prompt_progress")) or Progress.of_timings(event.get("timings")):
                self._prefilling(progress)
            return listener(event)

        fields = self._slots.costs.capabilities.fields_for(self.slot.id if self._slots.pins else None)
        fields["n_cache_reuse"] = self.job.shift_tokens
        self._is_accepted = False
        self._is_lost = True
        self._before = self.held
        self._reports = []
        try:
            await self.client.stream(path, {**body, **fields, "cache_prompt": self._may_reuse}, follow)
        except UpstreamError:
            self._is_lost = self._is_accepted  # A refusal leaves the slot as it was.
            raise

    def generating(self, tokens: int) -> None:
        job, replica = self.job, self.slot.replica
        job.generated, most = tokens, job.content.tokens + job.max_tokens
        if job.phase is Phase.PREFILL:
            job.phase = Phase.DECODE
            self._slots.dispatch()
        is_tight = job.content.tokens + tokens > job.reserved_tokens - GROWTH_TOKENS // 4
        if replica.kv_capacity and is_tight and job.reserved_tokens < most and self.slot.job is job:
            job.reserved_tokens = min(job.reserved_tokens + GROWTH_TOKENS, most)
            if cleared := self._slots.scheduler.make_room(replica):
                self._background.spawn(self._eviction_of(cleared)())

    async def raw_reply(self) -> tuple[str, int] | None:
        return await self.read_back.raw_reply() if self.read_back else None

    async def settle(self) -> None:
        assert self.read_back
        self.job.phase = Phase.RELEASING
        with contextlib.suppress(RequestError):
            self._is_lost = not await self.read_back.run(self.server.context, may_shift=self.job.shifts_context)

    @abc.abstractmethod
    def _eviction_of(self, cleared: Evicted) -> Eviction:
        """Reserve at once what it takes to empty these borrowed slots. The result empties them, and releases them."""

    async def _take_all_slots(self) -> None:
        """The server puts a pooling request's inputs in any slots, and reuses what they hold whatever it is told."""
        scope = self.job.content.scope
        for slot in self.slot.replica.slots:
            if slot.scope not in (None, scope):
                if slot is self.slot:
                    self.held = None
                await self.client.erase(slot.id)
            slot.scope = scope

    def _borrow(self, slot: Slot, content: Prefix | None) -> Job:
        """For a slot that the scheduler has set aside. It goes back unchanged, unless it is released before."""
        assert slot.job
        self._resources.callback(self._slots.release, slot, slot.job, content, slot.last_used)
        return slot.job

    def _accepted(self) -> None:
        self._is_accepted = True
        self.held, self.slot.scope = self.job.content, self.job.content.scope

    def _prefilling(self, progress: Progress) -> None:
        job, total, cached = self.job, progress.total, progress.cached
        if self._reports and self._reports[-1].is_done:
            return
        self._reports.append(progress)
        self.held = job.content = after_prefill(
            self._before, job.content, self._reports, self._slots.costs.capabilities
        )
        if len(self._reports) == 1:
            job.reserved_tokens += total - self._reserved_for
            self._reserved_for = total
            self._check_prediction(cached, total)
            if job.content.media_tokens and self.generation:
                turn, model = self.generation.turn, self._model
                self._background.spawn(model.counts.learn(turn.request, turn.prompt.text, total, model.context))
                is_as_planned = self.plan.images and cached < self.plan.reused + job.content.media_tokens / 2
                self._encoding_since = time.monotonic() if is_as_planned and not progress.is_done else None
        job.unevaluated = total - max(cached, progress.processed)
        if not job.unevaluated:
            self._encoded(total - cached)
            if self.slot.job is job:  # An edit or a regeneration may wait for the slot, if it knows of the checkpoints.
                self._slots.scheduler.hold(self.slot, job.content)

    def _check_prediction(self, cached: int, total: int) -> None:
        if not self._is_checked:
            self._is_checked = True
            is_right = cached >= 0.75 * min(self.plan.reused, self.plan.start.tokens, total - 1) - 2 * FEW_TOKENS
            self._slots.events.update([] if is_right else ["misprediction"])
            self._note_reuse(cached, is_right=is_right)

    def _note_reuse(self, cached: int, *, is_right: bool) -> None:
        """The server has told how much it reused: about as much as was planned, or far less."""
        return

    def _encoded(self, evaluated: int) -> None:
        costs, content = self._slots.costs, self.job.content
        if self._encoding_since is not None:
            text_seconds = min(evaluated, content.tokens - content.media_tokens) * costs.prefill.value
            costs.encode.observe(max(time.monotonic() - self._encoding_since - text_seconds, 0), self.plan.images)
        self._encoding_since, self.job.unencoded = None, 0

    def _release(self) -> None:
        if self._is_lost:
            self.held = None
            # The server would reuse whatever is there: another scope's tokens, or a context that a reply has shifted.
            if self.generation and (self._is_accepted or self.slot.scope != self.job.content.scope):
                self.slot.scope = UNKNOWN_SCOPE
        elif self.held is self.job.content and self.generation:
            # The last token was sampled, but never evaluated.
            reply, pieces = self.generation.turn.reply, self.generation.accumulator.pieces
            text = held_text(reply).removesuffix(pieces[-1] if pieces and reply.finish_reason == "length" else "")
            self.held = self.job.content.extended(text.encode(), max(reply.generated_tokens - 1, 0))
        self._slots.release(self.slot, self.job, self.held)
