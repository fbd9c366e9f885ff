"""One model's slots, live: runs the scheduler whenever something changes."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, Protocol, TypeVar

from warmslot.errors import DisplacedError, RequestError
from warmslot.launch.running import RunningServers
from warmslot.llamacpp.client import Client
from warmslot.llamacpp.errors import ServerLostError
from warmslot.llamacpp.supervisor import Server
from warmslot.plugin import JSON
from warmslot.prefix.prefix import Prefix
from warmslot.scheduler import background
from warmslot.scheduler.queue import Refusal, Scheduler
from warmslot.scheduler.state import Grant, Job, Replica, Slot
from warmslot.slots.snapshot_manager import SnapshotManager
from warmslot.tasks import Tasks

L = TypeVar("L", bound=contextlib.AbstractAsyncContextManager[Any])

RECONSIDER_SECONDS = 0.1


class IdleWork(Protocol):
    """What a slot is to do for as long as no request wants it."""

    def cancel(self) -> None: ...
    async def finish(self, client: Client, held: Prefix) -> Prefix: ...


class SlotManager:
    def __init__(self, launched: RunningServers, scheduler: Scheduler, snapshots: SnapshotManager) -> None:
        self.launched = launched
        self.servers = launched.servers
        self.sends_slot_ids = not launched.passes_through
        """Whether a request runs in the slot that it is granted. Otherwise the server chooses one."""
        self.scheduler = scheduler
        self.snapshots = snapshots
        self.costs = snapshots.costs
        self.checks = snapshots.checks
        self.events = snapshots.checks.events
        self.tasks = Tasks()
        self.idle_work: dict[Slot, IdleWork] = {}
        self.rewrites_turns = False
        """Whether the template has been seen to rewrite turns before the last, as some do when a tool loop ends."""
        self._waiting: dict[Job, Callable[[Grant | Refusal], None]] = {}
        self._is_displacing = False
        self._changed = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        kv_capacity = None
        if launched.layout.unified:
            kv_capacity = launched.layout.capacity or self.servers[0].context
        for server in self.servers:
            replica = scheduler.add_replica(server.props["total_slots"], kv_capacity)
            server.on_change = functools.partial(self._server_changed, replica)
            server.on_change()

    @contextlib.asynccontextmanager
    async def lease(self, job: Job, make: Callable[[Grant], L]) -> AsyncIterator[L]:
        """Wait for a slot. `make` is called at the grant, so that the next decision sees the lease's reservations."""
        outcomes: asyncio.Queue[L | Refusal] = asyncio.Queue()

        def decided(decision: Grant | Refusal) -> None:
            if isinstance(decision, Refusal):
                outcomes.put_nowait(decision)
            else:
                outcomes.put_nowait(stack.push_async_exit(make(decision)))

        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self._withdraw, job)
            self._waiting[job] = decided
            self.scheduler.submit(job, time.monotonic())
            self.dispatch()
            outcome = await outcomes.get()
            if isinstance(outcome, Refusal):
                raise outcome.error
            yield outcome

    def dispatch(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._is_displacing:
            background.pause_to_leave(self.scheduler.replicas)
            for job in [job for job in self._waiting if job.can_leave]:
                self._refuse(job, DisplacedError())
        while decision := self.scheduler.next(time.monotonic()):
            self._waiting.pop(decision.job)(decision)
        if self._waiting:
            background.pause_for(self._waiting, self.scheduler.replicas)
        if self._is_out_of_service:
            for job in list(self._waiting):
                self._refuse(job, unavailable(self.servers[0]))
        if self._waiting and self.scheduler.has_idle_slots:
            # A job that waits for a busy slot may lose its patience, though nothing changes.
            self._timer = asyncio.get_running_loop().call_later(RECONSIDER_SECONDS, self.dispatch)
        self._changed.set()

    def displace_background(self, *, is_on: bool) -> None:
        """While it is on, background replies are paused, and their jobs are refused with `DisplacedError`."""
        self._is_displacing = is_on
        if is_on:
            self.dispatch()

    def release(self, grant: Grant, content: Prefix | None) -> None:
        self.scheduler.release(grant, content, time.monotonic())
        self.dispatch()

    def stop_idle_work(self, slot: Slot) -> IdleWork | None:
        work = self.idle_work.pop(slot, None)
        if work:
            work.cancel()
        return work

    async def changed(self) -> None:
        """Wait until the queue, a lease's state or a server has changed."""
        self._changed.clear()
        await self._changed.wait()

    async def live_server(self) -> Server:
        """Any server that is up, after waiting out a restart."""
        while True:
            for server in self.servers:
                if server.up:
                    return server
            if self._is_out_of_service:
                raise unavailable(self.servers[0])
            await self.changed()

    async def post(self, path: str, body: JSON) -> Any:
        """A call that touches no slot, so that any server may take it, and it can be made again."""
        server = await self.live_server()
        try:
            return await server.client.post(path, body)
        except ServerLostError:
            await server.confirm()
        server = await self.live_server()
        return await server.client.post(path, body)

    @property
    def _is_out_of_service(self) -> bool:
        return all(server.failure for server in self.servers)

    def _refuse(self, job: Job, error: Exception) -> None:
        self.scheduler.withdraw(job)
        self._waiting.pop(job)(Refusal(job, error))

    def _withdraw(self, job: Job) -> None:
        if self._waiting.pop(job, None):
            self.scheduler.withdraw(job)
            self.dispatch()

    def _server_changed(self, replica: Replica) -> None:
        for slot in replica.slots:
            self.stop_idle_work(slot)
        self.scheduler.set_up(replica, self.servers[replica.number].up)
        self.dispatch()


def unavailable(server: Server) -> RequestError:
    return RequestError(str(server.failure), status=503, code="model_unavailable", retry_after=5)
