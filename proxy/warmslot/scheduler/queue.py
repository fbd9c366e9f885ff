"""The queue, and who gets which slot when."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from sortedcontainers import SortedKeyList

from warmslot.llamacpp.capabilities import Feature
from warmslot.scheduler.cost_model import CostModel
from warmslot.scheduler.planner import FEW_TOKENS, NEIGHBOURS, Planner, is_hinted
from warmslot.scheduler.prefix import CachedPrefix, PrefixIndex
from warmslot.scheduler.state import Job, Phase, Plan, Replica, Slot, Snapshot

LOOKAHEAD = 64
"""How many waiting jobs a later one may pass."""
PATIENCE = 2.0
"""A job stops waiting for a prefix after this many times what doing without it would cost."""
MAX_HOMES = 4096
SHIFT_CANDIDATES = 16


@dataclass(frozen=True, slots=True)
class Grant:
    job: Job
    outcome: Plan | Exception


class Scheduler:
    """Jobs choose in order of arrival. One that prefers to wait for a busy slot lets later ones pass.

    A decision looks at a fixed number of slots, whatever their total: those that share most with the prompt,
    those idle for longest, and one of the least busy replica.
    """

    def __init__(self, costs: CostModel, snapshots: PrefixIndex[Snapshot]) -> None:
        self.costs = costs
        self.replicas: list[Replica] = []
        self.waiting: dict[Job, None] = {}
        self._snapshots = snapshots
        self._holders: PrefixIndex[Slot] = PrefixIndex()
        self._idle: SortedKeyList[Slot, tuple[float, int, int]] = SortedKeyList(key=_disuse)
        self._by_load: SortedKeyList[Replica, tuple[int, int]] = SortedKeyList(key=_load)
        self._homes: dict[tuple[str, str], Replica] = {}
        """Without snapshots: which server's own cache took each conversation with pictures, by scope and topic."""

    @property
    def has_idle_slots(self) -> bool:
        return bool(self._idle)

    def add_replica(self, slots: int, pool: int | None = None) -> Replica:
        self.replicas.append(replica := Replica(len(self.replicas), pool))
        replica.slots = [Slot(replica, number) for number in range(slots)]
        return replica

    def set_up(self, replica: Replica, up: bool) -> None:
        """Either way the slots are new ones, so that jobs of the server's last life release nothing."""
        if replica.up:
            self._by_load.remove(replica)
        for slot in replica.slots:
            self._holders.put(slot, None)
            self._idle.discard(slot)
            slot.job = None
        self._homes = {key: home for key, home in self._homes.items() if home is not replica}
        replica.up = up
        replica.jobs.clear()
        replica.slots = [Slot(replica, slot.id) for slot in replica.slots]
        if up:
            self._by_load.add(replica)
            self._idle.update(replica.slots)

    def nearest(self, content: CachedPrefix) -> list[tuple[int, CachedPrefix]]:
        """What the slots and snapshots hold that starts most like `content`, with the bytes shared."""
        found: list[tuple[int, Slot | Snapshot]] = [
            *self._holders.nearest(content, 1),
            *self._snapshots.nearest(content, 1),
        ]
        return [(shared, holder.content) for shared, holder in found if holder.content]

    def submit(self, job: Job) -> None:
        self.waiting[job] = None
        if job.exclusive:
            self.waiting = dict.fromkeys(sorted(self.waiting, key=lambda job: job.arrived))

    def withdraw(self, job: Job) -> None:
        self.waiting.pop(job, None)

    def next(self, now: float) -> Grant | None:
        """Start one waiting job, if any should start."""
        if not self._idle:
            return None
        for job in itertools.islice(self.waiting, LOOKAHEAD):
            planner = Planner(job, now, self.costs, self._snapshots)
            try:
                if not (plan := self._continuation(planner)):
                    holders = self._likely_holders(job)
                    if not (targets := self._targets(job, holders)):
                        return None  # There is no room. Nobody passes, or a large job might never fit.
                    plan = self._choose(planner, targets, holders)
            except Exception as error:
                del self.waiting[job]
                return Grant(job, error)
            if plan:
                del self.waiting[job]
                self._start(job, plan)
                return Grant(job, plan)
        return None

    def borrow(self, slot: Slot) -> Job | None:
        """Take an idle slot for a moment, leaving it as it is."""
        if slot not in self._idle:
            return None
        content = slot.content or CachedPrefix("", b"", 0)
        self._occupy(slot, job := Job(content=content, room=content.tokens, phase=Phase.RELEASING))
        return job

    def release(self, slot: Slot, job: Job, content: CachedPrefix | None, used: float) -> None:
        if slot.job is not job:
            return
        self._by_load.remove(slot.replica)
        slot.replica.jobs.remove(job)
        self._by_load.add(slot.replica)
        slot.job, slot.last_used = None, used
        self.hold(slot, content)
        self._idle.add(slot)

    def hold(self, slot: Slot, content: CachedPrefix | None) -> None:
        slot.content = content
        self._holders.put(slot, content)

    def relabel(self, slot: Slot, actual: int, displaced: CachedPrefix | None) -> None:
        """The server put the job of `slot` in slot `actual`, so what `slot` held is still there."""
        other = next((other for other in slot.replica.slots if other.id == actual), slot)
        if other is slot or slot not in slot.replica.slots:
            return
        self._idle.discard(other)
        slot.id, other.id = other.id, slot.id
        if not other.job:
            self.hold(other, displaced)
            self._idle.add(other)

    def has_room(self, slot: Slot, content: CachedPrefix) -> bool:
        """Whether an idle slot could hold `content` without pushing anything out of a shared pool."""
        others = (other for other in slot.replica.slots if other is not slot)
        taken = sum(other.job.room if other.job else _tokens(other) for other in others)
        return taken + content.tokens < (slot.replica.pool or math.inf)

    def make_room(self, replica: Replica) -> list[tuple[Slot, CachedPrefix]]:
        """Borrow the idle slots that must be emptied for the running jobs to fit in a shared pool."""
        if replica.pool is None:
            return []
        idle = sorted((slot for slot in replica.slots if not slot.job), key=_disuse)
        excess = sum(job.room for job in replica.jobs) + sum(_tokens(slot) for slot in idle) - replica.pool
        if excess > 0 and not self.costs.capabilities.snapshots:
            excess = replica.pool  # The server can be made to put away all its idle slots, but not a chosen one.
        cleared = []
        for slot in idle:
            if excess > 0 and (content := slot.content) and (job := self.borrow(slot)):
                excess -= content.tokens
                job.room = 0
                self.hold(slot, None)
                self._put_away(content, replica)
                cleared.append((slot, content))
        return cleared

    def _continuation(self, planner: Planner) -> Plan | None:
        """Most turns go on where their conversation is, and no other way need be priced."""
        for _, slot in self._holders.nearest(planner.job.content, 1) if self.costs.capabilities.snapshots else ():
            is_calmest = len(self.replicas) == 1 or not slot.replica.jobs
            if not slot.job and is_calmest and _admits(slot.replica, planner.job):
                return planner.continuation(slot)
        return None

    def _likely_holders(self, job: Job) -> list[Slot]:
        slots = [slot for _, slot in self._holders.nearest(job.content, NEIGHBOURS)]
        if job.shift_tokens or job.hint is not None:
            # A prompt that has lost its start is no neighbour of the text that it came from.
            own = [slot for replica in self.replicas for slot in replica.slots if slot.scope == job.content.scope]
            own.sort(key=lambda slot: (is_hinted(slot, job), bool(slot.job), slot.last_used))
            slots += own[-SHIFT_CANDIDATES:]
        return list(dict.fromkeys(slots))

    def _targets(self, job: Job, holders: list[Slot]) -> list[Slot]:
        calmest = (slot for slot in self._by_load[0].slots if not slot.job)
        slots = [*self._idle[:2], *sorted(calmest, key=_disuse)[:1], *(s for s in holders if not s.job)]
        return [slot for slot in dict.fromkeys(slots) if _admits(slot.replica, job)]

    def _choose(self, planner: Planner, targets: list[Slot], holders: list[Slot]) -> Plan | None:
        job = planner.job
        own_placement = self.costs.capabilities.snapshots
        if not own_placement:
            holders = [slot for slot in holders if _continues(job, slot)]
            if (home := self._homes.get(_conversation(job.content))) and _admits(home, job):
                planner.home, targets = home, [*targets, *(slot for slot in home.slots if not slot.job)]
            targets = list(dict.fromkeys(slot if slot in holders else _servers_choice(slot) for slot in targets))
        plan = planner.best(targets, [slot for slot in holders if not slot.job])
        plan.pinned = self.costs.capabilities.has(Feature.PINS) and (own_placement or plan.slot in holders)
        impatient = planner.now - max(job.arrived, job.patient_since) > PATIENCE * plan.cost
        for slot in holders:
            if not (holder := slot.job):
                continue
            if _encodes_for(holder, job, plan):
                holder.awaited |= planner.can_share(holder)
                job.patient_since = planner.now
                return None
            # An earlier job's prefill is always worth its wait: the rates may not have been measured yet.
            is_worth_it = planner.can_share(holder) and holder.arrived <= job.arrived
            if impatient and not is_worth_it:
                continue
            later = planner.after_waiting(slot)
            if later.reused >= plan.reused + FEW_TOKENS and later.cost < plan.cost:
                holder.awaited |= planner.can_share(holder)
                job.patient_since = planner.now if is_worth_it else job.patient_since
                return None
        return plan

    def _start(self, job: Job, plan: Plan) -> None:
        job.unevaluated = max(job.content.tokens - plan.reused, 1)
        job.unencoded = plan.pictures
        self._homes.pop(_conversation(job.content), None)
        if plan.displaced and not plan.pinned:
            self._put_away(plan.displaced, plan.slot.replica)
        if plan.source and plan.source.content:
            job.room = max(job.room, plan.source.content.tokens)
        if isinstance(plan.source, Slot):
            self.borrow(plan.source)
        self._occupy(plan.slot, job)
        plan.slot.hint = job.hint
        self.hold(plan.slot, job.content)
        plan.cleared = self.make_room(plan.slot.replica)

    def _put_away(self, content: CachedPrefix, replica: Replica) -> None:
        if content.media_tokens and not self.costs.capabilities.snapshots:
            self._homes[_conversation(content)] = replica
            if len(self._homes) > MAX_HOMES:
                del self._homes[next(iter(self._homes))]

    def _occupy(self, slot: Slot, job: Job) -> None:
        self._idle.remove(slot)
        self._by_load.remove(slot.replica)
        slot.replica.jobs.add(job)
        self._by_load.add(slot.replica)
        slot.job = job


