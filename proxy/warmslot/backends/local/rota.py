"""Errands: calls that the server puts in any slot that it likes, so that they take a whole replica."""

import asyncio
import contextlib
import time
from dataclasses import dataclass, field
from typing import Any

from warmslot.backends.local.lease import Lease
from warmslot.backends.local.slot_manager import SlotManager
from warmslot.errors import RequestError
from warmslot.plugin import JSON
from warmslot.scheduler.prefix import CachedPrefix
from warmslot.scheduler.state import Job, Slot

_NOBODY = "\0errands"


@dataclass(eq=False)
class _Shift:
    """A replica whose conversations have been put away, and the errands that are running on it."""

    pool: SlotManager
    lease: Lease
    borrowed: list[tuple[Slot, Job]] = field(default_factory=list)
    running: int = 0
    cleared: asyncio.Task[None] = field(init=False)

    @property
    def is_open(self) -> bool:
        return self.lease.slot.job is self.lease.job and self.running < len(self.lease.slot.replica.slots)

    async def clear(self) -> None:
        pool, own, client = self.pool, self.lease.slot, self.lease.server.client
        await self.lease.prepare()
        others = [slot for slot in own.replica.slots if slot is not own]
        for slot in others:
            while not (job := pool.scheduler.borrow(slot)):
                if own.job is not self.lease.job:
                    return  # The server has been replaced.
                await pool.changed()
            self.borrowed.append((slot, job))
            if prefill := pool.prefills.pop(slot, None):
                prefill.cancel()
            if slot.content and (snapshot := pool.snapshots.expect(slot.content)):
                await pool.snapshots.save(client, slot.id, snapshot)
        if not pool.snapshots.costs.capabilities.snapshots and (
            self.lease.plan.displaced or any(s.content for s in others)
        ):
            # The server keeps what a completion displaces, but not what an embedding does.
            with contextlib.suppress(RequestError):
                for _ in own.replica.slots:
                    await client.overwrite(None)

    def end(self) -> None:
        # A slot of another scope is overwritten, which would also keep the server from loading what it put away.
        scope = _NOBODY if self.pool.snapshots.costs.capabilities.snapshots else None
        for slot, job in [*self.borrowed, (self.lease.slot, self.lease.job)]:
            slot.scope = scope
            self.pool.release(slot, job, None)


class Rota:
    """Errands share a replica, so that the server can batch them, for as long as nobody else waits for one."""

    def __init__(self, pool: SlotManager, batch_tokens: int) -> None:
        self.served: set[str] = set()
        """The routes that the servers are known to have on."""
        self._pool = pool
        self._batch_tokens = batch_tokens
        self._places = asyncio.Semaphore(sum(len(replica.slots) for replica in pool.scheduler.replicas))
        self._opening = asyncio.Lock()
        self._shifts: list[_Shift] = []

    async def post(self, path: str, body: JSON) -> Any:
        await self._places.acquire()
        try:
            async with self._opening:
                shift = self._joinable() or await self._open()
        except BaseException:
            self._places.release()
            raise
        shift.running += 1
        # The server does not notice that this kind of client has left, so the call is seen to its end.
        outcome = await asyncio.shield(self._pool.tasks.spawn(self._work(shift, path, body)))
        if isinstance(outcome, RequestError):
            raise outcome
        return outcome

    def _joinable(self) -> _Shift | None:
        scheduler = self._pool.scheduler
        if scheduler.waiting or any(replica.up and not replica.jobs for replica in scheduler.replicas):
            return None
        return min((shift for shift in self._shifts if shift.is_open), key=lambda shift: shift.running, default=None)

    async def _open(self) -> _Shift:
        # The watchdog allows a job the time that its tokens could take.
        content = CachedPrefix(_NOBODY, b"", self._batch_tokens)
        job = Job(content=content, arrived=time.monotonic(), no_cache=True, exclusive=True)
        shift = _Shift(self._pool, await _take_slot(self._pool, job))
        shift.cleared = self._pool.tasks.spawn(shift.clear())
        self._shifts.append(shift)
        return shift

    async def _work(self, shift: _Shift, path: str, body: JSON) -> Any:
        try:
            await shift.cleared
            return await shift.lease.server.client.post(path, body)
        except RequestError as error:
            if error.status == 502:
                await shift.lease.server.confirm()
            return error
        finally:
            self._places.release()
            shift.running -= 1
            if not shift.running:
                self._shifts.remove(shift)
                shift.end()


async def _take_slot(pool: SlotManager, job: Job) -> Lease:
    """Hand the lease to a task before the next `await`: it must be prepared and released whatever happens."""
    outcomes: list[Lease | Exception] = []
    granted = asyncio.Event()

    def grant(outcome: Lease | Exception) -> None:
        outcomes.append(outcome)
        granted.set()

    pool.submit(job, grant)
    try:
        await granted.wait()
    except asyncio.CancelledError:
        pool.withdraw(job)
        if outcomes and isinstance(outcomes[0], Lease):
            pool.tasks.spawn(_give_back(outcomes[0]))
        raise
    if isinstance(outcomes[0], Exception):
        raise outcomes[0]
    return outcomes[0]


async def _give_back(lease: Lease) -> None:
    try:
        await lease.prepare()
    finally:
        lease.release()
