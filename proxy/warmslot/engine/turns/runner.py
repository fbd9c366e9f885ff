"""A request's way through one loaded model."""

import asyncio
import contextlib
import copy
import functools
import time
from dataclasses import replace
from typing import Any, Self

from warmslot.config.schema import ModelConfig
from warmslot.engine.hosting.launching import Launched
from warmslot.engine.prompts.model import LoadedModel
from warmslot.engine.prompts.rendering import allowed_tools
from warmslot.engine.records.journal import Trace
from warmslot.engine.records.misses import Ledger
from warmslot.engine.turns.attempt import Attempt
from warmslot.engine.turns.crashes import Suspects
from warmslot.engine.turns.generation import Emit, Generation, explained
from warmslot.engine.turns.monitor import Monitor
from warmslot.engine.turns.pause import plan_slices
from warmslot.engine.turns.sequel import after_reasoning, joined
from warmslot.errors import RequestError
from warmslot.host.chain import Chain
from warmslot.plugin import JSON, Prompt, Reply, Request, Stop, Turn
from warmslot.servers.capabilities import Feature
from warmslot.servers.errors import KVCacheFullError, RefusalError, ServerLostError
from warmslot.slots.pool import Pool
from warmslot.slots.prefill import Prefill
from warmslot.slots.rota import Rota
from warmslot.slots.state import Job, Phase

REPLY_ROOM = 512
"""Tokens of a shared pool set aside for a reply at first. It takes more as it grows."""
ESTIMATED_BYTES = 2048
"""A shared pool admits on estimates only when this little of the prompt is new."""


