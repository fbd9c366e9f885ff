"""A model whose servers run on this machine, while it is loaded."""

import abc
import asyncio
import contextlib
import functools
import logging
import time
import weakref
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Any, Self

from warmslot.cache.store import SnapshotStore
from warmslot.config.schema import ModelConfig
from warmslot.errors import RequestError
from warmslot.launch.launcher import RunningServers
from warmslot.llamacpp.capabilities import Feature
from warmslot.llamacpp.errors import KVCacheFullError, ServerLostError, UpstreamError
from warmslot.llamacpp.feature_checks import FeatureChecks
from warmslot.observability.misses import Inquiry, Known, MissAnalyzer, outline
from warmslot.pipeline.backend import Backend, Explain
from warmslot.pipeline.context import Endpoint, RequestContext
from warmslot.plugin import JSON, Turn
from warmslot.plugin_manager.hook_runner import HookRunner
from warmslot.prefix.media import MediaCosts
from warmslot.prefix.prefix import Prefix, Selector
from warmslot.prompts.media import Media
from warmslot.prompts.model import ServedModel
from warmslot.prompts.renderer import Renderer
from warmslot.prompts.token_counts import TokenCounts
from warmslot.scheduler.cost_model import CostModel
from warmslot.scheduler.queue import Scheduler
from warmslot.scheduler.state import Job, Plan, Slot
from warmslot.slots.crashes import CrashTracker
from warmslot.slots.cuts import preamble_ends
from warmslot.slots.endpoints import check_served
from warmslot.slots.idle_prefill import IdlePrefill
from warmslot.slots.lease import SlotLease
from warmslot.slots.monitor import Monitor
from warmslot.slots.prefill_plan import plan_slices
from warmslot.slots.slot_manager import SlotManager, unavailable
from warmslot.tasks import Tasks

log = logging.getLogger(__name__)

REPLY_TOKENS = 512
"""How much of a unified KV cache is reserved for a reply at first. It takes more as it grows."""
ESTIMATED_BYTES = 2048
"""A unified KV cache admits a prompt on an estimate only when this little of it is new."""
FIRST_IMAGE_TOKENS = 512
"""The guess until one has been measured."""


