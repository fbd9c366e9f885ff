"""One model's slots, live: runs the scheduler whenever something changes."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Protocol, TypeVar

from warmslot.errors import RequestError
from warmslot.llamacpp.client import Client
from warmslot.llamacpp.errors import ServerLostError
from warmslot.llamacpp.feature_checks import FeatureChecks
from warmslot.llamacpp.supervisor import Server
from warmslot.plugin import JSON
from warmslot.prefix.prefix import Prefix
from warmslot.scheduler.queue import Scheduler
from warmslot.scheduler.state import Job, Plan, Replica, Slot
from warmslot.tasks import Tasks

L = TypeVar("L", bound=contextlib.AbstractAsyncContextManager[Any])

RECONSIDER_SECONDS = 0.1


class IdleWork(Protocol):
    def cancel(self) -> None: ...
    async def finish(self, client: Client, held: Prefix) -> Prefix | None: ...


class SlotManager:
    def __init__(
        self,
        servers: Sequence[Server],
        scheduler: Scheduler,
        checks: FeatureChecks,
        kv_capacity: int | None,
        *,
        pins: bool,
    ) -> None:
        self.pins = pins
        """Whether a request runs in the slot that it is given. Otherwise the server chooses one."""
        self.servers = servers
        self.scheduler = scheduler
        self.costs = scheduler.costs
        self.checks = checks
        self.events = checks.events
        self.tasks = Tasks()
        self.idle_work: dict[Slot, IdleWork] = {}
        self.evicting = [asyncio.Lock() for _ in servers]
        """With a unified KV cache, job B may be admitted on space that job A's evictions have not freed yet."""
        self._waiting: dict[Job, Callable[[Plan | Exception], None]] = {}
        self._changed = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        for server in servers:
            replica = scheduler.add_replica(server.props["total_slots"], kv_capacity)
            server.on_change = functools.partial(self._server_changed, replica)
            server.on_change()

    @contextlib.asynccontextmanager
    async def lease(self, job: Job, make: Callable[[Plan], L]) -> AsyncIterator[L]:
        """Wait for a slot. `make` is called at the grant, so that the next decision sees the lease's reservations."""
        outcomes: asyncio.Queue[L | Exception] = asyncio.Queue()

        def grant(plan: Plan | Exception) -> None:
            outcomes.put_nowait(plan if isinstance(plan, Exception) else stack.push_async_exit(make(plan)))

        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self._withdraw, job)
            self._waiting[job] = grant
            self.scheduler.submit(job)
            self.dispatch()
            if isinstance(outcome := await outcomes.get(), Exception):
                raise outcome
            yield outcome

    def dispatch(self) -> None:
        if self._timer:
            self._timer.cancel()
        while grant := self.scheduler.next(time.monotonic()):
            self._waiting.pop(grant.job)(grant.outcome)
        for job in list(self._waiting) if self._outage() else ():
            self.scheduler.withdraw(job)
            self._waiting.pop(job)(unavailable(self.servers[0]))
        if self._waiting and self.scheduler.has_idle_slots:
            self._timer = asyncio.get_running_loop().call_later(RECONSIDER_SECONDS, self.dispatch)
        self._changed.set()

    def release(self, slot: Slot, job: Job, content: Prefix | None, used: float | None = None) -> None:
        """Does nothing if the job has released the slot before, or its server has been replaced."""
        self.scheduler.release(slot, job, content, time.monotonic() if used is None else used)
        self.dispatch()

    def client_of(self, slot: Slot) -> Client:
        """Ask while the slot is held, and keep the answer: it belongs to the server's present process."""
        return self.servers[slot.replica.number].client

    def stop_idle_work(self, slot: Slot) -> IdleWork | None:
        if work := self.idle_work.pop(slot, None):
            work.cancel()
        return work

    async def changed(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def live_server(self) -> Server:
        """Any server that is up, after waiting out a restart."""
        while not (server := next((server for server in self.servers if server.up), None)):
            if self._outage():
                raise unavailable(self.servers[0])
            await self.changed()
        return server

    async def post(self, path: str, body: JSON) -> Any:
        """A call that touches no slot, so that any server may take it, and it can be made again."""
        server = await self.live_server()
        try:
            return await server.client.post(path, body)
        except ServerLostError:
            await server.confirm()
            return await (await self.live_server()).client.post(path, body)

    def _withdraw(self, job: Job) -> None:
        if self._waiting.pop(job, None):
            self.scheduler.withdraw(job)
            self.dispatch()

    def _server_changed(self, replica: Replica) -> None:
        for slot in replica.slots:
            self.stop_idle_work(slot)
        self.scheduler.set_up(replica, self.servers[replica.number].up)
        self.dispatch()

    def _outage(self) -> bool:
        return all(server.failure for server in self.servers)


def unavailable(server: Server) -> RequestError:
    return RequestError(str(server.failure), status=503, code="model_unavailable", retry_after=5)
