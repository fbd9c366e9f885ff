"""The queue, and who gets which slot when."""

import heapq
import math
from collections.abc import Iterator
from typing import NamedTuple

from sortedcontainers import SortedKeyList

from warmslot.cache.catalog import Catalog
from warmslot.cache.snapshot import Snapshot
from warmslot.prefix.index import PrefixIndex
from warmslot.prefix.prefix import UNKNOWN_SCOPE, Prefix
from warmslot.scheduler import background, room
from warmslot.scheduler.clearing import clear_all, count_idle_cells, is_crowded
from warmslot.scheduler.cost_model import CostModel
from warmslot.scheduler.planner import Planner, is_hinted, snapshot_of
from warmslot.scheduler.state import Action, Cut, Grant, Job, Plan, Replica, Slot, State
from warmslot.scheduler.waiting import Waiter

LOOKAHEAD = 64
"""How many waiting jobs one decision looks at."""
NEIGHBOURS = 3
SHIFT_CANDIDATES = 16
SETTLING_SECONDS = 0.5
"""A job that gains by emptying all other slots waits this long for the last of them to fall idle."""


class Refusal(NamedTuple):
    """A plugin has failed when it was asked about the job."""

    job: Job
    error: Exception


class Scheduler:
    """Jobs choose by priority, then by arrival. One that waits for a busy slot, or for room, lets later ones pass.
    Background jobs start only while no other waits.

    A decision looks at a fixed number of slots, whatever their total: those that share most with the prompt,
    those idle for longest, and one of the least busy replica.
    """

    def __init__(self, costs: CostModel, catalog: Catalog) -> None:
        self.costs = costs
        self.catalog = catalog
        self.replicas: list[Replica] = []
        self.waiting: dict[Job, Waiter] = {}
        self._holders: PrefixIndex[Slot] = PrefixIndex()
        self._idle: SortedKeyList[Slot, tuple[float, int, int]] = SortedKeyList(key=_disuse)
        self._by_load: SortedKeyList[Replica, tuple[int, int]] = SortedKeyList(key=_load)

    @property
    def has_idle_slots(self) -> bool:
        return bool(self._idle)

    def slots(self) -> Iterator[Slot]:
        for replica in self.replicas:
            yield from replica.slots

    def held(self) -> list[Prefix]:
        return [slot.content for slot in self.slots() if slot.content]

    def add_replica(self, slots: int, kv_capacity: int | None = None) -> Replica:
        replica = Replica(len(self.replicas), kv_capacity)
        replica.slots = [Slot(replica, number) for number in range(slots)]
        self.replicas.append(replica)
        return replica

    def set_up(self, replica: Replica, up: bool) -> None:
        """Either way the slots are new ones, so that leases on the server's last process release nothing."""
        if replica.up:
            self._by_load.remove(replica)
        for slot in replica.slots:
            self._holders.put(slot, None)
            self._idle.discard(slot)
            slot.grant = None
        replica.up = up
        replica.grants.clear()
        replica.slots = [Slot(replica, slot.id) for slot in replica.slots]
        if up:
            self._by_load.add(replica)
            self._idle.update(replica.slots)

    def nearest(self, content: Prefix) -> list[tuple[int, Prefix]]:
        """The texts of the slot and of the snapshot that start most like `content`, with the bytes shared."""
        live = [(shared, slot.content) for shared, slot in self._holders.nearest(content, 1) if slot.content]
        return live + self.catalog.nearest(content, 1)

    def submit(self, job: Job, now: float) -> None:
        self.waiting[job] = Waiter(patient_since=now)

    def withdraw(self, job: Job) -> None:
        self.waiting.pop(job, None)

    def next(self, now: float) -> Grant | Refusal | None:
        """Start one waiting job, if any should start."""
        if not (self.waiting and self._idle):
            return None
        ranks = {}
        candidates = [job for job in self.waiting if not job.is_background] or self._background_candidates(now)
        try:
            for job in candidates:
                ranks[job] = (job.priority(), job.arrived)
            for job in heapq.nsmallest(LOOKAHEAD, ranks, key=ranks.__getitem__):
                holders = self._likely_holders(job)
                targets = self._targets(job, holders, now)
                if not targets:
                    if self.waiting[job].lets_pass(job, self.replicas):
                        continue
                    return None
                plan = self._plan(job, now, targets, holders)
                if plan:
                    break
            else:
                return None
        except Exception as error:
            self.withdraw(job)
            return Refusal(job, error)
        if not job.is_background:
            plan.slot.replica.foreground_at = now
        return self._start(job, plan)

    def borrow(self, slot: Slot, job: Job | None = None) -> Grant | None:
        """Grant this very slot for a chore, if it is idle. With no `job`, the chore leaves its text as it is."""
        if slot not in self._idle:
            return None
        if not job:
            content = slot.content or Prefix("", b"", 0)
            job = Job(content=content, reserved_tokens=content.tokens, is_chore=True)
        return self._occupy(job, Plan(slot=slot, displaced=slot.content))

    def make_room(self, replica: Replica, *, clears_all: bool = False) -> list[Grant]:
        """Borrow the idle slots that must be emptied for the running jobs to go on. Their room counts as free."""
        excess = math.inf if clears_all or replica.is_pooling else -_free_tokens(replica)
        cleared = []
        for slot in sorted(replica.slots, key=_disuse):
            if excess <= 0:
                break
            if slot.content and (grant := self.borrow(slot)):
                excess -= grant.reserved_tokens
                grant.reserved_tokens = 0
                grant.plan.save = True
                self.hold(slot, None)
                cleared.append(grant)
        return cleared

    def has_room(self, slot: Slot, content: Prefix) -> bool:
        """Whether an idle slot could hold `content` without evicting another's from a unified KV cache."""
        return content.tokens < _free_tokens(slot.replica) + _tokens(slot)

    def redirect(self, grant: Grant, snapshot: Snapshot | None) -> None:
        """Correct a plan to copy a slot, now that the store has said which snapshot will hold its text, if any."""
        plan = grant.plan
        capabilities = self.costs.capabilities
        planner = Planner(grant.job, 0, self.costs, self.catalog)
        if snapshot:
            plan.start = planner.start_from(snapshot.content, capabilities.saved)
        else:
            plan.start = planner.start_from(plan.displaced, capabilities.live)
        plan.source = snapshot
        plan.reused = grant.content.tokens_in(plan.start.length)
        plan.images = grant.content.images_from(plan.start.length)
        _expect(grant)

    def hold(self, slot: Slot, content: Prefix | None) -> None:
        slot.content = content
        self._holders.put(slot, content)

    def release(self, grant: Grant, content: Prefix | None, now: float) -> None:
        """The slot now holds `content`."""
        grant.state = State.RELEASED
        if not grant.has_slot:
            return
        slot = grant.slot
        self._by_load.remove(slot.replica)
        slot.replica.grants.remove(grant)
        self._by_load.add(slot.replica)
        slot.grant = None
        if not grant.job.is_chore:
            slot.last_used = now
        if content and grant.has_deleted(content):
            content = None
            slot.scope = UNKNOWN_SCOPE
        self.hold(slot, content)
        self._idle.add(slot)

    def _background_candidates(self, now: float) -> list[Job]:
        if all(background.seconds_to_rest(slot.replica, now) != 0 for slot in self._idle):
            return []
        if background.may_keep_a_slot(self.replicas):
            return list(self.waiting)
        # Pooling gives its slot back after each batch.
        return [job for job in self.waiting if job.can_pause or job.is_pooling]

    def _likely_holders(self, job: Job) -> list[Slot]:
        slots = [slot for _, slot in self._holders.nearest(job.content, NEIGHBOURS)]
        if job.shift_tokens or job.hint is not None:
            # A prompt that has lost its start is no neighbour of the text that it came from.
            scopes = job.content.scopes
            own = [slot for slot in self.slots() if slot.scope in scopes]
            own.sort(key=lambda slot: (is_hinted(slot, job), bool(slot.grant), slot.last_used))
            slots += own[-SHIFT_CANDIDATES:]
        return list(dict.fromkeys(slots))

    def _targets(self, job: Job, holders: list[Slot], now: float) -> list[Slot]:
        if job.home and _admits(job.home, job, now):
            at_home = [slot for slot in job.home.slots if slot in self._idle]
            if at_home:
                return at_home
        least_busy = [slot for slot in self._by_load[0].slots if not slot.grant]
        slots = self._idle[:2]
        slots += sorted(least_busy, key=_disuse)[:1]
        slots += [slot for slot in holders if not slot.grant]
        return [slot for slot in dict.fromkeys(slots) if _admits(slot.replica, job, now)]

    def _plan(self, job: Job, now: float, targets: list[Slot], holders: list[Slot]) -> Plan | None:
        """The plan to start now, on one of the idle `targets`. None if the job should wait for a busy holder."""
        planner = Planner(job, now, self.costs, self.catalog)
        plan = planner.best(targets, holders)
        busy = [slot.grant for slot in holders if slot.grant]
        if self.waiting[job].waits(planner, plan, busy):
            return None
        if job.is_background and not background.claim_start(planner, plan):
            return None
        if len(self.waiting) == 1 and is_crowded(planner, plan):
            if not plan.slot.replica.grants:
                clear_all(plan)
            elif now - job.arrived < SETTLING_SECONDS:
                return None
        if job.can_branch:
            shared, known = max(self.nearest(job.content), key=lambda pair: pair[0], default=(0, job.content))
            plan.is_own_branch = known.conversation_key == job.content.conversation_key
            plan.branches = list(planner.branches(plan, shared))
        return plan

    def _start(self, job: Job, plan: Plan) -> Grant:
        self.withdraw(job)
        if isinstance(plan.source, Slot):
            self.borrow(plan.source)
        grant = self._occupy(job, plan)
        _expect(grant)
        for length in plan.branches:
            grant.add_cut(Cut(length, Action.SAVE))
        if plan.displaced and not job.content.continues(plan.displaced):
            # To save what has an early copy writes nothing, but the store then keeps that copy.
            saved = snapshot_of(plan.displaced, self.catalog, self.costs)
            plan.save |= bool(saved and saved.is_stale)
        plan.slot.hint = job.hint
        self.hold(plan.slot, job.content)
        plan.cleared = self.make_room(plan.slot.replica, clears_all=plan.clears_all)
        count_idle_cells(grant)
        return grant

    def _occupy(self, job: Job, plan: Plan) -> Grant:
        slot = plan.slot
        slot.grant = Grant(job, plan)
        self._idle.remove(slot)
        self._by_load.remove(slot.replica)
        slot.replica.grants.append(slot.grant)
        self._by_load.add(slot.replica)
        return slot.grant


def _expect(grant: Grant) -> None:
    """Note the work and the room that its plan will take."""
    plan = grant.plan
    grant.unevaluated = max(grant.content.tokens - plan.reused, 1)
    grant.unencoded = plan.images
    if plan.source and plan.source.content:
        grant.reserved_tokens = max(grant.reserved_tokens, plan.source.content.tokens)


def _admits(replica: Replica, job: Job, now: float) -> bool:
    if job.is_background and background.seconds_to_rest(replica, now) != 0:
        return False
    return room.admits(job, replica, replica.grants)


def _disuse(slot: Slot) -> tuple[float, int, int]:
    # Among unused slots the server takes the last, and so do we.
    return slot.last_used, -slot.id, slot.replica.number


def _load(replica: Replica) -> tuple[int, int]:
    return len(replica.grants), replica.number


def _free_tokens(replica: Replica) -> float:
    return (replica.kv_capacity or math.inf) - sum(map(_tokens, replica.slots))


def _tokens(slot: Slot) -> int:
    if slot.grant:
        return slot.grant.reserved_tokens
    return slot.content.tokens if slot.content else 0
