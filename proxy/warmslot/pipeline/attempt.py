"""One try at a reply: from the queue, through a slot, to the slot's release."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from warmslot.backends.local.lease import Lease
from warmslot.backends.local.slot_manager import SlotManager
from warmslot.errors import RequestError, ShuttingDownError
from warmslot.llamacpp.capabilities import Feature
from warmslot.llamacpp.errors import UpstreamError
from warmslot.llamacpp.views import Progress, SlotView
from warmslot.pipeline.accumulator import held_text
from warmslot.pipeline.generation import UNPARSABLE, Generation
from warmslot.plugin import Reply, Turn
from warmslot.scheduler.cost_model import CostModel
from warmslot.scheduler.media import TAG
from warmslot.scheduler.prefix import CachedPrefix
from warmslot.scheduler.state import Job

SAMPLE_TOKENS = 16
GOOD_SAMPLE_TOKENS = 64
"""Shorter runs say more about a call's overhead than about a rate."""


Settle: TypeAlias = Callable[[Turn], Awaitable[None]]


class Attempt:
    """The slot's work runs in a task of its own: a client that leaves can cut it short, but not skip its end."""

    def __init__(
        self, pool: SlotManager, job: Job, turn: Turn, generation: Generation, replaced: str | None = None
    ) -> None:
        """`replaced` is the template's own text, if the server is told to evaluate another."""
        self._replaced = replaced
        self.job = job
        self.generation = generation
        self.lease: Lease | None = None
        self.granted_at: float | None = None
        self.turn = turn
        self.is_settled = False
        self.left_behind: CachedPrefix | None = None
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

    def catch_up(self, views: list[SlotView]) -> bool:
        """Learn from the server's view of its slots how many tokens were generated. Returns whether any were."""
        lease = self.lease
        assert lease
        mine = [views[lease.slot.id]] if lease.plan.pinned else [view for view in views if self._is_ours(view)]
        if len(mine) != 1 or not mine[0].is_busy or not self.generation.catch_up(mine[0].decoded):
            return False
        lease.generating(self.generation.accumulator.reply.generated_tokens)
        return True

    def _is_ours(self, view: SlotView) -> bool:
        ending = "".join(TAG.split(self.turn.prompt.text[-200:])[-1].split())[-100:]
        return view.prompt is not None and "".join(view.prompt[-400:].split()).endswith(ending)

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
        reply = self.generation.accumulator.reply
        lost = True
        try:
            try:
                await lease.prepare()
                await self.generation.run(lease)
                if not self.generation.progress and (counts := Progress.of_timings(reply.extra.get("timings"))):
                    lease.prefilling(counts)
                if self.generation.stop is UNPARSABLE or "__verbose" in reply.extra:
                    await self._complete_from_slot(lease, reply)
                self._resolve(reply)
            except Exception as error:
                self._resolve(error)
                # A refusal before the slot was taken, or a plugin's failure, leaves the slot as we know it.
                if not isinstance(error, RequestError) or error.status == 502:
                    await lease.server.confirm()
                    return
                if isinstance(error, UpstreamError) and self.generation.accepted:
                    return
            lost = reply.prompt_tokens + reply.generated_tokens > lease.server.context
            try:
                await self._read_back(lease, reply, is_shifted=lost)
            except UpstreamError:
                self._pool.snapshots.checks.observe(Feature.SLOT_STATES, works=False)
            except RequestError:
                lost = True
            if self.generation.accepted and self._settle:
                _observe(self._pool.snapshots.costs, reply, self.job.content)
                self.is_settled = True
                await self._settle(self.turn)
        finally:
            self._resolve(ShuttingDownError())
            self.left_behind = lease.release(held_text(reply).encode(), reply.generated_tokens, lost=lost)
            self._released()

    async def _complete_from_slot(self, lease: Lease, reply: Reply) -> None:
        """The stream lacks the raw reply, which in these two cases the client is owed."""
        with contextlib.suppress(RequestError):
            if not (view := await lease.drain(self._is_ours)) or (raw := view.raw_reply) is None:
                return
            if self.generation.stop is UNPARSABLE:
                self.generation.recover(raw, view.reply_tokens(reply.prompt_tokens))
                return
            reply.extra["__verbose"]["content"] = raw
            if self.turn.request.body.get("return_tokens"):
                reply.extra["__verbose"] |= await lease.server.client.post("/tokenize", {"content": raw})

    async def _read_back(self, lease: Lease, reply: Reply, *, is_shifted: bool) -> None:
        """Wait for the slot to be idle, and read the reply as the model wrote it."""
        finished, checks = self.generation.accumulator.finished, self._pool.snapshots.checks
        if not self.generation.accepted:
            return
        checks.observe(Feature.PROGRESS, works=bool(self.generation.progress))
        if finished and self.turn.request.kind == "completion":
            reply.raw = reply.content
            if lease.plan.pinned:
                checks.observe(Feature.PINS, works=reply.extra.get("id_slot", lease.slot.id) == lease.slot.id)
                return
        view = await lease.drain(self._is_ours)
        checks.observe(Feature.SLOT_STATES, works=True)
        if finished and view and reply.raw is None and not is_shifted:
            self._check_prompt(view)
            is_readable = self._pool.snapshots.costs.capabilities.has(Feature.RAW_REPLIES)
            if is_readable and view.reply_tokens(reply.prompt_tokens) == reply.generated_tokens:
                reply.raw = view.raw_reply
            checks.observe(Feature.RAW_REPLIES, works=reply.raw is not None)

    def _check_prompt(self, view: SlotView) -> None:
        if view.prompt is None:
            return
        checks, is_ours = self._pool.snapshots.checks, self._is_ours(view)
        checks.observe(Feature.PINS, works=is_ours)
        if is_ours and self._replaced:
            # Some tokenizers add spaces, and a start token.
            shown, ours, replaced = (
                text.replace(" ", "") for text in (view.prompt, self.turn.prompt.text, self._replaced)
            )
            checks.observe(Feature.EXACT_PROMPTS, works=shown.endswith(ours) or not shown.endswith(replaced))


def _observe(costs: CostModel, reply: Reply, content: CachedPrefix) -> None:
    timings = reply.extra.get("timings", {})
    if not content.media_tokens:
        costs.tokens_per_byte.observe(reply.prompt_tokens, len(content.text))
    if reply.finish_reason and timings.keys() >= {"prompt_ms", "prompt_n", "predicted_ms", "predicted_n"}:
        costs.reply.observe(reply.generated_tokens, 1)
        seconds, tokens = timings["prompt_ms"] / 1000, timings["prompt_n"]
        if tokens >= (GOOD_SAMPLE_TOKENS if costs.prefill.is_measured else SAMPLE_TOKENS):
            costs.prefill.observe(seconds, tokens)
        costs.decode.observe(timings["predicted_ms"] / 1000, timings["predicted_n"] - 1)
