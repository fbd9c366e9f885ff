"""Waiting for a slot, for work that is not a chat or a completion."""

import asyncio

from warmslot.slots.lease import Lease
from warmslot.slots.pool import Pool
from warmslot.slots.state import Job


async def take_slot(pool: Pool, job: Job) -> Lease:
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