class Runner:
    def __init__(self, launched: Launched, model: LoadedModel, pool: Pool, chain: Chain, config: ModelConfig) -> None:
        self.launched = launched
        self.model = model
        self.pool = pool
        self.chain = chain
        self.rota = Rota(pool, min(launched.batch_tokens, model.context))
        self._ledger = Ledger()
        self._suspects = Suspects()
        self._attempts: set[Attempt] = set()
        # Progress is reported for each batch. Without it, a whole prompt passes in silence.
        silent_tokens = launched.batch_tokens if launched.capabilities.has(Feature.PROGRESS) else model.context
        self.monitor = Monitor(pool, self._attempts, config, silent_tokens)

    def __str__(self) -> str:
        layout, replicas = self.launched.layout, len(self.launched.servers)
        source = " from a shared pool" if layout.shared and layout.slots > 1 else ""
        size = f"{layout.slots * replicas} slots, {self.model.context} tokens a conversation{source}"
        return f"{size}; {self.launched.capabilities}"

    def with_plugins(self, model: LoadedModel, chain: Chain) -> Self:
        """A runner on the same servers. Requests that have begun keep the plugins that they began with."""
        successor = copy.copy(self)
        successor.model, successor.chain = model, chain
        return successor

    async def get(self, path: str) -> Any:
        return await (await self.pool.live_server()).client.get(path)

    async def answer(self, request: Request, emit: Emit | None, trace: Trace) -> Reply:
        await self._let_turns_settle(request.scope)
        if request.max_tokens is None:
            request.max_tokens = self.launched.default_max_tokens
        await self.chain.run("rewrite_request", request=request, model=self.model)
        self._suspects.check(request)
        reply, stop = await self._generate(request, emit, trace)
        self._suspects.acquit(request)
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
            self._suspects.accuse(request)
            raise
        alone, arrived = False, time.monotonic()
        while True:
            watchers = await self.chain.watchers(request, prompt, self.model)
            job = await self._job(request, prompt, arrived, alone=alone)
            generation = trace.generation = Generation(request, body, watchers, emit)
            turn = Turn(request, prompt, generation.transcript.reply)
            attempt = Attempt(self.pool, job, turn, generation, own.text if own != prompt else None)
            try:
                return await self._try(attempt, trace), generation.stop
            except RequestError as error:
                length = error.details.get("n_prompt_tokens") if isinstance(error, RefusalError) else None
                if length and await self.model.learn_length(request, prompt, length):
                    return await self._generate(request, emit, trace)  # The plugins may now trim it to fit.
                if not (alone := self._may_retry(request, attempt, error)):
                    raise explained(error) from None

    async def _let_turns_settle(self, scope: str) -> None:
        """A quick client sends its next turn before the last one has been remembered."""
        settling = [
            attempt.work
            for attempt in self._attempts
            if attempt.work and attempt.job.phase is Phase.BRIEF and attempt.job.content.owner == scope
        ]
        if settling:
            await asyncio.wait(settling)

    async def _prompt(self, request: Request) -> tuple[Prompt, Prompt, JSON]:
        """The template's own prompt, the one to evaluate, and the body that has the server do so."""
        renderer = self.model.renderer
        own = await renderer.own_prompt(request)
        prompt = await self.chain.rewrite_prompt(request, own, self.model)
        if request.allowed_tools is not None:
            # The grammar is made from these alone. The exact prompt still shows all, and so keeps its prefix.
            request = replace(request, body={**request.body, "tools": allowed_tools(request)})
            own = await renderer.own_prompt(request)
        rewritable = self.model.exact_prompts or request.kind == "completion" or prompt == own
        if rewritable and (body := await renderer.upstream_body(request, own, prompt)):
            return own, prompt, body
        own = await renderer.own_prompt(request)  # A plugin may have changed the request as well.
        return own, own, await renderer.upstream_body(request, own, own) or request.body

    async def _job(self, request: Request, prompt: Prompt, arrived: float, *, alone: bool) -> Job:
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
            score=functools.partial(self.chain.score_slot, request),
            room=content.tokens + min(max_tokens, REPLY_ROOM, model.context // 4),
            fresh=request.body.get("cache_prompt") is False,
            alone=alone,
            shift_tokens=self.shift_tokens(request),
            hint=request.slot_hint,
        )

    def shift_tokens(self, request: Request) -> int:
        """The server shifts only a KV cache that it can cut anywhere, and never with a projector."""
        tokens = request.body.get("n_cache_reuse", self.launched.shift_tokens)
        return max(tokens, 0) if isinstance(tokens, int) and self.launched.can_shift else 0

    async def _try(self, attempt: Attempt, trace: Trace) -> Reply:
        async def settle(turn: Turn) -> None:
            await self.chain.notify("turn_ended", turn=turn, model=self.model)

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
        record, reply = trace.record, generation.transcript.reply
        trace.note(generation)
        record.replica, record.slot, record.restored = lease.slot.replica.number, lease.slot.id, lease.restored
        record.queued_seconds = attempt.granted_at - attempt.job.arrived
        record.saved_seconds = record.cached_tokens * self.pool.keeper.rates.prefill.value
        if not attempt.is_settled:
            return
        record.miss, prefilled = self._ledger.explain(turn, lease, self.model, quotes=trace.quotes)
        can_prefill = self.launched.capabilities.has(Feature.PINS)
        if attempt.left_behind and reply.finish_reason and not generation.stop and can_prefill:
            pieces, rates = generation.transcript.pieces, self.pool.keeper.rates
            plan = functools.partial(plan_slices, turn, pieces, self.model, self.chain, rates)
            self.pool.prefill(lease.slot, Prefill(attempt.left_behind, plan, prefilled))

    def _may_retry(self, request: Request, attempt: Attempt, error: RequestError) -> bool:
        if isinstance(error, KVCacheFullError):
            self.pool.events["pool_overflow"] += 1
        elif isinstance(error, ServerLostError):
            self._suspects.accuse(request)
            self._suspects.check(request)
        else:
            return False
        retry = not attempt.job.alone and not attempt.generation.sent_something
        self.pool.events["retry"] += retry
        return retry
