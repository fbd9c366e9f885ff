"""Saving and erasing idle slots. Each chore takes a lease on the slot that it is about, with no request."""

import asyncio
import time
from dataclasses import dataclass

from warmslot.errors import RequestError
from warmslot.prompts.model import ServedModel
from warmslot.scheduler.state import Grant, Slot
from warmslot.slots.lease import SlotLease
from warmslot.slots.slot_manager import SlotManager, unavailable


@dataclass
class Chores:
    slots: SlotManager
    model: ServedModel

    async def save_quiet_slots(self) -> None:
        """Write each conversation to disk once it has gone quiet, so that a crash loses only the last few minutes."""
        store = self.slots.snapshots.store
        written: dict[tuple[int, int], int] = {}
        while store.has_disk:
            await asyncio.sleep(store.sweep_seconds)
            for slot in list(self.slots.scheduler.slots()):
                place = (slot.replica.number, slot.id)
                # Only a hash is kept, as the text may have to be forgotten.
                mark = hash((slot.last_used, slot.content and slot.content.text))
                if written.get(place) != mark and self._is_due(slot):
                    written[place] = mark
                    await self._save(slot, is_quiet=True)

    async def save_all(self) -> None:
        for slot in sorted(self.slots.scheduler.slots(), key=lambda slot: slot.last_used):
            await self._save(slot, is_quiet=False)

    async def borrow_when_free(self, replica: int, slot_id: int) -> Grant:
        slots = self.slots
        while True:
            slot = slots.scheduler.replicas[replica].slots[slot_id]
            slots.stop_idle_work(slot)
            # The server puts a pooling request's inputs in any slots, whether or not we hold them.
            if not slot.replica.is_pooling and (grant := slots.scheduler.borrow(slot)):
                return grant
            if slots.servers[replica].failure:
                raise unavailable(slots.servers[replica])
            await slots.changed()

    def erase(self, grant: Grant) -> asyncio.Task[RequestError | None]:
        """It runs in a task of its own: the server goes on if the caller leaves, and until then the slot is taken."""
        lease = SlotLease(self.slots, self.model, grant)

        async def erase() -> RequestError | None:
            try:
                await lease.erase()
            except RequestError as error:
                return error
            finally:
                lease.release()
            return None

        return self.slots.tasks.spawn(erase())

    def _is_due(self, slot: Slot) -> bool:
        """A save stalls the server's running requests, so it waits for a lull, but not for ever."""
        snapshots = self.slots.snapshots
        quiet = time.monotonic() - slot.last_used
        if slot.content and not (slot.grant or slot in self.slots.idle_work):
            stall = self.slots.costs.save_seconds(slot.content) * (1 + len(slot.replica.grants))
            if quiet > stall and snapshots.is_worth_sharing(slot.content, stall):
                return True
        return quiet > (2 if slot.replica.grants else 1) * snapshots.quiet_seconds

    async def _save(self, slot: Slot, *, is_quiet: bool) -> None:
        if slot.content and (grant := self.slots.scheduler.borrow(slot)):
            async with SlotLease(self.slots, self.model, grant) as lease:
                await lease.save(lease.reserve(lease.held, is_quiet=is_quiet))
