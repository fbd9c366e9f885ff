"""Looking after running replies while their streams are silent."""

import asyncio
import contextlib
import functools
from collections.abc import Collection

from warmslot.backends.local.slot_manager import SlotManager
from warmslot.config.schema import ModelConfig
from warmslot.errors import RequestError
from warmslot.llamacpp.supervisor import Server
from warmslot.llamacpp.watchdog import Watchdog
from warmslot.pipeline.attempt import Attempt
from warmslot.scheduler.cost_model import CostModel
from warmslot.scheduler.state import Job, Phase, Replica
from warmslot.tasks import Tasks

PULSE_SECONDS = 0.25
SLACK = 10
"""How many times its expected length a step may take."""
UNMEASURED_TOKEN_SECONDS = 1.0
IMAGE_SECONDS = 600


class Monitor:
    def __init__(
        self, pool: SlotManager, attempts: Collection[Attempt], config: ModelConfig, batch_tokens: int
    ) -> None:
        self._pool = pool
        self._attempts = attempts
        self._batch_tokens = batch_tokens
        self._tasks = Tasks()
        self._polling: set[Server] = set()
        self._tasks.spawn(self._pulse())
        for server, replica in zip(pool.servers, pool.scheduler.replicas, strict=True):
            allowance = functools.partial(self._allowance, replica)
            watchdog = Watchdog(server, allowance, hang_seconds=config.hang_seconds, max_memory=config.max_memory)
            self._tasks.spawn(watchdog.run())

    async def stop(self) -> None:
        await self._tasks.cancel()

    async def _pulse(self) -> None:
        """A token that shows nothing sends no event, so the server is asked how far it has got."""
        while True:
            await (asyncio.sleep(PULSE_SECONDS) if self._attempts else self._pool.changed())
            silent = [attempt for attempt in self._attempts if attempt.generation.pulse()]
            for server in {attempt.lease.server for attempt in silent if attempt.lease} - self._polling:
                self._polling.add(server)
                self._tasks.spawn(self._poll(server, silent))

    async def _poll(self, server: Server, silent: list[Attempt]) -> None:
        try:
            with contextlib.suppress(RequestError):
                views = await server.client.slots()
                for attempt in silent:
                    if attempt.lease and attempt.lease.server is server and attempt.catch_up(views):
                        server.client.progress += 1
        finally:
            self._polling.remove(server)

    def _allowance(self, replica: Replica) -> float:
        costs = self._pool.snapshots.costs
        held = sum(slot.content.tokens for slot in replica.slots if slot.content)
        prefill = sum(self._batch_seconds(job, costs) for job in replica.jobs)
        return prefill + SLACK * (len(replica.jobs) * costs.decode.value + costs.save_seconds(held))

    def _batch_seconds(self, job: Job, costs: CostModel) -> float:
        if job.phase is Phase.DECODE:
            return 0
        # Any prediction of reuse may be wrong, so a whole batch is allowed for.
        tokens = min(job.content.tokens, self._batch_tokens)
        seconds = SLACK * costs.prefill.value if costs.prefill.is_measured else UNMEASURED_TOKEN_SECONDS
        return tokens * seconds + IMAGE_SECONDS * job.content.text.count(b"<__media:")
