"""One model's slots, live: runs the scheduler whenever something changes."""

import asyncio
import functools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeAlias

from warmslot.backends.local.idle_prefill import IdlePrefill
from warmslot.backends.local.lease import Lease
from warmslot.backends.local.snapshot_manager import SnapshotManager
from warmslot.errors import RequestError
from warmslot.llamacpp.supervisor import Server
from warmslot.scheduler.media import MediaCosts
from warmslot.scheduler.prefix import CachedPrefix
from warmslot.scheduler.queue import Scheduler
from warmslot.scheduler.state import Job, Plan, Replica, Slot
from warmslot.tasks import Tasks

Granted: TypeAlias = Callable[[Lease | Exception], None]

RECONSIDER_SECONDS = 0.1
FIRST_PICTURE_TOKENS = 512
"""The guess until one has been measured."""


class SlotManager:
    def __init__(self, servers: Sequence[Server], snapshots: SnapshotManager, *, shared_tokens: int | None) -> None:
        self.servers = servers
        self.snapshots = snapshots
        self.scheduler = Scheduler(snapshots.costs, snapshots.index)
        self.tasks = Tasks()
        self.events: Counter[str] = Counter()
        self.prefills: dict[Slot, IdlePrefill] = {}
        self.evicting = [asyncio.Lock() for _ in servers]
        """In a shared pool, the room that one job makes may be what the next was admitted on."""
        self.arriving = [asyncio.Lock() for _ in servers]
        """Held from sending a request until its server has put it in a slot, where the order matters."""
        self.media_costs = MediaCosts(min(FIRST_PICTURE_TOKENS, servers[0].context // 8))
        self.on_counted: Callable[[CachedPrefix], None] = lambda content: None
        """Told of each prompt with pictures, once the server has counted its tokens."""
        self._granted: dict[Job, Granted] = {}
        self._changed = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        for server in servers:
            replica = self.scheduler.add_replica(server.props["total_slots"], shared_tokens)
            server.on_change = functools.partial(self._server_changed, replica)
            server.on_change()

    def submit(self, job: Job, granted: Granted) -> None:
        """`granted` is called once, maybe at once, unless the job is withdrawn first."""
        self._granted[job] = granted
        self.scheduler.submit(job)
        self.dispatch()

    def withdraw(self, job: Job) -> None:
        if self._granted.pop(job, None):
            self.scheduler.withdraw(job)
            self.dispatch()

    def dispatch(self) -> None:
        if self._timer:
            self._timer.cancel()
        while grant := self.scheduler.next(time.monotonic()):
            outcome = grant.outcome
            self._granted.pop(grant.job)(Lease(self, grant.job, outcome) if isinstance(outcome, Plan) else outcome)
        if self.scheduler.waiting and (outage := self._outage()):
            for job in list(self.scheduler.waiting):
                self.scheduler.withdraw(job)
                self._granted.pop(job)(outage)
        if self.scheduler.waiting and self.scheduler.has_idle_slots:
            self._timer = asyncio.get_running_loop().call_later(RECONSIDER_SECONDS, self.dispatch)
        self._changed.set()

    def release(self, slot: Slot, job: Job, content: CachedPrefix | None, used: float | None = None) -> None:
        self.scheduler.release(slot, job, content, time.monotonic() if used is None else used)
        self.dispatch()

    async def changed(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def live_server(self) -> Server:
        """Any server that is up, after waiting out a restart."""
        while not (server := next((server for server in self.servers if server.up), None)):
            if outage := self._outage():
                raise outage
            await self.changed()
        return server

    def prefill(self, slot: Slot, prefill: IdlePrefill) -> None:
        """Work on a slot for as long as nobody else wants it."""
        if slot in slot.replica.slots and not slot.job and slot.content is prefill.follows:
            self.prefills[slot] = prefill
            prefill.start(self, slot)

    async def erase(self, replica: int, slot_id: int) -> None:
        """Empty a slot, once it is free, and forget its conversation's snapshots."""
        server = self.servers[replica]
        while True:
            slot = next(slot for slot in self.scheduler.replicas[replica].slots if slot.id == slot_id)
            if job := self.scheduler.borrow(slot):
                break
            if server.failure:
                raise _unavailable(server)
            await self.changed()
        if prefill := self.prefills.pop(slot, None):
            prefill.cancel()
        if slot.content:
            self.snapshots.forget(slot.content)
        try:
            await self.snapshots.erase(server.client, slot.id)
            slot.scope = None
        finally:
            self.release(slot, job, None)

    async def save_all(self) -> None:
        """Stop idle work, and snapshot every idle slot."""
        for prefill in self.prefills.values():
            prefill.cancel()
        await self.tasks.wait()
        for server, replica in zip(self.servers, self.scheduler.replicas, strict=True):
            for slot in sorted(replica.slots, key=lambda slot: slot.last_used):
                if slot.content and not slot.job and (snapshot := self.snapshots.expect(slot.content)):
                    await self.snapshots.save(server.client, slot.id, snapshot)

    def _server_changed(self, replica: Replica) -> None:
        for slot in replica.slots:
            if prefill := self.prefills.pop(slot, None):
                prefill.cancel()
        self.scheduler.set_up(replica, self.servers[replica.number].up)
        self.dispatch()

    def _outage(self) -> RequestError | None:
        return _unavailable(self.servers[0]) if all(server.failure for server in self.servers) else None


def _unavailable(server: Server) -> RequestError:
    return RequestError(str(server.failure), status=503, code="model_unavailable", retry_after=5)