class LocalBackend(Backend):
    """Its subclasses say how a slot is leased."""

    def __init__(
        self,
        launched: RunningServers,
        config: ModelConfig,
        hooks: HookRunner,
        store: SnapshotStore,
        costs: CostModel,
        checks: FeatureChecks,
    ) -> None:
        self.launched, self._store = launched, store
        layout, most = launched.layout, launched.servers[0].context
        kv_capacity = (layout.capacity or most) if layout.unified else None
        pins = not launched.passes_through
        self.slots = slots = SlotManager(launched.servers, self._scheduler(costs), checks, kv_capacity, pins=pins)
        is_exact, media = (
            launched.capabilities.has(Feature.EXACT_PROMPTS),
            MediaCosts(min(FIRST_IMAGE_TOKENS, most // 8)),
        )
        super().__init__(
            ServedModel(
                name=checks.model,
                context=min(most, config.context or most),
                template=launched.template,
                special_tokens=launched.special_tokens,
                exact_prompts=is_exact,
                hooks=hooks,
                renderer=Renderer(slots.post, launched.marker, is_wrapped=is_exact),
                counts=TokenCounts(
                    slots.post, slots.scheduler.nearest, costs.tokens_per_byte, media, launched.shift_for
                ),
                post=slots.post,
            )
        )
        self._misses = MissAnalyzer(slots.scheduler, store, launched.fingerprint)
        self.past_turns = self._misses.turns
        self._crashes = CrashTracker()
        self._leases: weakref.WeakSet[SlotLease] = weakref.WeakSet()
        """A turn is concluded only after its slot is free, and may be erased in between."""
        self._served = {Endpoint.CHAT, Endpoint.COMPLETION} if launched.capabilities.generates else set()
        # Progress is reported for each batch. Without it, a whole prompt passes in silence.
        silent_tokens = launched.batch_tokens if launched.capabilities.has(Feature.PROGRESS) else self.model.context
        self._monitor = Monitor(slots, config.max_memory, silent_tokens)
        self._housekeeping = Tasks()
        self._housekeeping.spawn(self._housekeep())

    def __str__(self) -> str:
        layout, replicas = self.launched.layout, len(self.launched.servers)
        source = " from one KV cache" if layout.unified and layout.slots > 1 else ""
        size = f"{layout.slots * replicas} slots, {self.model.context} tokens a conversation{source}"
        return f"{size}; {self.launched.capabilities}"

    async def route(self, ctx: RequestContext) -> Self:
        self._crashes.check(ctx)
        if ctx.endpoint not in self._served:
            await check_served(self.model, ctx.endpoint, generates=self.launched.capabilities.generates)
            self._served.add(ctx.endpoint)
        if ctx.request.max_tokens is None:
            ctx.request.max_tokens = self.launched.default_max_tokens
        return self

    @contextlib.asynccontextmanager
    async def acquire(self, ctx: RequestContext) -> AsyncIterator[SlotLease]:
        job = await self._job(ctx.generation.turn) if ctx.generation else self._pooling_job(ctx.request.scope)
        if ctx.generation and ctx.endpoint.has_prompt:
            self._allow_cuts(job, ctx.generation.turn)
        job.exclusive, job.priority = ctx.is_retry, functools.partial(self.model.hooks.prioritize, ctx.request)
        # A retry keeps its place in the queue. A further batch does not, so that chats get their turn.
        queued = time.monotonic()
        job.arrived, job.patient_since = ctx.arrived if ctx.is_retry else queued, queued
        async with self.slots.lease(job, functools.partial(self._lease, ctx, job)) as lease:
            ctx.record.queued_seconds += time.monotonic() - queued
            await self.model.hooks.run("slot_granted", record=ctx.record, tokens=job.unevaluated)
            ctx.request.state[Known] = self._misses.known(job, lease.plan)
            self._leases.add(lease)
            with self._monitor.watching(lease):
                try:
                    yield lease
                finally:
                    if ctx.generation:
                        ctx.record.replica, ctx.record.slot = lease.slot.replica.number, lease.slot.id
                        ctx.record.restored |= lease.restored
        self._crashes.clear(ctx)

    async def conclude(self, ctx: RequestContext) -> Explain | None:
        """Learn from a turn, and start on the next one's prefix."""
        generation = ctx.generation
        lease = ctx.lease
        assert generation
        assert isinstance(lease, SlotLease)
        turn = generation.turn
        costs = self.slots.costs
        costs.observe(turn.reply, lease.job.content)
        ctx.record.saved_seconds = ctx.record.cached_tokens * costs.prefill.value
        if not ctx.endpoint.has_prompt:
            return None
        inquiry = Inquiry(
            turn=turn,
            asked=outline(turn.request),
            job=lease.job,
            plan=lease.plan,
            restored=lease.restored,
            known=turn.request.state[Known],
            model=self.model,
            losses=self._misses.losses,
            may_quote=ctx.may_quote,
        )
        if held := lease.held:
            turns = self.past_turns
            past = turns.add(inquiry.asked, turn.reply, held, lease.slot, inquiry.known.past)
            if any(is_deleted(held) for is_deleted in lease.job.deletions):
                past.fate = "erased"
            is_ours = not lease.slot.job and lease.slot.content is held
            if is_ours and turn.reply.finish_reason and not generation.stop and self.slots.pins:
                plan = functools.partial(plan_slices, generation, held, self.model, self.slots.scheduler)
                IdlePrefill(self.slots, lease.slot, plan, functools.partial(turns.rewrite, past))
        return inquiry.miss

    async def may_retry(self, ctx: RequestContext, error: RequestError) -> bool:
        generation, length = ctx.generation, error.details.get("n_prompt_tokens")
        if generation and length and isinstance(error, UpstreamError):
            # Once its images are priced right, the plugins may trim the prompt to fit.
            return await self.model.counts.learn(ctx.request, generation.turn.prompt.text, length, self.model.context)
        if isinstance(error, ServerLostError):
            self._crashes.record(ctx, error)
        elif isinstance(error, KVCacheFullError):
            self.slots.events["pool_overflow"] += 1
        else:
            return False
        if ctx.is_retry or not ctx.lease or (generation and generation.sent_something):
            return False
        ctx.is_retry = True
        self.slots.events["retry"] += 1
        return True

    def share(self, prompts: Sequence[JSON]) -> None:
        """Take the model's `shared_prompts`, in place of any earlier ones."""
        if prompts:
            log.warning("%s: `shared_prompts` needs snapshots, which do not work here.", self.model.name)

    async def get(self, path: str) -> Any:
        return await (await self.slots.live_server()).client.get(path)

    async def erase(self, replica: int, slot_id: int) -> None:
        """Empty a slot, once it is free, and delete the snapshots of its conversation's turns."""
        slots = self.slots
        while True:
            slot = next(slot for slot in slots.scheduler.replicas[replica].slots if slot.id == slot_id)
            # The server puts a pooling request's inputs in any slots, whether or not we hold them.
            if not any(job.pooling for job in slot.replica.jobs) and (job := slots.scheduler.borrow(slot)):
                break
            if slots.servers[replica].failure:
                raise unavailable(slots.servers[replica])
            await slots.changed()
        content = slot.content
        emptying = self._empty(slot, job)
        if content:
            self.forget(content.has_history_of)
            await self._store.forget(content.has_history_of)
        # The server goes on if the caller leaves, and until it is done the slot is not free.
        if error := await asyncio.shield(emptying):
            raise error

    def held(self) -> list[Prefix]:
        return [slot.content for slot in self._all_slots() if slot.content]

    def forget(self, which: Selector) -> None:
        """See that no slot saves such content from now on. Running requests go on, and are not waited for."""
        self._misses.erased(which)
        running = {slot.job for slot in self._all_slots() if slot.job}
        for holder in running | {lease.job for lease in self._leases}:
            holder.deletions.append(which)
        for slot in self._all_slots():
            if slot.content and which(slot.content):
                self.slots.stop_idle_work(slot)
                if job := self.slots.scheduler.borrow(slot):
                    self._empty(slot, job)

    def _all_slots(self) -> list[Slot]:
        return [slot for replica in self.slots.scheduler.replicas for slot in replica.slots]

    def _empty(self, slot: Slot, job: Job) -> asyncio.Task[RequestError | None]:
        """Erase a borrowed slot in the background, and release it."""

        async def empty() -> RequestError | None:
            try:
                await self._erase(slot)
                slot.scope = None
            except RequestError as error:
                return error
            finally:
                self.slots.release(slot, job, None)
            return None

        self.slots.stop_idle_work(slot)
        return self.slots.tasks.spawn(empty())

    async def save_all(self) -> None:
        """Before the servers end."""
        await self._housekeeping.cancel()
        for slot in list(self.slots.idle_work):
            self.slots.stop_idle_work(slot)
        await self.slots.tasks.wait()

    async def close(self) -> None:
        await self._monitor.stop()
        await self._housekeeping.cancel()
        await self.slots.tasks.cancel()
        await self.launched.stop()

    @abc.abstractmethod
    def _scheduler(self, costs: CostModel) -> Scheduler: ...

    @abc.abstractmethod
    def _lease(self, ctx: RequestContext, job: Job, plan: Plan) -> SlotLease: ...

    @abc.abstractmethod
    async def _erase(self, slot: Slot) -> None: ...

    async def _housekeep(self) -> None:
        """Runs for as long as the model is loaded."""
        return

    async def _job(self, turn: Turn) -> Job:
        model, launched, request, prompt = self.model, self.launched, turn.request, turn.prompt
        content = replace(
            model.counts.content(request, prompt.text), tail=len(Media.of(request.body).weighted(prompt.opening))
        )
        max_tokens = model.context if request.max_tokens is None else request.max_tokens
        # The server knows nothing of a cap on one conversation's share of a unified KV cache.
        if model.context < launched.servers[0].context and not await model.fits(request, prompt, max_tokens):
            content = replace(content, tokens=await model.count_tokens(request, prompt))
            request.limit(max_tokens := max(min(model.context - content.tokens, max_tokens), 1), "context")
        elif launched.layout.unified and model.counts.unknown_bytes(content) > ESTIMATED_BYTES:
            content = replace(content, tokens=await model.count_tokens(request, prompt))
        return Job(
            content=content,
            max_tokens=max_tokens,
            score=functools.partial(model.hooks.score_slot, request),
            reserved_tokens=min(content.tokens, model.context) + min(max_tokens, REPLY_TOKENS, model.context // 4),
            no_cache=request.body.get("cache_prompt") is False,
            shift_tokens=launched.shift_for(request),
            shifts_context=launched.shifts_context,
            hint=request.slot_hint,
        )

    def _allow_cuts(self, job: Job, turn: Turn) -> None:
        """Token ids have no text to cut, and a cut prompt would lose the runs that `--cache-reuse` moves."""
        request, capabilities = turn.request, self.launched.capabilities
        given = request.body.get("prompt") if request.kind == "completion" else ""
        is_text = isinstance(given, str | dict)
        job.can_cut = is_text and capabilities.snapshots and not (job.no_cache or job.shift_tokens)
        job.yields = job.can_cut and self.launched.layout.slots > 1
        if job.can_cut and not capabilities.rewinds:
            job.preamble = preamble_ends(request, turn.prompt)
            starts_loop = request.body.get("tools") and request.messages and request.messages[-1]["role"] == "user"
            job.rewritten_from = (
                job.content.history_length if starts_loop and self.slots.scheduler.rewrites_turns else 0
            )

    def _pooling_job(self, owner: str) -> Job:
        """The watchdog allows a job the time that its tokens could take."""
        tokens = min(self.launched.batch_tokens, self.model.context)
        # A model that can't generate has no KV cache, so all scopes may share its slots.
        scope = f"{owner}\0pooling" if self.launched.capabilities.generates else "\0pooling"
        return Job(content=Prefix(scope, b"", tokens), no_cache=True, pooling=True)
