"""Getting a text out of one model's slots, and out of what is remembered of its turns."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from warmslot.observability.misses import MissAnalyzer
from warmslot.prefix.prefix import UNKNOWN_SCOPE, Prefix, Selector
from warmslot.scheduler.state import Grant
from warmslot.slots.chores import Chores
from warmslot.slots.lulls import Lulls
from warmslot.slots.slot_manager import SlotManager

POLL_SECONDS = 0.02


@dataclass(eq=False)
class Eraser:
    slots: SlotManager
    chores: Chores
    lulls: Lulls
    misses: MissAnalyzer

    unfinished: Callable[[], Iterable[Grant]]
    """The grants of turns that may have no slot now, but are still to be resumed or remembered."""

    async def erase_slot(self, replica: int, slot_id: int) -> None:
        """Empty a slot, once it is free, and delete the snapshots of its conversation's turns."""
        grant = await self.chores.borrow_when_free(replica, slot_id)
        content = grant.slot.content
        erasing = self.chores.erase(grant)
        if content:
            self._evict(content.has_history_of)
            await self.slots.snapshots.store.forget(content.has_history_of)
        error = await asyncio.shield(erasing)
        if error:
            raise error

    def forget(self, which: Selector) -> None:
        """See that no slot saves such content from now on. Running requests go on, and are not waited for."""
        self._evict(which)
        self.misses.turns.remove(which)

    async def until_forgotten(self, which: Selector) -> None:
        """Call this when no request for such content is left. Slots whose content is unknown are emptied too."""
        scheduler = self.slots.scheduler
        while any(map(which, scheduler.held())):
            self._evict(which)
            await asyncio.sleep(POLL_SECONDS)
        erasing = []
        for slot in scheduler.slots():
            if slot.scope is None or slot.content or slot.replica.is_pooling:
                continue
            may_hold_it = slot.scope == UNKNOWN_SCOPE or which(Prefix(slot.scope, b"", 0))
            if may_hold_it and (borrowed := scheduler.borrow(slot)):
                erasing.append(self.chores.erase(borrowed))
        if erasing:
            await asyncio.wait(erasing)

    def _evict(self, which: Selector) -> None:
        """Past turns stay, so that the next miss can name the cause."""
        scheduler = self.slots.scheduler
        self.misses.erased(which)
        self.lulls.forget(which)
        running = (slot.grant for slot in scheduler.slots() if slot.grant)
        for grant in {*running, *self.unfinished()}:
            grant.deletions.append(which)
        for slot in scheduler.slots():
            if slot.content and which(slot.content):
                self.slots.stop_idle_work(slot)
                if borrowed := scheduler.borrow(slot):
                    self.chores.erase(borrowed)
