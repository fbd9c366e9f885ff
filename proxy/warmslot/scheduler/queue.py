"""The queue, and who gets which slot when."""

import abc
import heapq
import math
from dataclasses import dataclass

from sortedcontainers import SortedKeyList

from warmslot.prefix.index import PrefixIndex
from warmslot.prefix.prefix import UNKNOWN_SCOPE, Prefix
from warmslot.scheduler.cost_model import CostModel
from warmslot.scheduler.planner import NEIGHBOURS, is_hinted
from warmslot.scheduler.state import Job, Phase, Plan, Replica, Slot

LOOKAHEAD = 64
"""How many waiting jobs one decision looks at."""
SHIFT_CANDIDATES = 16


@dataclass(frozen=True, slots=True)
class Grant:
    job: Job

    outcome: Plan | Exception
    """An exception is that of a plugin which was asked about the job."""


class Scheduler(abc.ABC):
    """Jobs choose by priority, then by arrival. One that prefers to wait for a busy slot lets later ones pass.

    A decision looks at a fixed number of slots, whatever their total: those that share most with the prompt,
    those idle for longest, and one of the least busy replica.
    """

    def __init__(self, costs: CostModel) -> None:
        self.costs = costs
        self.replicas: list[Replica] = []
        self.waiting: dict[Job, None] = {}
        self.rewrites_turns = False
        """Whether the template has been seen to rewrite turns before the last, as some do when a tool loop ends."""
        self._holders: PrefixIndex[Slot] = PrefixIndex()
        self._idle: SortedKeyList[Slot, tuple[float, int, int]] = SortedKeyList(key=disuse)
        self._by_load: SortedKeyList[Replica, tuple[int, int]] = SortedKeyList(key=_load)

    @property
    def has_idle_slots(self) -> bool:
        return bool(self._idle)

    def add_replica(self, slots: int, kv_capacity: int | None = None) -> Replica:
        self.replicas.append(replica := Replica(len(self.replicas), kv_capacity))
        replica.slots = [Slot(replica, number) for number in range(slots)]
        return replica

    def set_up(self, replica: Replica, up: bool) -> None:
        """Either way the slots are new ones, so that jobs of the server's last process release nothing."""
        if replica.up:
            self._by_load.remove(replica)
        for slot in replica.slots:
            self._holders.put(slot, None)
            self._idle.discard(slot)
            slot.job = None
        replica.up = up
        replica.jobs.clear()
        replica.slots = [Slot(replica, slot.id) for slot in replica.slots]
        if up:
            self._by_load.add(replica)
            self._idle.update(replica.slots)

    def nearest(self, content: Prefix) -> list[tuple[int, Prefix]]:
        """The cached prefixes that start most like `content`, with the bytes shared."""
        return [(shared, slot.content) for shared, slot in self._holders.nearest(content, 1) if slot.content]

    def saved_length(self, content: Prefix) -> int:
        """How much of it a snapshot would give."""
        return 0

    def submit(self, job: Job) -> None:
        self.waiting[job] = None

    def withdraw(self, job: Job) -> None:
        self.waiting.pop(job, None)

    def next(self, now: float) -> Grant | None:
        """Start one waiting job, if any should start."""
        if not self._idle:
            return None
        try:
            ranks = {}
            for job in self.waiting:
                ranks[job] = job.priority(), job.arrived
            for job in heapq.nsmallest(LOOKAHEAD, ranks, key=ranks.__getitem__):
                holders = self._likely_holders(job)
                if not (targets := self._targets(job, holders)):
                    return None  # No server can take it. If smaller jobs passed, a large one might never fit.
                if plan := self._plan(job, now, targets, holders):
                    break
            else:
                return None
        except Exception as error:
            del self.waiting[job]
            return Grant(job, error)
        self._start(job, plan)
        return Grant(job, plan)

    def borrow(self, slot: Slot) -> Job | None:
        """Take an idle slot for a moment, leaving it as it is."""
        if slot not in self._idle:
            return None
        content = slot.content or Prefix("", b"", 0)
        self._occupy(slot, job := Job(content=content, reserved_tokens=content.tokens, phase=Phase.RELEASING))
        return job

    def release(self, slot: Slot, job: Job, content: Prefix | None, used: float) -> None:
        if slot.job is not job:
            return
        self._by_load.remove(slot.replica)
        slot.replica.jobs.remove(job)
        self._by_load.add(slot.replica)
        slot.job = None
        slot.last_used = used
        if content and any(is_deleted(content) for is_deleted in job.deletions):
            content = None
            slot.scope = UNKNOWN_SCOPE
        self.hold(slot, content)
        self._idle.add(slot)

    def hold(self, slot: Slot, content: Prefix | None) -> None:
        slot.content = content
        self._holders.put(slot, content)

    def has_room(self, slot: Slot, content: Prefix) -> bool:
        """Whether an idle slot could hold `content` without evicting another's from a unified KV cache."""
        taken = sum(_tokens(other) for other in slot.replica.slots if other is not slot)
        return taken + content.tokens < (slot.replica.kv_capacity or math.inf)

    def make_room(self, replica: Replica) -> list[tuple[Slot, Prefix]]:
        """Borrow the idle slots that must be emptied for the running jobs to go on."""
        is_pooling = any(job.pooling for job in replica.jobs)
        excess = math.inf if is_pooling else sum(map(_tokens, replica.slots)) - (replica.kv_capacity or math.inf)
        return self._evict(sorted((s for s in replica.slots if not s.job), key=disuse), excess) if excess > 0 else []

    @abc.abstractmethod
    def _plan(self, job: Job, now: float, targets: list[Slot], holders: list[Slot]) -> Plan | None:
        """The plan to start now, on one of the idle `targets`. None if the job should wait for a busy holder."""

    def _evict(self, idle: list[Slot], tokens: float) -> list[tuple[Slot, Prefix]]:
        evicted = []
        for slot in idle:
            if tokens > 0 and (content := slot.content) and (job := self.borrow(slot)):
                tokens -= content.tokens
                job.reserved_tokens = 0
                self.hold(slot, None)
                evicted.append((slot, content))
        return evicted

    def _likely_holders(self, job: Job) -> list[Slot]:
        slots = [slot for _, slot in self._holders.nearest(job.content, NEIGHBOURS)]
        if job.shift_tokens or job.hint is not None:
            # A prompt that has lost its start is no neighbour of the text that it came from.
            scopes = job.content.scopes
            own = [slot for replica in self.replicas for slot in replica.slots if slot.scope in scopes]
            own.sort(key=lambda slot: (is_hinted(slot, job), bool(slot.job), slot.last_used))
            slots += own[-SHIFT_CANDIDATES:]
        return list(dict.fromkeys(slots))

    def _targets(self, job: Job, holders: list[Slot]) -> list[Slot]:
        if job.home and admits(job.home, job):
            at_home = [slot for slot in job.home.slots if slot in self._idle]
            if at_home:
                return at_home
        least_busy = (slot for slot in self._by_load[0].slots if not slot.job)
        slots = [*self._idle[:2], *sorted(least_busy, key=disuse)[:1], *(s for s in holders if not s.job)]
        return [slot for slot in dict.fromkeys(slots) if admits(slot.replica, job)]

    def _start(self, job: Job, plan: Plan) -> None:
        del self.waiting[job]
        job.unevaluated = max(job.content.tokens - plan.reused, 1)
        job.unencoded = plan.images
        if plan.source and plan.source.content:
            job.reserved_tokens = max(job.reserved_tokens, plan.source.content.tokens)
        if isinstance(plan.source, Slot):
            self.borrow(plan.source)
        self._occupy(plan.slot, job)
        plan.slot.hint = job.hint
        self.hold(plan.slot, job.content)
        plan.cleared = self.make_room(plan.slot.replica)

    def _occupy(self, slot: Slot, job: Job) -> None:
        self._idle.remove(slot)
        self._by_load.remove(slot.replica)
        slot.replica.jobs.add(job)
        self._by_load.add(slot.replica)
        slot.job = job


def disuse(slot: Slot) -> tuple[float, int, int]:
    # Among unused slots the server takes the last, and so do we.
    return slot.last_used, -slot.id, slot.replica.number


def admits(replica: Replica, job: Job) -> bool:
    if not all(_may_run_together(job, other) for other in replica.jobs):
        return False
    taken = sum(other.reserved_tokens for other in replica.jobs)
    return not taken or taken + job.reserved_tokens <= (replica.kv_capacity or math.inf)


def _may_run_together(job: Job, other: Job) -> bool:
    if job.exclusive or other.exclusive:
        return False
    if job.pooling or other.pooling:
        return job.pooling == other.pooling and job.content.scope == other.content.scope
    return True


def _load(replica: Replica) -> tuple[int, int]:
    return len(replica.jobs), replica.number


def _tokens(slot: Slot) -> int:
    if slot.job:
        return slot.job.reserved_tokens
    return slot.content.tokens if slot.content else 0
