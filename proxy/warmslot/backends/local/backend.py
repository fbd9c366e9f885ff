"""A request's way through one loaded model."""

import asyncio
import contextlib
import copy
import functools
import time
from dataclasses import replace
from typing import Any, Self

from warmslot.backends.local.idle_prefill import IdlePrefill
from warmslot.backends.local.launcher import RunningServers
from warmslot.backends.local.monitor import Monitor
from warmslot.backends.local.prefill_plan import plan_slices
from warmslot.backends.local.rota import Rota
from warmslot.backends.local.slot_manager import SlotManager
from warmslot.config.schema import ModelConfig
from warmslot.errors import RequestError
from warmslot.llamacpp.capabilities import Feature
from warmslot.llamacpp.errors import KVCacheFullError, ServerLostError, UpstreamError
from warmslot.observability.misses import MissAnalyzer
from warmslot.observability.request_log import Trace
from warmslot.pipeline.attempt import Attempt
from warmslot.pipeline.crashes import CrashTracker
from warmslot.pipeline.forced_answer import after_reasoning, joined
from warmslot.pipeline.generation import Emit, Generation, explained
from warmslot.plugin import JSON, Prompt, Reply, Request, Stop, Turn
from warmslot.plugin_manager.hook_runner import HookRunner
from warmslot.prompts.model import LoadedModel
from warmslot.prompts.renderer import allowed_tools
from warmslot.scheduler.state import Job, Phase

REPLY_ROOM = 512
"""Tokens of a shared pool set aside for a reply at first. It takes more as it grows."""
ESTIMATED_BYTES = 2048
"""A shared pool admits on estimates only when this little of the prompt is new."""


