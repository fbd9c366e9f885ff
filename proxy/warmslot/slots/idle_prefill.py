"""Evaluating the next turn's prefix while its slot is idle."""

import asyncio
import contextlib
from collections.abc import Callable

from warmslot.errors import RequestError
from warmslot.llamacpp.client import Client
from warmslot.prefix.prefix import Prefix
from warmslot.prefix.resume import after_prefill, with_checkpoints_of
from warmslot.scheduler.state import Cut, Job, Slot, State
from warmslot.slots.forecast import Forecast
from warmslot.slots.lease import SlotLease
from warmslot.slots.prefill import Prefill
from warmslot.slots.slices import Slicer

DELAY_SECONDS = 0.02
"""A client that sends its next turn at once should find the server doing nothing else."""


class IdlePrefill:
    """It leases the slot in each lull, and gives it back at the first cut after a request has come."""

    def __init__(self, slot: Slot, forecast: Forecast, on_done: Callable[[Prefix], None]) -> None:
        self._slots = forecast.slots
        self._slot = slot
        self._forecast = forecast
        self._request = forecast.generation.turn.request
        self._on_done = on_done
        self._cuts: list[Cut] = []
        """Those that it has still to reach."""
        self._has_lease = False
        self._is_cancelled = False
        self._task = self._slots.tasks.spawn(self._run())
        self._slots.idle_work[slot] = self

    def cancel(self) -> None:
        """A slice that the server has started is left to end."""
        self._is_cancelled = True
        if not self._has_lease:
            self._task.cancel()

    async def finish(self, client: Client, held: Prefix) -> Prefix:
        """Do all that is left in one go. The caller has the slot's lease. Returns what the slot then holds."""
        work = await self._forecast.work()
        if not work:
            return held
        capabilities = self._slots.costs.capabilities
        whole = Slicer(self._request, work.target, self._forecast.model).text(len(work.target.text))
        reports = await whole.evaluate(client, self._slot.id, capabilities, reuse=True)
        return self._forecast.with_tail(after_prefill(held, whole.content, reports, capabilities))

    async def _run(self) -> None:
        try:
            await asyncio.sleep(DELAY_SECONDS)
            with contextlib.suppress(RequestError):
                if work := await self._forecast.work():
                    self._cuts = work.cuts
                    await self._evaluate(work.target)
        finally:
            if self._slots.idle_work.get(self._slot) is self:
                del self._slots.idle_work[self._slot]

    async def _evaluate(self, target: Prefix) -> None:
        held = None
        while self._cuts:
            while not self._is_cancelled and (self._slot.grant or not self._is_lull):
                await self._slots.changed()
            lease = None if self._is_cancelled else self._lease(target)
            if not lease:
                return
            self._has_lease = True
            try:
                async with lease:
                    lease.enter(State.PREFILL)
                    await Prefill(lease, self._request).run(must_stop=self._after_slice)
                    lease.held = lease.held and self._forecast.with_tail(lease.held)
            finally:
                # Only now: the release may grant the slot, which cancels this work, and that must not end this task.
                self._has_lease = False
            held = lease.held
        if held:
            self._on_done(held)

    def _lease(self, target: Prefix) -> SlotLease | None:
        scheduler = self._slots.scheduler
        held = self._slot.content
        if not (held and scheduler.has_room(self._slot, target)):
            return None
        job = Job(content=target, reserved_tokens=target.tokens, cuts=tuple(self._cuts), is_chore=True)
        grant = scheduler.borrow(self._slot, job)
        if not grant:
            return None
        scheduler.hold(self._slot, with_checkpoints_of(held, target))
        return SlotLease(self._slots, self._forecast.model, grant)

    def _after_slice(self, _progress: object) -> bool:
        """Returns whether to give the slot back."""
        self._slots.events["idle_slice"] += 1
        del self._cuts[0]
        return self._is_cancelled or not self._is_lull

    @property
    def _is_lull(self) -> bool:
        return not (self._slots.scheduler.waiting or self._slot.replica.is_prefilling)
