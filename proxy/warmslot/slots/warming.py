"""Evaluating again, in idle time, the conversations whose snapshots no longer suit the servers.

A new build or another KV type makes every snapshot useless, but its manifest still has the text.
"""

import asyncio
import bisect
import contextlib
import logging
import time
from dataclasses import replace

from warmslot.cache.snapshot import Snapshot
from warmslot.errors import RequestError
from warmslot.plugin import Request
from warmslot.prefix.prefix import SHARED_SCOPE, Prefix
from warmslot.prompts.model import ServedModel
from warmslot.scheduler.state import Action, Cut, Job, Slot
from warmslot.slots.lease import SlotLease
from warmslot.slots.prefill import Prefill
from warmslot.slots.slices import Slicer
from warmslot.slots.slot_manager import SlotManager

log = logging.getLogger(__name__)

BUDGET_SECONDS = 600
MAX_CONVERSATIONS = 32
"""Both are for one load of a model."""
LULL_SECONDS = 2.0
STEP_SECONDS = 0.2
LEAST_STEP_TOKENS = 16


class Warming:
    def __init__(self, slots: SlotManager, model: ServedModel) -> None:
        self._slots = slots
        self._scheduler = slots.scheduler
        self._store = slots.snapshots.store
        self._model = model
        self._started = time.monotonic()
        self._seconds_left: float = BUDGET_SECONDS
        self._token_seconds = slots.costs.prefill.value

    async def run(self) -> None:
        await self._slots.launched.identity.has_adopted.wait()
        outdated = list(filter(self._is_outdated, await self._store.select(self._is_plain_text)))
        now = time.monotonic()
        outdated.sort(key=lambda snapshot: snapshot.value(now), reverse=True)
        count = 0
        for snapshot in outdated:
            with contextlib.suppress(RequestError):  # No second try: this very text may be what ended the server.
                count += await self._warm(snapshot)
            if count == MAX_CONVERSATIONS or self._seconds_left <= 0:
                break
        if count:
            log.info("%s: %d conversations that were cached under other settings are warm.", self._model.name, count)

    def _is_plain_text(self, content: Prefix) -> bool:
        """With no adapter or shift, and as the template still writes it. Shared prompts see to themselves."""
        is_plain = content.scope == content.owner and content.scope != SHARED_SCOPE
        return is_plain and content.template == self._slots.launched.template_digest

    def _is_outdated(self, snapshot: Snapshot) -> bool:
        is_ours = snapshot.model == self._model.name and not snapshot.is_stale
        return is_ours and snapshot.fingerprint != self._slots.launched.fingerprint

    def _is_cold(self, snapshot: Snapshot) -> bool:
        """False once it has been deleted, or its conversation has been evaluated for any reason."""
        if snapshot not in self._store:
            return False
        content = snapshot.content
        if snapshot.is_branch:
            return not self._scheduler.catalog.covering(content, exactly=True)
        known = self._scheduler.nearest(content)
        return all(shared < content.history_length or held.is_disposable for shared, held in known)

    async def _warm(self, snapshot: Snapshot) -> bool:
        """Returns whether it has a new snapshot."""
        content = replace(snapshot.content, checkpoints=(), is_disposable=True)
        is_affordable = content.tokens * self._token_seconds <= self._seconds_left
        if not (is_affordable and content.tokens < self._model.context and self._is_cold(snapshot)):
            return False
        await self._slot_in_a_lull()
        ends = await Slicer(self._request(content), content, self._model).token_ends()
        if not self._slots.costs.capabilities.rewinds:
            # The template may respell the reply, and such a state can't go back to before it.
            ends = ends[: bisect.bisect_right(ends, content.history_length)]
        while ends and self._seconds_left > 0:
            slot = await self._slot_in_a_lull()
            if not (self._is_cold(snapshot) and self._scheduler.has_room(slot, content)):
                break
            async with self._lease(slot, content) as lease:
                if await self._evaluate(lease, ends):
                    return await self._save(lease, snapshot)
        return False

    async def _slot_in_a_lull(self) -> Slot:
        """The one with our own unfinished work, or an empty one, or one whose conversation has gone quiet."""
        while True:
            quiet_since = time.monotonic() - self._slots.snapshots.quiet_seconds
            live = [slot for slot in self._scheduler.slots() if slot.replica.up and not slot.grant]
            spare = [slot for slot in live if _is_ours(slot) or not slot.content or slot.last_used < quiet_since]
            if spare and self._is_lull:
                return min(spare, key=lambda slot: (not _is_ours(slot), bool(slot.content), slot.last_used))
            await asyncio.sleep(LULL_SECONDS / 4)

    @property
    def _is_lull(self) -> bool:
        scheduler = self._scheduler
        if scheduler.waiting or self._slots.idle_work or any(replica.running for replica in scheduler.replicas):
            return False
        last_used = max(self._started, *(slot.last_used for slot in scheduler.slots()))
        return time.monotonic() - last_used >= LULL_SECONDS

    def _lease(self, slot: Slot, content: Prefix) -> SlotLease:
        grant = self._scheduler.borrow(slot, Job(content=content, reserved_tokens=content.tokens, is_chore=True))
        assert grant
        grant.plan.save = bool(slot.content)
        self._scheduler.hold(slot, content)
        return SlotLease(self._slots, self._model, grant)

    async def _evaluate(self, lease: SlotLease, ends: list[int]) -> bool:
        """Go on from what the slot has, until a request comes. Returns whether it got to the end."""
        content = lease.job.content
        await lease.prepare()
        done = 0
        if lease.held:
            start = lease.held.reusable_for(content, self._slots.costs.capabilities.live)
            done = min(bisect.bisect_right(ends, start.length), len(ends) - 1)
        prefill = Prefill(lease, self._request(content))
        while done < len(ends) and self._is_lull and self._seconds_left > 0:
            step = min(max(round(STEP_SECONDS / self._token_seconds), LEAST_STEP_TOKENS), len(ends) - done)
            done += step
            lease.grant.add_cut(Cut(ends[done - 1], Action.YIELD, done))
            started = time.monotonic()
            await prefill.run(must_stop=lambda _progress: False)
            seconds = time.monotonic() - started
            self._seconds_left -= seconds
            if step >= LEAST_STEP_TOKENS:
                self._token_seconds = max(seconds / step, 1e-6)
            self._slots.events["warmed_tokens"] += step
        return done == len(ends) and self._is_lull

    async def _save(self, lease: SlotLease, former: Snapshot) -> bool:
        """The new snapshot takes over the date of the last use, as nobody has used it."""
        held = lease.held
        assert held
        insertion = None
        if former in self._store:
            tail = max(len(held.text) - former.content.history_length, 0)
            content = replace(held, tail=tail, is_disposable=False)
            insertion = lease.reserve(content, is_branch=former.is_branch, is_quiet=True)
        if insertion and insertion.snapshot and insertion.is_new:
            insertion.snapshot.used = former.used
            insertion.snapshot.returns = former.returns
            await lease.save(insertion)
        await lease.erase()
        is_warm = bool(insertion and insertion.snapshot and insertion.snapshot in self._store)
        self._slots.events["warmed"] += is_warm
        return is_warm

    def _request(self, content: Prefix) -> Request:
        return Request(body={}, model=self._model.name, scope=content.owner)


def _is_ours(slot: Slot) -> bool:
    return slot.content is not None and slot.content.is_disposable
