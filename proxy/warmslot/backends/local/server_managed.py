"""Carrying out the plans of `scheduler.server_managed`, through the server's own RAM cache."""

import asyncio
import contextlib
from collections import defaultdict

from warmslot.backends.local.backend import LocalBackend
from warmslot.backends.local.lease import Evicted, Eviction, SlotLease
from warmslot.errors import RequestError
from warmslot.pipeline.context import RequestContext
from warmslot.scheduler.cost_model import CostModel
from warmslot.scheduler.server_managed import ServerManagedScheduler
from warmslot.scheduler.state import Job, Plan, Replica, Slot


class ServerManagedBackend(LocalBackend):
    def _scheduler(self, costs: CostModel) -> ServerManagedScheduler:
        self._arriving: defaultdict[Replica, asyncio.Lock] = defaultdict(asyncio.Lock)
        return ServerManagedScheduler(costs)

    def _lease(self, ctx: RequestContext, job: Job, plan: Plan) -> SlotLease:
        return ServerManagedLease(self.slots, ctx, self.model, job, plan).reserving(self._arriving[plan.slot.replica])

    async def _erase(self, slot: Slot) -> None:
        await self.slots.client_of(slot).overwrite(slot.id)


class ServerManagedLease(SlotLease):
    def reserving(self, arriving: asyncio.Lock) -> "ServerManagedLease":
        """`arriving` is held from sending a request until the server has put it in a slot, where order matters."""
        self._arriving, self._arrival = arriving, self._resources.enter_context(contextlib.ExitStack())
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
        # The server deals out slots in order of arrival, and a request with images is easily overtaken.
        if any(job.content.media_tokens for job in replica.jobs):
            await self._arriving.acquire()
            self._arrival.callback(self._arriving.release)

    def _accepted(self) -> None:
        super()._accepted()
        self._arrival.close()

    def _eviction_of(self, cleared: Evicted) -> Eviction:
        """The server keeps whatever an unpinned request evicts, and gives such requests its slots in turn."""

        async def evict() -> None:
            if self.held is not self.job.content:
                self.plan.pinned, self.held = False, None
            with contextlib.suppress(RequestError):
                for _ in self.slot.replica.slots:
                    await self.client.overwrite(None)
            for slot, job in borrowed:
                self._slots.release(slot, job, None)

        for slot, _ in cleared:
            self._slots.stop_idle_work(slot)
        borrowed = [(slot, self._borrow(slot, content)) for slot, content in cleared]
        return evict
