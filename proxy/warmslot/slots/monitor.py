"""Looking after running replies while their streams are silent."""

import asyncio
import contextlib
import functools
from collections.abc import Iterator

from warmslot.errors import RequestError
from warmslot.llamacpp.capabilities import Feature
from warmslot.llamacpp.client import Client
from warmslot.llamacpp.watchdog import Watchdog, Workload
from warmslot.scheduler.state import Grant, Replica, State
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
    def __init__(self, slots: SlotManager, max_memory: int | None, context: int) -> None:
        self._slots = slots
        self._has_progress = slots.launched.capabilities.has(Feature.PROGRESS)
        self._silent_tokens = slots.launched.batch_tokens if self._has_progress else context
        """How many tokens a server may evaluate without a word. It reports its progress once a batch, if at all."""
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
            if any(replica.grants for replica in self._slots.scheduler.replicas):
                await asyncio.sleep(PULSE_SECONDS)
            else:
                await self._slots.changed()
            self._ask_about_silent_replies()

    def _ask_about_silent_replies(self) -> None:
        replies = [lease.read_back for lease in self._leases if lease.read_back]
        silent = [reply for reply in replies if reply.generation.pulse()]
        for client in {reply.client for reply in silent} - self._polling:
            self._polling.add(client)
            self._tasks.spawn(self._poll(client, [reply for reply in silent if reply.client is client]))

    async def _poll(self, client: Client, silent: list[ReadBack]) -> None:
        try:
            with contextlib.suppress(RequestError):
                views = await client.slots()
                client.progress += sum(reply.catch_up(views) for reply in silent)
        finally:
            self._polling.remove(client)

    def _workload(self, replica: Replica) -> Workload:
        """How long the watchdog should let the replica's server be silent."""
        costs = self._slots.costs
        saving = sum(costs.save_seconds(slot.content) for slot in replica.slots if slot.content)
        step = SLACK * (len(replica.grants) * costs.decode.value + saving)
        allowance = step + sum(map(self._batch_seconds, replica.grants))
        leases = [lease for lease in self._leases if lease.slot.replica is replica]
        if self._slots.servers[replica.number].client.prefills or any(map(self._may_be_evaluating, leases)):
            return Workload(allowance)
        if not costs.decode.is_measured:
            step += sum(map(_prefill_seconds, leases))  # One token takes no longer than the prompt did.
        is_deserted = any(lease.ctx and lease.ctx.outcome.cancelled() for lease in leases)
        return Workload(allowance, step, is_deserted=is_deserted)

    def _may_be_evaluating(self, lease: SlotLease) -> bool:
        """A server reports its progress before its first batch, and goes on with a batch when its stream is closed."""
        if not lease.generation or lease.grant.unencoded:
            return True
        if not self._has_progress:
            return not lease.grant.generated
        progress = lease.generation.progress
        return progress is not None and not progress.is_done

    def _batch_seconds(self, grant: Grant) -> float:
        if grant.state is State.DECODE:
            return 0
        prefill = self._slots.costs.prefill
        # Any prediction of reuse may be wrong, so a whole batch is allowed for.
        tokens = min(grant.content.tokens, self._silent_tokens)
        token_seconds = SLACK * prefill.value if prefill.is_measured else UNMEASURED_TOKEN_SECONDS
        images = grant.content.text.count(b"<__media:")
        return tokens * token_seconds + images * IMAGE_SECONDS


def _prefill_seconds(lease: SlotLease) -> float:
    progress = lease.generation.progress if lease.generation else None
    return progress.milliseconds / 1000 if progress else 0