def _disuse(slot: Slot) -> tuple[float, int, int]:
    # Among unused slots the server takes the last, and so do we: that makes its choices predictable.
    return slot.last_used, -slot.id, slot.replica.number


def _load(replica: Replica) -> tuple[int, int]:
    return len(replica.jobs), replica.number


def _tokens(slot: Slot) -> int:
    return slot.content.tokens if slot.content else 0


def _admits(replica: Replica, job: Job) -> bool:
    if not replica.jobs:
        return True
    if job.exclusive or any(other.exclusive for other in replica.jobs):
        return False
    taken = sum(other.room for other in replica.jobs)
    return not taken or taken + job.room <= (replica.pool or math.inf)


def _continues(job: Job, slot: Slot) -> bool:
    """Whether a job may be pinned over what a slot holds, which the server would not keep."""
    held = slot.content
    if not held or held.conversation_key != job.content.conversation_key:
        return False
    shared = held.shared_with(job.content)
    return held.pictures_from(shared) < held.pictures_from(0) if held.media_tokens else 2 * shared >= len(held.text)


def _encodes_for(holder: Job, job: Job, plan: Plan) -> bool:
    """Whether an earlier job will soon hand over a picture that `plan` would encode again."""
    is_long_reply = holder.phase is Phase.DECODE and holder.max_tokens > FEW_TOKENS
    if is_long_reply or holder.arrived > job.arrived or job.no_cache:
        return False
    return job.content.pictures_from(holder.content.shared_with(job.content)) < plan.pictures


def _conversation(content: CachedPrefix) -> tuple[str, str]:
    return content.scope, content.conversation_key


def _servers_choice(sibling: Slot) -> Slot:
    idle: Iterable[Slot] = (slot for slot in sibling.replica.slots if not slot.job)
    return min(idle, key=_disuse)
