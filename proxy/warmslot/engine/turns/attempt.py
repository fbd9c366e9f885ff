"""One try at a reply: from the queue, through a slot, to the slot's release."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from warmslot.engine.prompts.tokenizing import count_unevaluated
from warmslot.engine.turns.generation import Generation
from warmslot.errors import RequestError, ShuttingDownError
from warmslot.plugin import JSON, Reply, Turn
from warmslot.servers.client import RefusalError
from warmslot.slots.lease import Lease
from warmslot.slots.media import TAG
from warmslot.slots.padding import FULL_BATCH, has_room_for_filler
from warmslot.slots.pool import Pool
from warmslot.slots.prefix import Content
from warmslot.slots.rates import Rates
from warmslot.slots.state import Job

SAMPLE_TOKENS = 16
"""Shorter runs say more about a call's overhead than about a rate."""


Settle: TypeAlias = Callable[[Turn], Awaitable[None]]


class Attempt:
    """The slot's work runs in a task of its own: a client that leaves can cut it short, but not skip its end."""

    def __init__(self, pool: Pool, job: Job, turn: Turn, generation: Generation, paddable: str | None = None) -> None:
        """`paddable` is the prompt as the server gets it, if that is plain text."""
        self._paddable = paddable
        self.job = job
        self.generation = generation
        self.lease: Lease | None = None
        self.granted_at: float | None = None
        self.turn = turn
        self.is_settled = False
        self.left_behind: Content | None = None
        self.work: asyncio.Task[None] | None = None
        self._pool = pool
        self._outcome: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()

    async def reply(self, settle: Settle | None = None, released: Callable[[], None] = lambda: None) -> Reply:
        """`settle` is awaited once the client is answered. `released` is called in the step that frees the slot."""
        self._settle, self._released = settle, released
        self._pool.submit(self.job, self._granted)
        try:
            return await self._outcome
        except asyncio.CancelledError:
            self._pool.withdraw(self.job)
            self.generation.abandon()
            raise

    def catch_up(self, views: list[JSON]) -> bool:
        """Learn from the server's view of its slots how many tokens were generated. Returns whether any were."""
        lease = self.lease
        assert lease
        mine = [views[lease.slot.id]] if lease.plan.pinned else [view for view in views if self._is_ours(view)]
        if len(mine) != 1 or not mine[0]["is_processing"] or not self.generation.catch_up(_decoded(mine[0]) or 0):
            return False
        lease.generating(self.generation.transcript.reply.generated_tokens)
        return True

    def _is_ours(self, view: JSON) -> bool:
        ending = "".join(TAG.split(self.turn.prompt.text[-200:])[-1].split())[-100:]
        return "prompt" in view and "".join(view["prompt"][-400:].split()).endswith(ending)

    def _granted(self, lease: Lease | Exception) -> None:
        if isinstance(lease, Exception):
            self._resolve(lease)
        else:
            self.lease, self.granted_at = lease, time.monotonic()
            self.work = self._pool.tasks.spawn(self._occupy(lease))

    def _resolve(self, outcome: Reply | Exception) -> None:
        if self._outcome.done():
            return
        if isinstance(outcome, Exception):
            self._outcome.set_exception(outcome)
        else:
            self._outcome.set_result(outcome)

    async def _occupy(self, lease: Lease) -> None:
        reply = self.generation.transcript.reply
        lost = True
        try:
            try:
                await lease.prepare()
                await self._pad(lease)
                self._resolve(await self.generation.run(lease))
            except Exception as error:
                self._resolve(error)
                # A refusal before the slot was taken, or a plugin's failure, leaves the slot as we know it.
                if not isinstance(error, RequestError) or error.status == 502:
                    await lease.server.confirm()
                    return
                if isinstance(error, RefusalError) and self.generation.accepted:
                    return
            with contextlib.suppress(RequestError):
                await self._read_back(lease, reply)
                lost = reply.prompt_tokens + reply.generated_tokens > lease.server.context
            if self.generation.accepted and self._settle:
                _observe(self._pool.keeper.rates, reply, self.job.content)
                self.is_settled = True
                await self._settle(self.turn)
        finally:
            self._resolve(ShuttingDownError())
            text = reply.content if reply.raw is None else reply.raw
            self.left_behind = lease.release(text.encode(), reply.generated_tokens, lost=lost)
            self._released()

    async def _pad(self, lease: Lease) -> None:
        rates, content, text = self._pool.keeper.rates, self.job.content, self._paddable
        if not (text and rates.padding.may_pay(content.tokens, rates.prefill.value)):
            return
        if lease.fields["cache_prompt"] and has_room_for_filler(content.tokens, lease.server.context):
            tokens = await count_unevaluated(lease.server.client.post, text, content, lease.held)
            is_alone = len(lease.slot.replica.jobs) == 1
            if filler := rates.padding.tokens_for(tokens, content.tokens, rates.prefill.value, is_alone=is_alone):
                self.generation.pad(text, filler)
                self._pool.events["padded"] += 1

    async def _read_back(self, lease: Lease, reply: Reply) -> None:
        """Wait for the slot to be idle, and read the reply as the model wrote it."""
        finished = self.generation.transcript.finished
        if not self.generation.accepted:
            return
        if finished and self.turn.request.kind == "completion":
            reply.raw = reply.content
            if lease.plan.pinned:
                return
        view = await lease.drain(self._is_ours)
        # After a disconnect the slot shows the text of the request before.
        if finished and view and reply.raw is None and _decoded(view) == reply.generated_tokens:
            reply.raw = view.get("generated")


def _decoded(view: JSON) -> int | None:
    progress = view.get("next_token")
    return (progress[0] if isinstance(progress, list) else progress or {}).get("n_decoded")


def _observe(rates: Rates, reply: Reply, content: Content) -> None:
    timings = reply.extra.get("timings", {})
    if not content.media_tokens:
        rates.density.observe(reply.prompt_tokens, len(content.text))
    if reply.finish_reason and timings:
        rates.reply.observe(reply.generated_tokens, 1)
        seconds, tokens = timings["prompt_ms"] / 1000, timings["prompt_n"] + timings.get("padding_n", 0)
        if SAMPLE_TOKENS <= tokens < FULL_BATCH:
            rates.padding.observe(seconds, tokens, reply.prompt_tokens)
        if tokens >= (FULL_BATCH if rates.prefill.is_measured else SAMPLE_TOKENS):
            rates.prefill.observe(seconds, tokens)
        rates.decode.observe(timings["predicted_ms"] / 1000, timings["predicted_n"] - 1)
