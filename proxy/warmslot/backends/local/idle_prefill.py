"""Evaluating the next turn's prefix while its slot is idle."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from warmslot.errors import RequestError
from warmslot.llamacpp.client import Client
from warmslot.plugin import JSON
from warmslot.scheduler.prefix import CachedPrefix
from warmslot.scheduler.state import Slot

if TYPE_CHECKING:
    from warmslot.backends.local.slot_manager import SlotManager

DELAY_SECONDS = 0.02
"""A client that sends its next turn at once should find the server doing nothing else."""


@dataclass(frozen=True, slots=True)
class Slice:
    """A prompt that reaches one batch further than the one before."""

    prompt: str | JSON
    content: CachedPrefix


class IdlePrefill:
    def __init__(
        self, follows: CachedPrefix, plan: Callable[[], Awaitable[Iterator[Slice]]], done: Callable[[int], None]
    ) -> None:
        self.follows = follows
        self._plan = plan
        self._done = done
        self._task: asyncio.Task[None] | None = None
        self._evaluating = False
        self._cancelled = False

    def start(self, pool: "SlotManager", slot: Slot) -> None:
        self._task = pool.tasks.spawn(self._run(pool, slot))

    def cancel(self) -> None:
        """A slice that the server has started is left to end."""
        self._cancelled = True
        if self._task and not self._evaluating:
            self._task.cancel()

    async def finish(self, client: Client, slot: int) -> CachedPrefix | None:
        """Do all that is left in one go, on a slot that the caller holds."""
        slices = list(await self._plan())
        return await _evaluate(client, slot, slices[-1]) if slices else None

    async def _run(self, pool: "SlotManager", slot: Slot) -> None:
        await asyncio.sleep(DELAY_SECONDS)
        with contextlib.suppress(RequestError):
            content = None
            for piece in await self._plan():
                if not (content := await self._step(pool, slot, piece)):
                    return
            if content:
                self._done(content.tokens)
        if pool.prefills.get(slot) is self:
            del pool.prefills[slot]

    async def _step(self, pool: "SlotManager", slot: Slot, piece: Slice) -> CachedPrefix | None:
        scheduler = pool.scheduler
        while not self._cancelled and (slot.job or scheduler.waiting or slot.replica.prefilling):
            await pool.changed()
        if self._cancelled or not scheduler.has_room(slot, piece.content) or not (job := scheduler.borrow(slot)):
            return None
        job.room = piece.content.tokens
        scheduler.hold(slot, piece.content)
        content, self._evaluating = None, True
        try:
            content = await _evaluate(pool.servers[slot.replica.number].client, slot.id, piece)
            pool.events["idle_slice"] += 1
        finally:
            # Releasing may grant the slot, which cancels this work: that must not interrupt this very task.
            pool.release(slot, job, content)
            self._evaluating = False
        return content


async def _evaluate(client: Client, slot: int, piece: Slice) -> CachedPrefix:
    body: JSON = {"prompt": piece.prompt, "n_predict": 0, "id_slot": slot, "cache_prompt": True}
    body |= {"lora": adapters} if (adapters := piece.content.adapters) else {}
    answer = await client.post("/completion", body | {"response_fields": ["tokens_evaluated"]})
    return piece.content.counted(answer["tokens_evaluated"])
