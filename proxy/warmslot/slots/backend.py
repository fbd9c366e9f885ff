"""A model whose servers run on this machine, while it is loaded."""

import asyncio
import contextlib
import functools
import logging
import time
import weakref
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Any, Self

from warmslot.cache.catalog import Catalog
from warmslot.cache.shared.fetching import Shortfall
from warmslot.cache.store import SnapshotStore
from warmslot.config.schema import ModelConfig
from warmslot.errors import RequestError
from warmslot.launch.running import RunningServers
from warmslot.llamacpp.capabilities import Feature
from warmslot.llamacpp.errors import KVCacheFullError, ServerLostError, UpstreamError
from warmslot.llamacpp.feature_checks import FeatureChecks
from warmslot.memo import Memo
from warmslot.observability.misses import Inquiry, Known, MissAnalyzer, outline
from warmslot.pipeline.backend import Backend, Explain
from warmslot.pipeline.context import Endpoint, RequestContext
from warmslot.plugin import JSON
from warmslot.plugin_manager.hook_runner import HookRunner
from warmslot.prefix.media import MediaCosts
from warmslot.prefix.prefix import Prefix
from warmslot.prompts.model import ServedModel
from warmslot.prompts.renderer import Renderer
from warmslot.prompts.token_counts import TokenCounts
from warmslot.scheduler.cost_model import CostModel
from warmslot.scheduler.queue import Scheduler
from warmslot.scheduler.state import Grant, Job
from warmslot.slots import jobs
from warmslot.slots.chores import Chores
from warmslot.slots.crashes import CrashTracker
from warmslot.slots.endpoints import check_served
from warmslot.slots.erasing import Eraser
from warmslot.slots.forecast import Forecast
from warmslot.slots.idle_prefill import IdlePrefill
from warmslot.slots.lease import SlotLease
from warmslot.slots.lulls import Lulls
from warmslot.slots.monitor import Monitor
from warmslot.slots.shared_prompts import SharedPrompt
from warmslot.slots.sharing import Sharing
from warmslot.slots.slot_manager import SlotManager
from warmslot.slots.snapshot_manager import SnapshotManager
from warmslot.slots.warming import Warming
from warmslot.tasks import Tasks

log = logging.getLogger(__name__)

FIRST_IMAGE_TOKENS = 512
"""The guess until one has been measured."""
MAX_LEADS = 8
RATES_SECONDS = 60


