"""What to save and restore in a lull, before any request has asked for it. No I/O, and time is an argument."""

import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from warmslot.cache.catalog import Match
from warmslot.cache.snapshot import Snapshot
from warmslot.prefix.prefix import SHARED_SCOPE, Prefix
from warmslot.scheduler.arrivals import Arrivals, is_same_conversation
from warmslot.scheduler.clearing import Clearing
from warmslot.scheduler.planner import snapshot_of
from warmslot.scheduler.queue import Scheduler
from warmslot.scheduler.state import Grant, Replica, Slot

MIN_SECONDS = 0.01
"""Nobody would notice a save or a restore that takes less."""
RECENT_REQUESTS = 4
"""Conversations compete for slots if one of the last so many requests has evicted another's."""
CLEAR_CHANCE = 0.5
FAIR_CHANCE = 0.25
"""Enough for a restore that risks little, as when a title has pushed out a long chat."""
ODDS = 2
"""A restore must be expected to gain this many times what it is expected to lose."""
LIKE_SIZE = 1.25
"""Conversations that take turns outgrow each other by turns, so one may push out another that is a little larger."""
NEWCOMER_TOKENS = 512


class EarlySave(NamedTuple):
    slot: Slot

    seconds: float
    """How long it blocks the server."""


class EarlyRestore(NamedTuple):
    snapshot: Snapshot

    slots: list[Slot]
    """The first takes the snapshot. Any others are emptied, to make room in a unified KV cache."""

    seconds: float


class Bets:
    def __init__(self, scheduler: Scheduler) -> None:
        self.arrivals = Arrivals()
        self._scheduler = scheduler
        self._costs = scheduler.costs
        self._catalog = scheduler.catalog
        self._spared: deque[float] = deque(maxlen=RECENT_REQUESTS)
        """For each recent request: how many slots had been used later than any whose conversation it evicted."""

    def note(self, grant: Grant) -> None:
        """A request has been given a slot."""
        content = grant.job.content
        if grant.job.is_pooling or grant.job.no_cache:
            return
        spared = math.inf
        for plan in [grant.plan, *(other.plan for other in grant.plan.cleared)]:
            held = plan.displaced
            if held and not held.is_disposable and not is_same_conversation(held, content):
                spared = min(spared, _used_later(plan.slot))
        self._spared.append(spared)
        self.arrivals.arrive(content)

    def note_restore(self, bet: EarlyRestore) -> None:
        """An eviction that was made ahead of its request shows competition just as well."""
        evicted = [_used_later(slot) for slot in bet.slots if slot.content]
        if evicted:
            self._spared.append(min(evicted))

    def saves(self, now: float) -> Iterator[EarlySave]:
        """The slots that the next request may evict, the likeliest first. Their conversations have no snapshot yet."""
        for replica in self._scheduler.replicas:
            spared = 0 if self._would_clear(replica, now) else min(self._spared, default=math.inf)
            for slot in sorted(replica.slots, key=lambda slot: slot.last_used):
                content = slot.content
                if not content or _used_later(slot) < spared or self.arrivals.chance(content) >= CLEAR_CHANCE:
                    continue
                seconds = self._save_seconds(content)
                if seconds >= MIN_SECONDS:
                    yield EarlySave(slot, seconds)

    def restore(self) -> EarlyRestore | None:
        """For the likeliest conversation that no slot holds, if a wrong bet would cost little."""
        match, chance = self._next()
        if not match or chance < FAIR_CHANCE:
            return None
        content = match.snapshot.content
        restoring = self._costs.restore_seconds(content)
        slots = self._slots_for(content)
        if not slots or match.fetch_seconds + restoring < MIN_SECONDS:
            return None
        evicted = [slot.content for slot in slots if slot.content]
        if evicted and not self._costs.restores_whole:
            return None
        gain = match.fetch_seconds + restoring
        worst_loss = sum(map(self._costs.restore_seconds, evicted))
        likely_loss = sum(self.arrivals.chance(one) * self._costs.restore_seconds(one) for one in evicted)
        if worst_loss > LIKE_SIZE * gain or ODDS * likely_loss > chance * gain:
            return None
        return EarlyRestore(match.snapshot, slots, max([restoring, *map(self._save_seconds, evicted)]))

    def _next(self) -> tuple[Match | None, float]:
        """The snapshot that the next request is most likely to need, and the chance of that."""
        recent = self.arrivals.likeliest()
        absent = (prompt for prompt in recent or self._last_before_start() if not self._is_held(prompt))
        prompt = next(absent, None)
        if not prompt:
            return None, 0.0
        chance = self.arrivals.chance(prompt) if recent else CLEAR_CHANCE
        matches = self._catalog.match(prompt, self._costs.capabilities.saved)
        own = [match for match in matches if not match.snapshot.is_branch and _holds(match.snapshot.content, prompt)]
        return max(own, key=lambda match: match.snapshot.used, default=None), chance

    def _is_held(self, prompt: Prefix) -> bool:
        return any(_holds(held, prompt) for held in self._scheduler.held())

    def _last_before_start(self) -> list[Prefix]:
        own = [one for one in reversed(self._catalog) if not one.is_branch and one.content.scope != SHARED_SCOPE]
        return [max(own, key=lambda snapshot: snapshot.used).content] if own else []

    def _slots_for(self, content: Prefix) -> list[Slot]:
        """The slot that has been idle longest, and as many more of its server's as must be emptied for room."""
        by_age = sorted(self._scheduler.slots(), key=lambda slot: (bool(slot.content), slot.last_used))
        first = next((slot for slot in by_age if slot.replica.up), None)
        if not first:
            return []
        others = [slot for slot in by_age if slot.replica is first.replica and slot is not first and slot.content]
        room = first.replica.kv_capacity or math.inf
        slots = [first]
        while others and content.tokens + sum(slot.content.tokens for slot in others if slot.content) >= room:
            slots.append(others.pop(0))
        return slots if content.tokens < room else []

    def _save_seconds(self, content: Prefix) -> float:
        return 0.0 if snapshot_of(content, self._catalog, self._costs) else self._costs.save_seconds(content)

    def _would_clear(self, replica: Replica, now: float) -> bool:
        """Whether a newcomer would empty the idle slots, if they were saved."""
        held = [slot for slot in replica.slots if slot.content]
        if not replica.kv_capacity or len(held) < 2:
            return False
        return Clearing(held, self._costs, self._catalog).gain(NEWCOMER_TOKENS, self._costs.reply.value, now) > 0


def _holds(held: Prefix, prompt: Prefix) -> bool:
    return held.scope == prompt.scope and held.shared_with(prompt) >= prompt.history_length


def _used_later(slot: Slot) -> int:
    return sum(other.last_used > slot.last_used for other in slot.replica.slots)
