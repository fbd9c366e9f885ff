"""A request's way through one loaded model."""

import asyncio
import functools
import time
from collections.abc import Callable
from dataclasses import replace

from warmslot.engine.attempt import Attempt
from warmslot.engine.generation import Emit, Generation
from warmslot.engine.launching import Launched
from warmslot.engine.misses import Ledger
from warmslot.engine.model import LoadedModel
from warmslot.engine.pause import plan_slices
from warmslot.errors import RequestError
from warmslot.host.chain import Chain
from warmslot.plugin import JSON, Prompt, Record, Reply, Request, Turn
from warmslot.servers.client import RefusalError, ServerLostError
from warmslot.slots.pool import Pool
from warmslot.slots.prefill import Prefill
from warmslot.slots.state import Job, Phase

REPLY_ROOM = 512
"""Tokens of a shared pool set aside for a reply at first. It takes more as it grows."""
ESTIMATED_BYTES = 2048
"""A shared pool admits on estimates only when this little of the prompt is new."""
_POOL_FULL = "Context size has been exceeded"


class Runner:
    def __init__(self, launched: Launched, model: LoadedModel, pool: Pool, chain: Chain) -> None:
        self.launched = launched
        self.model = model
        self.pool = pool
        self.chain = chain
        self._ledger = Ledger()
        self._attempts: set[Attempt] = set()

    async def answer(
        self, request: Request, emit: Emit | None, record: Record, after: Callable[[asyncio.Task[None]], None]
    ) -> Reply:
        """`after` is given the work that goes on when the reply is out, and that completes the record."""
        await self._let_turns_settle(request.scope)
        if request.max_tokens is None:
            request.max_tokens = self.launched.default_max_tokens
        await self.chain.run("rewrite_request", request=request, model=self.model)
        prompt, body = await self._prompt(request)
        job = await self._job(request, prompt)
        while True:
            watchers = await self.chain.watchers(request, prompt, self.model)
            attempt = Attempt(self.pool, job, request, prompt, Generation(request, body, watchers, emit))
            try:
                return await self._try(attempt, record)
            except RequestError as error:
                if not self._may_retry(attempt, error):
                    raise _explained(error) from None
            finally:
                if attempt.work:
                    after(attempt.work)
            job = replace(job, alone=True, phase=Phase.PREFILL, generated=0, awaited=False)

    async def _let_turns_settle(self, scope: str) -> None:
        """A quick client sends its next turn before the last one has been remembered."""
        settling = [
            attempt.work
            for attempt in self._attempts
            if attempt.work and attempt.job.phase is Phase.BRIEF and attempt.job.content.scope.split("\0")[0] == scope
        ]
        if settling:
            await asyncio.wait(settling)

    async def _prompt(self, request: Request) -> tuple[Prompt, JSON]:
        renderer = self.model.renderer
        own = await renderer.own_prompt(request)
        prompt = await self.chain.rewrite_prompt(request, own, self.model)
        rewritable = self.model.exact_prompts or request.kind == "completion" or prompt == own
        if rewritable and (body := await renderer.upstream_body(request, own, prompt)):
            return prompt, body
        own = await renderer.own_prompt(request)  # A plugin may have changed the request as well.
        return own, await renderer.upstream_body(request, own, own) or request.body

    async def _job(self, request: Request, prompt: Prompt) -> Job:
        model = self.model
        content = model.content(request, prompt.text)
        tokens = content.tokens
        if self.launched.layout.shared:
            known = max((shared for shared, _ in self.pool.scheduler.nearest(content)), default=0)
            if len(content.text) - known > ESTIMATED_BYTES:
                tokens = max(await model.count_tokens(request, prompt), tokens if b"\0" in content.text else 0)
        max_tokens = model.context if request.max_tokens is None else request.max_tokens
        return Job(
            content=replace(content, tokens=tokens),
            arrived=time.monotonic(),
            max_tokens=max_tokens,
            score=functools.partial(self.chain.score_slot, request),
            room=tokens + min(max_tokens, REPLY_ROOM, model.context // 4),
            fresh=request.body.get("cache_prompt") is False,
        )

    async def _try(self, attempt: Attempt, record: Record) -> Reply:
        async def settle(turn: Turn) -> None:
            await self.chain.notify("turn_ended", turn=turn, model=self.model)

        self._attempts.add(attempt)
        try:
            return await attempt.reply(settle)
        finally:
            if attempt.work:
                attempt.work.add_done_callback(lambda _: self._conclude(attempt, record))
            else:
                self._attempts.discard(attempt)

    def _conclude(self, attempt: Attempt, record: Record) -> None:
        self._attempts.discard(attempt)
        lease, turn, generation = attempt.lease, attempt.turn, attempt.generation
        assert lease
        assert attempt.granted_at
        reply = generation.transcript.reply
        record.replica, record.slot, record.restored = (
            lease.slot.replica.number,
            lease.slot.id,
            lease.restored,
        )
        record.prompt_tokens, record.cached_tokens = reply.prompt_tokens, reply.cached_tokens
        record.generated_tokens, record.finish_reason = reply.generated_tokens, reply.finish_reason
        record.queued_seconds = attempt.granted_at - attempt.job.arrived
        if generation.first_token_at:
            record.first_token_seconds = time.time() - record.started - (time.monotonic() - generation.first_token_at)
        if not turn:
            return
        record.miss, prefilled = self._ledger.explain(turn, lease, self.model)
        if attempt.left_behind and reply.finish_reason and not turn.request.body.get("lora"):
            pieces, rates = generation.transcript.pieces, self.pool.keeper.rates
            plan = functools.partial(plan_slices, turn, pieces, self.model, self.chain, rates)
            self.pool.prefill(lease.slot, Prefill(attempt.left_behind, plan, prefilled))

    def _may_retry(self, attempt: Attempt, error: RequestError) -> bool:
        pool_full = isinstance(error, RefusalError) and _POOL_FULL in error.message
        if pool_full:
            self.pool.events["pool_overflow"] += 1
        if not (pool_full or isinstance(error, ServerLostError)):
            return False
        retry = not attempt.job.alone and not attempt.generation.sent_something
        self.pool.events["retry"] += retry
        return retry


def _explained(error: RequestError) -> RequestError:
    if error.code == "exceed_context_size_error":
        return RequestError.context_overflow(error.details["n_prompt_tokens"], error.details["n_ctx"])
    return error