class LocalBackend(Backend):
    def __init__(
        self,
        launched: RunningServers,
        config: ModelConfig,
        hooks: HookRunner,
        store: SnapshotStore,
        costs: CostModel,
        checks: FeatureChecks,
    ) -> None:
        self.launched = launched
        # Snapshots of an earlier load may be in the store, though this load's self-test has failed.
        catalog = store.catalog(launched.fingerprint) if launched.capabilities.snapshots else Catalog()
        context = launched.servers[0].context
        scheduler = Scheduler(costs, catalog.within(context))
        self._misses = MissAnalyzer(scheduler, store, launched.fingerprint)
        self.past_turns = self._misses.turns
        self.snapshots = SnapshotManager(
            store, launched.fingerprint, costs, checks, lambda: launched.has_changed, self.past_turns.note, context
        )
        self.slots = SlotManager(launched, scheduler, self.snapshots)
        super().__init__(_served_model(self.slots, config, hooks))
        self._chores = Chores(self.slots, self.model)
        self._lulls = Lulls(self.slots, self.model)
        self._monitor = Monitor(self.slots, config.max_memory, self.model.context)
        self._crashes = CrashTracker()
        self._retries: weakref.WeakSet[RequestContext] = weakref.WeakSet()
        """Requests whose next attempt is a second try."""
        self._paused: weakref.WeakKeyDictionary[RequestContext, Grant] = weakref.WeakKeyDictionary()
        """For each reply that has been paused, its first grant."""
        self._leases: weakref.WeakSet[SlotLease] = weakref.WeakSet()
        """A turn is concluded only after its slot is free, and may be erased in between."""
        self._served = {Endpoint.CHAT, Endpoint.COMPLETION} if launched.capabilities.generates else set()
        self._leads: Memo[str, list[bytes]] = Memo(MAX_LEADS)
        self._shared: list[SharedPrompt] = []
        self.sharing = Sharing(self.slots)
        self.eraser = Eraser(self.slots, self._chores, self._lulls, self._misses, self._unfinished)
        store.holders.append(self.eraser.forget)
        self._housekeeping = Tasks()
        self._housekeeping.spawn(self.sharing.join())
        self._housekeeping.spawn(self._chores.save_quiet_slots())
        self._housekeeping.spawn(self._lulls.run())
        self._housekeeping.spawn(self._keep_rates())
        if launched.capabilities.snapshots and self.slots.sends_slot_ids:
            self._housekeeping.spawn(Warming(self.slots, self.model).run())

    def __str__(self) -> str:
        layout = self.launched.layout
        slots = layout.slots * len(self.launched.servers)
        source = " from one KV cache" if layout.unified and layout.slots > 1 else ""
        return f"{slots} slots, {self.model.context} tokens a conversation{source}; {self.launched.capabilities}"

    @property
    def identity(self) -> object:
        return self.launched.identity.of_model, self.launched.template_digest, self.model.exact_prompts

    async def route(self, ctx: RequestContext) -> Self:
        self._lulls.end()
        await self._crashes.admit(ctx)
        if ctx.endpoint not in self._served:
            await check_served(self.model, ctx.endpoint, generates=self.launched.capabilities.generates)
            self._served.add(ctx.endpoint)
        if ctx.request.max_tokens is None:
            ctx.request.max_tokens = self.launched.default_max_tokens
        return self

    @contextlib.asynccontextmanager
    async def acquire(self, ctx: RequestContext) -> AsyncIterator[SlotLease]:
        generation = ctx.generation
        first = None
        if generation and generation.is_paused:
            first = self._paused.get(ctx)  # There is none if the model has been loaded anew since the pause.
            job = first.job if first else self._ranked(await self._job(ctx), ctx)
            job = jobs.resumed(job, generation.transcript, self.model.context)
        else:
            job = self._ranked(await self._job(ctx), ctx)
            ctx.request.state[Shortfall] = await self.sharing.fetch(job)
        queued = time.monotonic()
        async with self.slots.lease(job, functools.partial(self._lease, ctx)) as lease:
            self._lulls.end()
            self._lulls.bets.note(lease.grant)
            ctx.record.queued_seconds += time.monotonic() - queued
            await self.model.hooks.run("slot_granted", record=ctx.record, tokens=lease.grant.unevaluated)
            ctx.request.state[Known] = self._misses.known(job, lease.plan)
            self._leases.add(lease)
            if first:
                lease.grant.deletions += first.deletions
            with self._monitor.watching(lease):
                try:
                    yield lease
                finally:
                    if ctx.generation:
                        ctx.record.replica = lease.slot.replica.number
                        ctx.record.slot = lease.slot.id
                        ctx.record.restored |= bool(lease.restored) or self._lulls.has_restored_for(lease.plan)
            if lease.is_paused:
                self._paused[ctx] = first or lease.grant
        self._crashes.clear(ctx)

    async def conclude(self, ctx: RequestContext) -> Explain | None:
        """Learn from a turn, and start on the next one's prefix."""
        lease = ctx.lease
        assert isinstance(lease, SlotLease)
        assert ctx.generation
        turn = ctx.generation.turn
        costs = self.slots.costs
        costs.observe(turn.reply, lease.grant.content, lease.grant.idle_cells)
        if turn.reply.tool_calls:
            self._lulls.bets.arrivals.await_tool(lease.job.content)
        ctx.record.saved_seconds = ctx.record.cached_tokens * costs.prefill.value
        if not ctx.endpoint.has_prompt:
            return None
        inquiry = Inquiry(
            turn=turn,
            asked=outline(turn.request),
            grant=lease.grant,
            restored=bool(lease.restored),
            known=turn.request.state[Known],
            model=self.model,
            losses=self._misses.losses,
            shortfall=turn.request.state.get(Shortfall),
            may_quote=ctx.may_quote,
        )
        held = lease.held
        if held:
            past = self.past_turns.add(inquiry.asked, turn.reply, held, lease.slot, inquiry.known.past)
            if lease.grant.has_deleted(held):
                past.fate = "erased"
            is_still_there = not lease.slot.grant and lease.slot.content is held
            ran_to_its_end = turn.reply.finish_reason and not ctx.generation.stop
            if is_still_there and ran_to_its_end and self.slots.sends_slot_ids:
                forecast = Forecast(ctx.generation, held, self.model, self.slots, self._leads)
                IdlePrefill(lease.slot, forecast, on_done=functools.partial(self.past_turns.rewrite, past))
        # The plan of a resumed reply's lease says nothing of how its prompt was reused.
        return None if lease.job.is_resumed else inquiry.miss

    async def may_retry(self, ctx: RequestContext, error: RequestError) -> bool:
        generation = ctx.generation
        length = error.details.get("n_prompt_tokens")
        if generation and length and isinstance(error, UpstreamError):
            # Once its images are priced right, the plugins may trim the prompt to fit.
            return await self.model.counts.learn(ctx.request, generation.turn.prompt.text, length, self.model.context)
        if isinstance(error, ServerLostError):
            self._crashes.record(ctx, error)
        elif isinstance(error, KVCacheFullError):
            # A picture may take more room than was promised for it, and not every reply can go on from its text.
            self.slots.events["pool_overflow"] += 1
        else:
            return False
        was_first_try = isinstance(ctx.lease, SlotLease) and not ctx.lease.job.is_retry
        if not was_first_try or (generation and generation.sent_something):
            return False
        self._retries.add(ctx)
        self.slots.events["retry"] += 1
        return True

    def share(self, prompts: Sequence[JSON]) -> None:
        """Take the model's `shared_prompts`, in place of any earlier ones."""
        if prompts and not self.launched.capabilities.snapshots:
            log.warning("%s: `shared_prompts` needs snapshots, which do not work here.", self.model.name)
            return
        for earlier in self._shared:
            earlier.is_retired = True
        self._shared[:] = [SharedPrompt(body, self.model, self.slots) for body in prompts]
        for prompt in self._shared:
            self._housekeeping.spawn(prompt.keep())

    async def get(self, path: str) -> Any:
        server = await self.slots.live_server()
        return await server.client.get(path)

    def held(self) -> list[Prefix]:
        return self.slots.scheduler.held()

    async def save_all(self) -> None:
        """Before the servers end."""
        await self._housekeeping.cancel()
        for slot in list(self.slots.idle_work):
            self.slots.stop_idle_work(slot)
        await self.slots.tasks.wait()
        await self._chores.save_all()

    async def close(self) -> None:
        self.snapshots.store.holders.remove(self.eraser.forget)
        await self._monitor.stop()
        await self._housekeeping.cancel()
        await self.slots.tasks.cancel()
        await self.launched.stop()
        await asyncio.to_thread(self.launched.rates_file.write, self.slots.costs.rates())

    def _unfinished(self) -> list[Grant]:
        return [*(lease.grant for lease in self._leases), *self._paused.values()]

    async def _keep_rates(self) -> None:
        """For the start after a crash."""
        written = self.slots.costs.rates()
        while True:
            await asyncio.sleep(RATES_SECONDS)
            rates = self.slots.costs.rates()
            if rates != written:
                await asyncio.to_thread(self.launched.rates_file.write, rates)
                written = rates

    async def _job(self, ctx: RequestContext) -> Job:
        if not ctx.generation:
            return jobs.for_pooling(ctx.request, self.model, self.slots)
        turn = ctx.generation.turn
        job = await jobs.for_turn(turn, self.model, self.slots)
        job = await jobs.allow_pauses(job, ctx.generation, self.model, self.slots)
        return jobs.allow_cuts(job, turn, self.slots) if ctx.endpoint.has_prompt else job

    def _ranked(self, job: Job, ctx: RequestContext) -> Job:
        is_retry = ctx in self._retries
        self._retries.discard(ctx)
        request = ctx.request
        return replace(
            job,
            priority=functools.partial(self.model.hooks.prioritize, request),
            is_background=request.caller.background,
            # The request whose hook made this one may keep the model loaded, and they would wait for each other.
            can_leave=request.caller.background and not request.made_by,
            is_retry=is_retry,
            # A retry keeps its place in the queue. A further batch does not, so that chats get their turn.
            arrived=ctx.arrived if is_retry else time.monotonic(),
        )

    def _lease(self, ctx: RequestContext, grant: Grant) -> SlotLease:
        return SlotLease(self.slots, self.model, grant, ctx)


def _served_model(slots: SlotManager, config: ModelConfig, hooks: HookRunner) -> ServedModel:
    launched = slots.launched
    most = launched.servers[0].context
    is_exact = launched.capabilities.has(Feature.EXACT_PROMPTS)
    media = MediaCosts(min(FIRST_IMAGE_TOKENS, most // 8))
    return ServedModel(
        name=slots.checks.model,
        context=min(most, config.context or most),
        template=launched.template,
        special_tokens=launched.special_tokens,
        exact_prompts=is_exact,
        hooks=hooks,
        renderer=Renderer(slots.post, launched.marker, is_wrapped=is_exact),
        counts=TokenCounts(
            slots.post,
            slots.scheduler.nearest,
            slots.costs.tokens_per_byte,
            media,
            launched.shift_for,
            launched.template_digest,
        ),
        post=slots.post,
    )