class LocalBackend:
    def __init__(
        self, launched: RunningServers, model: LoadedModel, pool: SlotManager, hooks: HookRunner, config: ModelConfig
    ) -> None:
        self.launched = launched
        self.model = model
        self.pool = pool
        self.hooks = hooks
        self.rota = Rota(pool, min(launched.batch_tokens, model.context))
        self._misses = MissAnalyzer()
        self._crashes = CrashTracker()
        self._attempts: set[Attempt] = set()
        # Progress is reported for each batch. Without it, a whole prompt passes in silence.
        silent_tokens = launched.batch_tokens if launched.capabilities.has(Feature.PROGRESS) else model.context
        self.monitor = Monitor(pool, self._attempts, config, silent_tokens)

    def __str__(self) -> str:
        layout, replicas = self.launched.layout, len(self.launched.servers)
        source = " from a shared pool" if layout.shared and layout.slots > 1 else ""
        size = f"{layout.slots * replicas} slots, {self.model.context} tokens a conversation{source}"
        return f"{size}; {self.launched.capabilities}"

    def with_plugins(self, model: LoadedModel, hooks: HookRunner) -> Self:
        """A runner on the same servers. Requests that have begun keep the plugins that they began with."""
        successor = copy.copy(self)
        successor.model, successor.hooks = model, hooks
        return successor

    async def get(self, path: str) -> Any:
        return await (await self.pool.live_server()).client.get(path)

    async def answer(self, request: Request, emit: Emit | None, trace: Trace) -> Reply:
        await self._let_turns_settle(request.scope)
        if request.max_tokens is None:
            request.max_tokens = self.launched.default_max_tokens
        await self.hooks.run("rewrite_request", request=request, model=self.model)
        self._crashes.check(request)
        reply, stop = await self._generate(request, emit, trace)
        self._crashes.clear(request)
        if stop and stop.then_answer and (sequel := after_reasoning(request, reply)):
            await asyncio.wait(trace.afterwork)
            with contextlib.suppress(RequestError):
                answer, _ = await self._generate(sequel, emit, trace)
                request.notes.pop("stopped")
                request.notes |= {"reasoning_stopped": stop.reason, **sequel.notes}
                return joined(reply, answer)
        return reply

    async def _generate(self, request: Request, emit: Emit | None, trace: Trace) -> tuple[Reply, Stop | None]:
        try:
            own, prompt, body = await self._prompt(request)
        except ServerLostError:
            self._crashes.record(request)
            raise
        exclusive, arrived = False, time.monotonic()
        while True:
            watchers = await self.hooks.watchers(request, prompt, self.model)
            job = await self._job(request, prompt, arrived, exclusive=exclusive)
            generation = trace.generation = Generation(request, body, watchers, emit)
            turn = Turn(request, prompt, generation.accumulator.reply)
            attempt = Attempt(self.pool, job, turn, generation, own.text if own != prompt else None)
            try:
                return await self._try(attempt, trace), generation.stop
            except RequestError as error:
                length = error.details.get("n_prompt_tokens") if isinstance(error, UpstreamError) else None
                if length and await self.model.learn_length(request, prompt, length):
                    return await self._generate(request, emit, trace)  # The plugins may now trim it to fit.
                if not (exclusive := self._may_retry(request, attempt, error)):
                    raise explained(error) from None

    async def _let_turns_settle(self, scope: str) -> None:
        """A quick client sends its next turn before the last one has been remembered."""
        settling = [
            attempt.work
            for attempt in self._attempts
            if attempt.work and attempt.job.phase is Phase.RELEASING and attempt.job.content.owner == scope
        ]
        if settling:
            await asyncio.wait(settling)

    async def _prompt(self, request: Request) -> tuple[Prompt, Prompt, JSON]:
        """The template's own prompt, the one to evaluate, and the body that has the server do so."""
        renderer = self.model.renderer
        own = await renderer.own_prompt(request)
        prompt = await self.hooks.rewrite_prompt(request, own, self.model)
        if request.allowed_tools is not None:
            # The grammar is made from these alone. The exact prompt still shows all, and so keeps its prefix.
            request = replace(request, body={**request.body, "tools": allowed_tools(request)})
            own = await renderer.own_prompt(request)
        rewritable = self.model.exact_prompts or request.kind == "completion" or prompt == own
        if rewritable and (body := await renderer.upstream_body(request, own, prompt)):
            return own, prompt, body
        own = await renderer.own_prompt(request)  # A plugin may have changed the request as well.
        return own, own, await renderer.upstream_body(request, own, own) or request.body

    async def _job(self, request: Request, prompt: Prompt, arrived: float, *, exclusive: bool) -> Job:
        model = self.model
        content = model.content(request, prompt.text)
        max_tokens = model.context if request.max_tokens is None else request.max_tokens
        # The server knows nothing of a cap on one conversation's share of its pool.
        is_capped = model.context < self.launched.servers[0].context
        if is_capped and not await model.fits(request, prompt, max_tokens):
            content = replace(content, tokens=await model.count_tokens(request, prompt))
            request.limit(max_tokens := max(min(model.context - content.tokens, max_tokens), 1), "context")
        elif self.launched.layout.shared and model.unknown_bytes(request, prompt.text) > ESTIMATED_BYTES:
            content = replace(content, tokens=await model.count_tokens(request, prompt))
        return Job(
            content=content,
            arrived=arrived,
            max_tokens=max_tokens,
            score=functools.partial(self.hooks.score_slot, request),
            room=content.tokens + min(max_tokens, REPLY_ROOM, model.context // 4),
            no_cache=request.body.get("cache_prompt") is False,
            exclusive=exclusive,
            shift_tokens=self.shift_tokens(request),
            hint=request.slot_hint,
        )

    def shift_tokens(self, request: Request) -> int:
        """The server shifts only a KV cache that it can cut anywhere, and never with a projector."""
        tokens = request.body.get("n_cache_reuse", self.launched.shift_tokens)
        return max(tokens, 0) if isinstance(tokens, int) and self.launched.can_shift else 0

    async def _try(self, attempt: Attempt, trace: Trace) -> Reply:
        async def settle(turn: Turn) -> None:
            await self.hooks.notify("turn_ended", turn=turn, model=self.model)

        self._attempts.add(attempt)
        try:
            return await attempt.reply(settle, lambda: self._conclude(attempt, trace))
        finally:
            if attempt.work:
                trace.afterwork.append(attempt.work)
            else:
                self._attempts.discard(attempt)

    def _conclude(self, attempt: Attempt, trace: Trace) -> None:
        self._attempts.discard(attempt)
        lease, turn, generation = attempt.lease, attempt.turn, attempt.generation
        assert lease
        assert attempt.granted_at
        record, reply = trace.record, generation.accumulator.reply
        trace.note(generation)
        record.replica, record.slot, record.restored = lease.slot.replica.number, lease.slot.id, lease.restored
        record.queued_seconds = attempt.granted_at - attempt.job.arrived
        record.saved_seconds = record.cached_tokens * self.pool.snapshots.costs.prefill.value
        if not attempt.is_settled:
            return
        record.miss, prefilled = self._misses.explain(turn, lease, self.model, quotes=trace.quotes)
        can_prefill = self.launched.capabilities.has(Feature.PINS)
        if attempt.left_behind and reply.finish_reason and not generation.stop and can_prefill:
            pieces, costs = generation.accumulator.pieces, self.pool.snapshots.costs
            plan = functools.partial(plan_slices, turn, pieces, self.model, self.hooks, costs)
            self.pool.prefill(lease.slot, IdlePrefill(attempt.left_behind, plan, prefilled))

    def _may_retry(self, request: Request, attempt: Attempt, error: RequestError) -> bool:
        if isinstance(error, KVCacheFullError):
            self.pool.events["pool_overflow"] += 1
        elif isinstance(error, ServerLostError):
            self._crashes.record(request)
            self._crashes.check(request)
        else:
            return False
        retry = not attempt.job.exclusive and not attempt.generation.sent_something
        self.pool.events["retry"] += retry
        return retry
