"""Looking after running replies while their streams are silent."""

import asyncio
import contextlib
import functools
from collections.abc import Iterator

from warmslot.errors import RequestError
from warmslot.llamacpp.capabilities import Feature
from warmslot.llamacpp.client import Client
from warmslot.llamacpp.watchdog import Watchdog, Workload
from warmslot.scheduler.cost_model import CostModel
from warmslot.scheduler.state import Job, Phase, Replica
from warmslot.slots.lease import SlotLease
from warmslot.slots.read_back import ReadBack
from warmslot.slots.slot_manager import SlotManager
from warmslot.tasks import Tasks

PULSE_SECONDS = 0.25
SLACK = 10
"""How many times its expected length a step may take."""
UNMEASURED_TOKEN_SECONDS = 1.0
IMAGE_SECONDS = 600


class Monitor:
    def __init__(self, slots: SlotManager, max_memory: int | None, batch_tokens: int) -> None:
        self._slots = slots
        self._batch_tokens = batch_tokens
        self._leases: set[SlotLease] = set()
        self._polling: set[Client] = set()
        self._tasks = Tasks()
        self._tasks.spawn(self._pulse())
        for server, replica in zip(slots.servers, slots.scheduler.replicas, strict=True):
            watchdog = Watchdog(server, functools.partial(self._workload, replica), max_memory=max_memory)
            self._tasks.spawn(watchdog.run())

    @contextlib.contextmanager
    def watching(self, lease: SlotLease) -> Iterator[None]:
        self._leases.add(lease)
        try:
            yield
        finally:
            self._leases.remove(lease)

    async def stop(self) -> None:
        await self._tasks.cancel()

    async def _pulse(self) -> None:
        """A token that shows nothing sends no event, so the server is asked how far it has got."""
        while True:
            is_busy = any(replica.jobs for replica in self._slots.scheduler.replicas)
            await (asyncio.sleep(PULSE_SECONDS) if is_busy else self._slots.changed())
            silent = [one for lease in self._leases if (one := lease.read_back) and one.generation.pulse()]
            for client in {one.client for one in silent} - self._polling:
                self._polling.add(client)
                self._tasks.spawn(self._poll(client, [one for one in silent if one.client is client]))

    async def _poll(self, client: Client, silent: list[ReadBack]) -> None:
        try:
            with contextlib.suppress(RequestError):
                views = await client.slots()
                client.progress += sum(one.catch_up(views) for one in silent)
        finally:
            self._polling.remove(client)

    def _workload(self, replica: Replica) -> Workload:
        costs = self._slots.costs
        saving = sum(costs.save_seconds(slot.content) for slot in replica.slots if slot.content)
        step = SLACK * (len(replica.jobs) * costs.decode.value + saving)
        allowance = step + sum(self._batch_seconds(job, costs) for job in replica.jobs)
        leases = [lease for lease in self._leases if lease.slot.replica is replica]
        if self._slots.servers[replica.number].client.prefills or any(map(self._may_be_evaluating, leases)):
            return Workload(allowance)
        if not costs.decode.is_measured:
            step += sum(map(_prefill_seconds, leases))  # One token takes no longer than the prompt did.
        return Workload(allowance, step, is_deserted=any(lease.is_deserted for lease in leases))

    def _may_be_evaluating(self, lease: SlotLease) -> bool:
        """A server reports its progress before its first batch, and goes on with a batch when its stream is closed."""
        if not lease.generation or lease.job.unencoded:
            return True
        if not self._slots.costs.capabilities.has(Feature.PROGRESS):
            return not lease.job.generated
        progress = lease.generation.progress
        return progress is not None and not progress.is_done

    def _batch_seconds(self, job: Job, costs: CostModel) -> float:
        if job.phase is Phase.DECODE:
            return 0
        # Any prediction of reuse may be wrong, so a whole batch is allowed for.
        tokens = min(job.content.tokens, self._batch_tokens)
        seconds = SLACK * costs.prefill.value if costs.prefill.is_measured else UNMEASURED_TOKEN_SECONDS
        return tokens * seconds + IMAGE_SECONDS * job.content.text.count(b"<__media:")


def _prefill_seconds(lease: SlotLease) -> float:
    progress = lease.generation.progress if lease.generation else None
    return progress.milliseconds / 1000 if progress else 0
