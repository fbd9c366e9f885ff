"""Writing snapshots to disk in the background, and letting go of the files that nobody uses."""

import asyncio
import logging
import time

from warmslot.cache.inventory import Inventory
from warmslot.cache.snapshot import Snapshot
from warmslot.prefix.prefix import SHARED_SCOPE

log = logging.getLogger(__name__)

RETRY_SECONDS = 600
IDLE_SECONDS = 900
"""A snapshot that is on disk keeps its file in memory for this long after its last use."""


class WriteBack:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._one_at_a_time = asyncio.Lock()

    async def sweep(self) -> None:
        inventory = self._inventory
        now = time.monotonic()
        for snapshot in list(inventory.memory):
            if snapshot.is_stale or now - snapshot.used > IDLE_SECONDS:
                self.release(snapshot)
        await self.write([one for one in self._unwritten() if one.due <= now and not one.is_stale])
        # A snapshot may be larger than was expected. What the disk can't take either is lost.
        for snapshot in list(inventory.memory):
            if inventory.memory_excess <= 0:
                return
            await self.write([snapshot])
            if inventory.memory_excess > 0 and not inventory.is_busy(snapshot):
                inventory.drop(snapshot, inventory.memory)

    async def write(self, snapshots: list[Snapshot]) -> None:
        """Shared prompts go first, so that the conversations that start with them find their blocks."""
        if not snapshots:
            return
        async with self._one_at_a_time:
            shared = [one for one in self._unwritten() if one.content.scope == SHARED_SCOPE]
            for snapshot in dict.fromkeys([*shared, *snapshots]):
                if self._is_unwritten(snapshot):
                    await self._write(snapshot)

    def release(self, snapshot: Snapshot) -> None:
        """Free its memory, if the disk has it and nobody uses it."""
        inventory = self._inventory
        if inventory.is_on_disk(snapshot) and not inventory.is_busy(snapshot):
            inventory.drop(snapshot, inventory.memory)

    def _unwritten(self) -> list[Snapshot]:
        return [one for tier in self._inventory.file_tiers for one in tier if self._is_unwritten(one)]

    def _is_unwritten(self, snapshot: Snapshot) -> bool:
        inventory = self._inventory
        has_file = snapshot in inventory and snapshot not in inventory.writing
        return has_file and not inventory.is_on_disk(snapshot)

    async def _write(self, snapshot: Snapshot) -> None:
        inventory = self._inventory
        tier = inventory.file_tier(snapshot)
        if not (tier and inventory.disk):
            return
        snapshot.due = time.monotonic() + RETRY_SECONDS

        def admit(added: int) -> bool:
            # The checksums have been taken by now, and would vouch for any damage that came before.
            if not tier.is_intact(snapshot):
                inventory.evict(snapshot)
            return snapshot in inventory and inventory.make_room_on_disk(snapshot, added)

        with inventory.lock(snapshot):
            try:
                await inventory.disk.put(snapshot, tier.path(snapshot), admit)
            except OSError as error:
                if snapshot in inventory:
                    log.warning("A snapshot could not be written to disk: %s", error)
        if inventory.is_on_disk(snapshot):
            inventory.supersede(snapshot)
            inventory.reached_disk.set()
        elif snapshot not in tier:
            inventory.evict(snapshot)
