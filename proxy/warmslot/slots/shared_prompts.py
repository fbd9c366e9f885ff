"""Prompts that the operator has declared: evaluated ahead of time, kept, and open to every scope."""

import asyncio
import contextlib
import copy
import logging
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from warmslot.cache.snapshot import Snapshot
from warmslot.errors import RequestError
from warmslot.pipeline import run as pipeline
from warmslot.pipeline.context import RequestContext
from warmslot.pipeline.generation import Generation
from warmslot.plugin import JSON, Request, Turn
from warmslot.prefix.prefix import SHARED_SCOPE, Prefix
from warmslot.prompts.model import ServedModel
from warmslot.scheduler.pinned import BRANCH_TOKENS
from warmslot.scheduler.state import Job, Plan
from warmslot.slots.cuts import system_length
from warmslot.slots.pinned_lease import PinnedLease
from warmslot.slots.slot_manager import SlotManager
from warmslot.slots.snapshot_manager import SnapshotManager
from warmslot.validation.choices import fan_out

log = logging.getLogger(__name__)

QUESTION = "Qz0"
"""It stands for whatever a caller will ask. The declared text ends where this starts."""
CHECK_SECONDS = 5
MAX_BACKOFF_SECONDS = 3600
SLACK_BYTES = 64
"""A snapshot ends a token or so before its cut."""


@dataclass
class SharedPrompt:
    body: JSON
    model: ServedModel
    slots: SlotManager
    snapshots: SnapshotManager
    make_job: Callable[[Turn], Awaitable[Job]]
    is_retired: bool = False
    """Cancelling would release a slot that the server is still working on, so it is asked to end instead."""
    _backoff: float = CHECK_SECONDS

    async def keep(self) -> None:
        """An outage or a full disk passes, so a failure is followed by further tries, ever more seldom."""
        with contextlib.suppress(_RetiredError):
            while True:
                try:
                    await self._keep()
                except RequestError as error:
                    log.warning("%s: one of its `shared_prompts` is not ready: %s", self.model.name, error)
                await self._wait(self._backoff)
                self._backoff = min(2 * self._backoff, MAX_BACKOFF_SECONDS)

    async def _keep(self) -> None:
        body = copy.deepcopy(self.body)
        body["messages"].append({"role": "user", "content": QUESTION})
        request = fan_out(body, Request(body={}, model=self.model.name, scope=SHARED_SCOPE))[0]
        ctx = RequestContext(request, self.model.hooks)
        await pipeline.rewrite_request(ctx, self.model)
        request.body["n_cache_reuse"] = 0
        own, prompt, body = await self.model.build(request)
        # There is no reply to watch, and a plugin that was offered one would wait for the request's end.
        ctx.generation = Generation(request, own, prompt, body, watchers=(), stops=(), emit=None)
        while True:
            job = await self.make_job(turn := ctx.generation.turn)
            content, cuts = job.content, self._cuts(turn, job.content)
            if missing := [cut for cut in cuts if not self._snapshot(content, cut)]:
                if await self._evaluate(ctx, job, missing) and not all(self._snapshot(content, cut) for cut in cuts):
                    raise RequestError("its snapshot could not be saved.")
                continue
            self._backoff = CHECK_SECONDS
            with contextlib.ExitStack() as pins:
                kept = [snapshot for cut in cuts if (snapshot := self._snapshot(content, cut))]
                for snapshot in kept:
                    pins.enter_context(self.snapshots.store.lock(snapshot))
                log.info("%s: a shared prompt of %d tokens is ready.", self.model.name, kept[-1].content.tokens)
                while all(snapshot in self.snapshots.store for snapshot in kept):
                    await self._wait(CHECK_SECONDS)

    def _cuts(self, turn: Turn, content: Prefix) -> list[int]:
        """A caller may add to the system prompt. A state that can't be cut must end before that."""
        if (end := content.text.rfind(QUESTION.encode())) < 0:
            raise RequestError("the template leaves out the message that follows it.")
        system = system_length(turn.request, turn.prompt)
        if self.slots.costs.capabilities.rewinds or not system:
            return [end]
        return [system, end] if content.tokens_in(end) - content.tokens_in(system) >= BRANCH_TOKENS else [system]

    def _snapshot(self, content: Prefix, cut: int) -> Snapshot | None:
        for one, _, _ in self.snapshots.store.match(
            self.snapshots.fingerprint, content, self.slots.costs.capabilities.saved
        ):
            is_at_cut = cut - SLACK_BYTES <= len(one.content.text) <= cut and content.text.startswith(one.content.text)
            if is_at_cut and one.is_branch:
                return one
        return None

    async def _evaluate(self, ctx: RequestContext, job: Job, cuts: list[int]) -> bool:
        """Returns whether it got to the end. It makes way for a request that finds no other slot."""
        scheduler = self.slots.scheduler

        def lease(plan: Plan) -> PinnedLease:
            return PinnedLease(self.slots, ctx, self.model, job, plan).reserving(self.snapshots)

        def must_stop(_: object) -> bool:
            return self.is_retired or bool(scheduler.waiting and not scheduler.has_idle_slots)

        await self._wait(0)
        while scheduler.waiting or not scheduler.has_idle_slots:
            await self._wait(0.1)
        job.arrived, job.priority, job.yields, job.branches = time.monotonic(), lambda: math.inf, True, cuts
        async with self.slots.lease(job, lease) as held:
            await held.prepare()
            return not await held.prefill(must_stop)

    async def _wait(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        if self.is_retired:
            raise _RetiredError


class _RetiredError(Exception):
    pass
