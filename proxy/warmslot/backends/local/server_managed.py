"""Carrying out the plans of `scheduler.server_managed`, through the server's own RAM cache."""

import asyncio
import contextlib

from warmslot.backends.local.backend import LocalBackend
from warmslot.backends.local.lease import Evicted, Eviction, SlotLease
from warmslot.backends.local.slot_manager import RECONSIDER_SECONDS
from warmslot.errors import RequestError
from warmslot.pipeline.context import RequestContext
from warmslot.scheduler.cost_model import CostModel
from warmslot.scheduler.server_managed import ServerManagedScheduler
from warmslot.scheduler.state import Job, Plan, Slot


class ServerManagedBackend(LocalBackend):
    def _scheduler(self, costs: CostModel) -> ServerManagedScheduler:
        return ServerManagedScheduler(costs)

    def _lease(self, ctx: RequestContext, job: Job, plan: Plan) -> SlotLease:
        return ServerManagedLease(self.slots, ctx, self.model, job, plan).reserving()

    async def _erase(self, slot: Slot) -> None:
        client = self.slots.client_of(slot)
        with contextlib.ExitStack() as until_placed:
            while not await self.slots.arrive(slot, until_placed):
                until_placed.close()
                await asyncio.sleep(RECONSIDER_SECONDS)
            await client.overwrite(slot.id)


class ServerManagedLease(SlotLease):
    def reserving(self) -> "ServerManagedLease":
        self._arrival = self._resources.enter_context(contextlib.ExitStack())
        self._evict = self._eviction_of(self.plan.cleared)
        return self

    async def prepare(self) -> None:
        replica = self.slot.replica
        async with self._slots.evicting[replica.number]:
            # The server keeps what a completion evicts, but not what an embedding does.
            if self.plan.cleared or (self.job.pooling and self.plan.displaced):
                await self._evict()
        # A foreign scope forces `cache_prompt: false`, which would also bypass the RAM cache, so it is left unset.
        for slot in replica.slots if self.job.pooling else ():
            slot.scope = None
        if not self.job.pooling:
            self.plan.pinned = await self._slots.arrive(self.slot, self._arrival, pins=self.plan.pinned)

    def _accepted(self) -> None:
        super()._accepted()
        self._arrival.close()

    def _eviction_of(self, cleared: Evicted) -> Eviction:
        """The server keeps whatever an unpinned request evicts, and gives such requests its slots in turn."""

        async def evict() -> None:
            if self.held is not self.job.content:
                self.plan.pinned, self.held = False, None
            with contextlib.suppress(RequestError):
                async with self._slots.arriving[self.slot.replica.number]:
                    for _ in self.slot.replica.slots:
                        await self.client.overwrite(None)
            for slot, job in borrowed:
                self._slots.release(slot, job, None)

        for slot, _ in cleared:
            self._slots.stop_idle_work(slot)
        borrowed = [(slot, self._borrow(slot, content)) for slot, content in cleared]
        return evict
