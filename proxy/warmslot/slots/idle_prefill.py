"""Evaluating the next turn's prefix while its slot is idle."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator

from warmslot.errors import RequestError
from warmslot.llamacpp.client import Client
from warmslot.prefix.prefix import Prefix
from warmslot.prefix.resume import with_checkpoints_of
from warmslot.scheduler.state import Slot
from warmslot.slots.prefill import Prefiller, Slice
from warmslot.slots.slot_manager import SlotManager

DELAY_SECONDS = 0.02
"""A client that sends its next turn at once should find the server doing nothing else."""


class IdlePrefill:
    """It starts at once, and works on the slot for as long as nobody else wants it."""

    def __init__(
        self,
        slots: SlotManager,
        slot: Slot,
        plan: Callable[[], Awaitable[Iterator[Slice]]],
        done: Callable[[Prefix], None],
    ) -> None:
        self._slots = slots
        self._slot = slot
        self._plan = plan
        self._done = done
        self._is_evaluating = self._is_cancelled = False
        self._task = slots.tasks.spawn(self._run())
        slots.idle_work[slot] = self

    def cancel(self) -> None:
        """A slice that the server has started is left to end."""
        self._is_cancelled = True
        if not self._is_evaluating:
            self._task.cancel()

    async def finish(self, client: Client, held: Prefix) -> Prefix | None:
        """Do all that is left in one go. The caller holds the slot."""
        slices = list(await self._plan())
        return await self._evaluate(client, slices[-1], held) if slices else None

    async def _run(self) -> None:
        try:
            await asyncio.sleep(DELAY_SECONDS)
            with contextlib.suppress(RequestError):
                content = None
                for piece in await self._plan():
                    if not (content := await self._step(piece)):
                        return
                if content:
                    self._done(content)
        finally:
            if self._slots.idle_work.get(self._slot) is self:
                del self._slots.idle_work[self._slot]

    async def _step(self, piece: Slice) -> Prefix | None:
        slots, slot, scheduler = self._slots, self._slot, self._slots.scheduler
        while not self._is_cancelled and (slot.job or scheduler.waiting or slot.replica.prefilling):
            await slots.changed()
        if self._is_cancelled or not scheduler.has_room(slot, piece.content) or not (job := scheduler.borrow(slot)):
            return None
        job.reserved_tokens = piece.content.tokens
        content, held, self._is_evaluating = None, job.content, True
        scheduler.hold(slot, with_checkpoints_of(held, piece.content))
        try:
            content = await self._evaluate(slots.client_of(slot), piece, held)
            slots.events["idle_slice"] += 1
        finally:
            # Releasing may grant the slot, which cancels this work: that must not interrupt this very task.
            slots.release(slot, job, content)
            self._is_evaluating = False
        return content

    async def _evaluate(self, client: Client, piece: Slice, held: Prefix) -> Prefix:
        content, _ = await Prefiller(client, self._slot.id, self._slots.costs.capabilities).evaluate(piece, held)
        return content
