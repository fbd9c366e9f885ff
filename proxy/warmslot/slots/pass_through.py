"""A model whose server chooses the slots, as a bare one does. Our slots then only count and queue the requests.

With no snapshots and one scope, this lets the server keep evicted prompts in its RAM cache, which a request with an
`id_slot` bypasses. With several scopes it is only for a server that ignores `id_slot`, and then nothing is reused.
"""

import asyncio
import contextlib
import secrets
import time
from dataclasses import replace

from warmslot.errors import RequestError
from warmslot.launch.command_line import SIMILARITY
from warmslot.llamacpp.client import Listener
from warmslot.pipeline.context import RequestContext
from warmslot.plugin import JSON, SlotOption
from warmslot.prefix.prefix import UNKNOWN_SCOPE, Prefix
from warmslot.prompts.model import ServedModel
from warmslot.scheduler.planner import FEW_TOKENS
from warmslot.scheduler.state import Grant, Job, State
from warmslot.slots.backend import LocalBackend
from warmslot.slots.lease import SlotLease
from warmslot.slots.slot_manager import SlotManager

SURE_SHARE = (1 + SIMILARITY) / 2
"""The server finds a slot that holds this much of a prompt, even if our estimate of its new tokens is half too low."""


class PassThroughBackend(LocalBackend):
    async def _job(self, ctx: RequestContext) -> Job:
        job = await super()._job(ctx)
        if job.is_pooling:
            return job
        _, past = self.past_turns.nearest(job.content)
        home = None
        if self.launched.has_ram_cache and past and past.content.conversation_key == job.content.conversation_key:
            home = past.slot.replica
        return replace(job, score=_as_the_server_would, home=home)

    def _lease(self, ctx: RequestContext, grant: Grant) -> SlotLease:
        _, past = self.past_turns.nearest(grant.content)
        return PassThroughLease(self.slots, self.model, grant, ctx, past.content if past else None)


class PassThroughLease(SlotLease):
    """It can't save or erase a slot. It evicts by a *flush*, which has the server move idle slots to its RAM cache."""

    def __init__(
        self, slots: SlotManager, model: ServedModel, grant: Grant, ctx: RequestContext, earlier_turn: Prefix | None
    ) -> None:
        super().__init__(slots, model, grant, ctx)
        self._has_ram_cache = slots.launched.has_ram_cache
        self._needs_flush = self._is_worth_a_flush(earlier_turn)
        if self._needs_flush:
            grant.state = State.EVICTING

    @property
    def may_reuse(self) -> bool:
        return self._has_ram_cache and not self.job.no_cache

    async def prepare(self) -> None:
        await super().prepare()
        if not self.job.is_pooling:
            for slot in self.slot.replica.slots:
                slot.scope = UNKNOWN_SCOPE  # The server may put the request in any of them.

    async def stream(self, path: str, body: JSON, listener: Listener) -> None:
        def with_our_slot(event: JSON) -> bool:
            """The server's choice would tell whose text a prompt is like."""
            for fields in (event, event.get("__verbose", {})):
                if fields.get("id_slot", -1) >= 0:
                    fields["id_slot"] = self.slot.id
            return listener(event)

        await super().stream(path, body, with_our_slot)

    def _is_worth_a_flush(self, earlier_turn: Prefix | None) -> bool:
        # The server keeps what a completion evicts, but not what an embedding does.
        if self.plan.cleared or (self.job.is_pooling and self.plan.displaced):
            return True
        has_choice = len(self.slot.replica.slots) > 1
        known = [held for held in (self.plan.displaced, earlier_turn) if held]
        return has_choice and any(_would_be_overlooked(held, self.job.content) for held in known)

    async def _evict(self) -> None:
        if self._needs_flush:
            await self._clear(self._cleared)
        if self.job.is_pooling and not self._has_ram_cache:
            await self._take_all_slots()

    async def _clear(self, leases: list[SlotLease]) -> None:
        if self._has_ram_cache:
            await asyncio.gather(*(self._flush_one() for _ in self.slot.replica.slots))
        for lease in leases:
            lease.held = None
            lease.slot.last_used = time.monotonic()  # As the server sees it, the flush has used the slot.
            lease.release()

    async def _flush_one(self) -> None:
        """A prompt that is like no other takes the slot that has been idle longest, whose state goes to the cache."""
        with contextlib.suppress(RequestError):
            await self.client.overwrite(None, prompt=secrets.token_hex(4))


def _as_the_server_would(option: SlotOption) -> float:
    """The server takes a slot that holds most of the prompt, or else the one that has been idle longest.

    We choose likewise, so as to know how full its KV cache is.
    """
    if option.reused_tokens > SIMILARITY * option.prompt_tokens:
        return (option.prompt_tokens - option.reused_tokens) * option.seconds_per_token
    return (option.prompt_tokens + 1 / (1 + option.evicted_age)) * option.seconds_per_token


def _would_be_overlooked(held: Prefix, wanted: Prefix) -> bool:
    """Whether `held` is worth starting from, though the server would pass over its slot.

    The server searches its RAM cache for any prefix, and so finds `held` there. That uses the state up, which another
    conversation may only do if it gains much more than the first one loses.
    """
    length = held.shared_with(wanted)
    shared = wanted.tokens_in(length)
    lost = held.tokens - held.tokens_in(length)
    is_worth_it = held.conversation_key == wanted.conversation_key or shared > 2 * lost
    return is_worth_it and FEW_TOKENS < shared < SURE_SHARE * wanted.tokens
