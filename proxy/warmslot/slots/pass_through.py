"""A model whose server chooses the slots, as a bare one does. Our slots then only count and queue the requests.

With no snapshots and one scope, this lets the server keep evicted prompts in its RAM cache, which pinned requests
bypass. With several scopes it is only for a server that ignores pins, and then nothing is reused.
"""

import asyncio
import contextlib
import secrets

from warmslot.errors import RequestError
from warmslot.launch.command_line import SIMILARITY
from warmslot.llamacpp.client import Listener
from warmslot.pipeline.context import RequestContext
from warmslot.plugin import JSON, SlotOption, Turn
from warmslot.prefix.prefix import UNKNOWN_SCOPE, Prefix
from warmslot.scheduler.planner import FEW_TOKENS
from warmslot.scheduler.state import Job, Plan, Slot
from warmslot.slots.lease import Evicted, Eviction, SlotLease
from warmslot.slots.pinned import PinnedBackend

SURE_SHARE = (1 + SIMILARITY) / 2
"""The server finds a slot that holds this much of a prompt, even if our estimate of its new tokens is half too low."""


class PassThroughBackend(PinnedBackend):
    async def _job(self, turn: Turn) -> Job:
        job = await super()._job(turn)
        job.score = _as_the_server_would
        _, past = self._misses.turns.nearest(job.content)
        if self.launched.has_ram_cache and past and past.content.conversation_key == job.content.conversation_key:
            job.home = past.slot.replica
        return job

    def _lease(self, ctx: RequestContext, job: Job, plan: Plan) -> SlotLease:
        _, past = self._misses.turns.nearest(job.content)
        known = [plan.displaced, past.content if past else None]
        has_choice = len(plan.slot.replica.slots) > 1
        return PassThroughLease(self.slots, ctx, self.model, job, plan).reserving(
            has_ram_cache=self.launched.has_ram_cache,
            needs_flush=has_choice and any(_would_be_overlooked(held, job.content) for held in known if held),
        )

    async def _erase(self, slot: Slot) -> None:
        """The server may be using the slot of this number. An erase waits for it, where an overwrite could harm it."""
        await self.slots.client_of(slot).erase(slot.id)


class PassThroughLease(SlotLease):
    def reserving(self, *, has_ram_cache: bool, needs_flush: bool) -> "PassThroughLease":
        self._has_ram_cache = has_ram_cache
        # The server keeps what a completion evicts, but not what an embedding does.
        self._needs_flush = needs_flush or bool(self.plan.cleared) or bool(self.job.pooling and self.plan.displaced)
        self._evict = self._eviction_of(self.plan.cleared)
        return self

    async def prepare(self) -> None:
        replica = self.slot.replica
        async with self._slots.evicting[replica.number]:
            if self._needs_flush:
                await self._evict()
            if self.job.pooling and not self._has_ram_cache:
                await self._take_all_slots()
        if not self.job.pooling:
            for slot in replica.slots:
                slot.scope = UNKNOWN_SCOPE

    async def stream(self, path: str, body: JSON, listener: Listener) -> None:
        def with_our_slot(event: JSON) -> bool:
            """The server's choice would tell whose text a prompt is like."""
            for fields in (event, event.get("__verbose", {})):
                if fields.get("id_slot", -1) >= 0:
                    fields["id_slot"] = self.slot.id
            return listener(event)

        await super().stream(path, body, with_our_slot)

    @property
    def _may_reuse(self) -> bool:
        return self._has_ram_cache and not self.job.no_cache

    def _eviction_of(self, cleared: Evicted) -> Eviction:
        borrowed = []
        for slot, content in cleared:
            self._slots.stop_idle_work(slot)
            borrowed.append((slot, self._borrow(slot, content)))

        async def evict() -> None:
            if self._has_ram_cache:
                await asyncio.gather(*(self._flush_one() for _ in self.slot.replica.slots))
            for slot, job in borrowed:
                self._slots.release(slot, job, None)

        return evict

    async def _flush_one(self) -> None:
        """A prompt that is like no other takes the slot that has been idle longest, whose state goes to the cache."""
        with contextlib.suppress(RequestError):
            await self.client.overwrite(None, prompt=secrets.token_hex(4))


def _as_the_server_would(option: SlotOption) -> float:
    """It takes a slot that holds most of the prompt, or else the one idle longest. So we know how full its pool is."""
    if option.reused_tokens > SIMILARITY * option.prompt_tokens:
        return (option.prompt_tokens - option.reused_tokens) * option.seconds_per_token
    return (option.prompt_tokens + 1 / (1 + option.evicted_age)) * option.seconds_per_token


def _would_be_overlooked(held: Prefix, wanted: Prefix) -> bool:
    """Whether `held` is worth starting from, though the server would pass over its slot.

    It searches its RAM cache for any prefix, and so finds `held` there. That uses the state up, which another
    conversation may only do if it gains much more than the first one loses.
    """
    length = held.shared_with(wanted)
    shared = wanted.tokens_in(length)
    lost = held.tokens - held.tokens_in(length)
    is_worth_it = held.conversation_key == wanted.conversation_key or shared > 2 * lost
    return is_worth_it and FEW_TOKENS < shared < SURE_SHARE * wanted.tokens
