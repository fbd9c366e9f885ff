"""Prompts that the operator has declared: evaluated ahead of time, kept, and open to every scope."""

import asyncio
import contextlib
import copy
import functools
import logging
import math
import time
from dataclasses import dataclass, replace

from warmslot.cache.snapshot import Snapshot
from warmslot.errors import RequestError
from warmslot.pipeline import run as pipeline
from warmslot.pipeline.context import RequestContext
from warmslot.plugin import JSON, Reply, Request, Turn
from warmslot.prefix.prefix import SHARED_SCOPE, Prefix
from warmslot.prompts.model import ServedModel
from warmslot.scheduler.planner import BRANCH_TOKENS
from warmslot.scheduler.state import Action, Cut, Job
from warmslot.slots import jobs
from warmslot.slots.lease import SlotLease
from warmslot.slots.prefill import Prefill
from warmslot.slots.slot_manager import SlotManager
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

    is_retired: bool = False
    """Cancelling would release a slot that the server is still working on, so the work is asked to end instead."""

    _backoff: float = CHECK_SECONDS

    async def keep(self) -> None:
        """An outage or a full disk passes, so a failure is followed by further tries, ever more seldom."""
        with contextlib.suppress(_RetiredError):
            while True:
                try:
                    await self._keep(await self._build())
                except RequestError as error:
                    log.warning("%s: one of its `shared_prompts` is not ready: %s", self.model.name, error)
                await self._wait(self._backoff)
                self._backoff = min(2 * self._backoff, MAX_BACKOFF_SECONDS)

    async def _build(self) -> Turn:
        """The prompt as a caller's would be, after the plugins and the template."""
        body = copy.deepcopy(self.body)
        body["messages"].append({"role": "user", "content": QUESTION})
        request = fan_out(body, Request(body={}, model=self.model.name, scope=SHARED_SCOPE))[0]
        await pipeline.rewrite_request(RequestContext(request, self.model.hooks), self.model)
        request.body["n_cache_reuse"] = 0
        _, prompt, _ = await self.model.build(request)
        return Turn(request, prompt, Reply())

    async def _keep(self, turn: Turn) -> None:
        while True:
            job = await jobs.for_turn(turn, self.model, self.slots)
            cuts = self._cuts(turn, job.content)
            missing = [cut for cut in cuts if not self._snapshot(job.content, cut)]
            if missing and not await self._evaluate(turn.request, job, missing):
                continue
            snapshots = [self._snapshot(job.content, cut) for cut in cuts]
            kept = [snapshot for snapshot in snapshots if snapshot]
            if len(kept) < len(cuts):
                raise RequestError("its snapshot could not be saved.")
            self._backoff = CHECK_SECONDS
            log.info("%s: a shared prompt of %d tokens is ready.", self.model.name, kept[-1].content.tokens)
            await self._lock_until_lost(kept)

    async def _lock_until_lost(self, snapshots: list[Snapshot]) -> None:
        """A lock keeps a snapshot from eviction, but not from being deleted or found damaged."""
        store = self.slots.snapshots.store
        with contextlib.ExitStack() as locks:
            for snapshot in snapshots:
                locks.enter_context(store.lock(snapshot))
            while all(snapshot in store for snapshot in snapshots):
                await self._wait(CHECK_SECONDS)

    def _cuts(self, turn: Turn, content: Prefix) -> list[Cut]:
        """A caller may add to the system prompt. A state that can't be cut must end before that."""
        end = content.text.rfind(QUESTION.encode())
        if end < 0:
            raise RequestError("the template leaves out the message that follows it.")
        system = jobs.system_length(turn.request, turn.prompt)
        if self.slots.costs.capabilities.rewinds or not system:
            lengths = [end]
        elif content.tokens_in(end) - content.tokens_in(system) < BRANCH_TOKENS:
            lengths = [system]
        else:
            lengths = [system, end]
        return [Cut(length, Action.SAVE) for length in lengths]

    def _snapshot(self, content: Prefix, cut: Cut) -> Snapshot | None:
        for match in self.slots.scheduler.catalog.match(content, self.slots.costs.capabilities.saved):
            text = match.snapshot.content.text
            ends_at_cut = cut.length - SLACK_BYTES <= len(text) <= cut.length
            if ends_at_cut and match.snapshot.is_branch and content.text.startswith(text):
                return match.snapshot
        return None

    async def _evaluate(self, request: Request, job: Job, cuts: list[Cut]) -> bool:
        """Returns whether it got to the end. It makes way for a request that finds no other slot."""
        scheduler = self.slots.scheduler

        def must_stop(_progress: object) -> bool:
            return self.is_retired or bool(scheduler.waiting and not scheduler.has_idle_slots)

        await self._wait(0)
        while scheduler.waiting or not scheduler.has_idle_slots:
            await self._wait(0.1)
        job = replace(job, arrived=time.monotonic(), priority=lambda: math.inf, can_step=True, cuts=tuple(cuts))
        async with self.slots.lease(job, functools.partial(SlotLease, self.slots, self.model)) as lease:
            await lease.prepare()
            return await Prefill(lease, request).run(must_stop)

    async def _wait(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        if self.is_retired:
            raise _RetiredError


class _RetiredError(Exception):
    pass
