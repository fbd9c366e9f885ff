"""Placement where snapshots do not work: the server's own RAM cache keeps what is evicted.

The server keeps only what an unpinned request evicts. So a job is pinned only to go on with its own conversation,
and otherwise gets the slot that the server is expected to choose.
"""

from dataclasses import dataclass

from cachetools import LRUCache

from warmslot.llamacpp.capabilities import Feature
from warmslot.scheduler.cost_model import CostModel
from warmslot.scheduler.planner import Planner
from warmslot.scheduler.prefix import CachedPrefix
from warmslot.scheduler.queue import Scheduler, admits, disuse
from warmslot.scheduler.state import Job, Plan, Replica, Slot

MAX_HOMES = 4096


class ServerManagedScheduler(Scheduler):
    def __init__(self, costs: CostModel) -> None:
        super().__init__(costs)
        self._homes: LRUCache[tuple[str, str], Replica] = LRUCache(MAX_HOMES)
        """For each evicted conversation with images: the server whose RAM cache has it."""

    def set_up(self, replica: Replica, up: bool) -> None:
        super().set_up(replica, up)
        for key in [key for key, home in self._homes.items() if home is replica]:
            del self._homes[key]

    def _plan(self, job: Job, now: float, targets: list[Slot], holders: list[Slot]) -> Plan | None:
        holders = [slot for slot in holders if _continues(job, slot)]
        home = self._homes.get(_conversation(job.content))
        if home and admits(home, job):
            targets = [*targets, *(slot for slot in home.slots if not slot.job)]
        planner = _Planner(job, now, self.costs, home)
        slots = dict.fromkeys(slot if slot in holders else _servers_choice(slot.replica) for slot in targets)
        plan = min(map(planner.in_place, slots), key=lambda plan: plan.cost)
        plan.pinned = self.costs.capabilities.has(Feature.PINS) and plan.slot in holders
        if planner.prefers_waiting(plan, holders):
            return None
        self._homes.pop(_conversation(job.content), None)
        if plan.displaced and not plan.pinned:
            self._note_home(plan.displaced, plan.slot.replica)
        return plan

    def _evict(self, idle: list[Slot], tokens: float) -> list[tuple[Slot, CachedPrefix]]:
        """The server can be made to evict all its idle slots, but not a chosen one."""
        evicted = super()._evict(idle, float("inf"))
        for slot, content in evicted:
            self._note_home(content, slot.replica)
        return evicted

    def _note_home(self, content: CachedPrefix, replica: Replica) -> None:
        if content.media_tokens:
            self._homes[_conversation(content)] = replica


@dataclass
class _Planner(Planner):
    home: Replica | None

    def _images_to_encode(self, replica: Replica, shared: int) -> int:
        return 0 if replica is self.home else super()._images_to_encode(replica, shared)


def _continues(job: Job, slot: Slot) -> bool:
    """Whether a job may be pinned over what a slot holds, which the server would not keep."""
    held = slot.content
    if not held or held.conversation_key != job.content.conversation_key:
        return False
    shared = held.shared_with(job.content)
    return held.images_from(shared) < held.images_from(0) if held.media_tokens else 2 * shared >= len(held.text)


def _conversation(content: CachedPrefix) -> tuple[str, str]:
    return content.scope, content.conversation_key


def _servers_choice(replica: Replica) -> Slot:
    return min((slot for slot in replica.slots if not slot.job), key=disuse)
