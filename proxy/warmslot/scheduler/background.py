"""Background jobs use what the others leave: when they may start, and which of them are paused for another.

Their replies may go on beside another's, as the server decodes all in one batch. Their prompts are what stalls it.
"""

import itertools
from collections.abc import Iterable, Sequence

from warmslot.scheduler import room
from warmslot.scheduler.planner import STEP_SECONDS, Planner
from warmslot.scheduler.state import Grant, Job, Plan, Replica

REST_FACTOR = 9
"""Beside another's reply, background prompts rest this many times as long as they took."""
WARY_SECONDS = 600
"""For this long after another's job, long background prompts go one at a time. Together they are a little faster."""


def pause_for(waiting: Iterable[Job], replicas: Sequence[Replica]) -> None:
    """Ask as few background replies to pause as will give each of the other jobs a slot, and room.

    Each pause takes a save, which blocks the server, so a job would only wait longer for more of them.
    """
    if not any(grant.job.is_background for replica in replicas for grant in replica.grants):
        return
    staying = {replica: replica.staying for replica in replicas if replica.up}
    foreground = (job for job in waiting if not job.is_background)
    for job in itertools.islice(foreground, sum(len(replica.slots) for replica in staying)):
        options = {replica: _in_the_way(job, replica, grants) for replica, grants in staying.items()}
        possible = [(replica, grants) for replica, grants in options.items() if grants is not None]
        if not possible:
            continue
        replica, paused = min(possible, key=lambda option: len(option[1]))
        for grant in paused:
            grant.must_pause.set()
            staying[replica].remove(grant)
        # It stands for the grant to come, so that the next job does not count on the same slot.
        staying[replica].append(Grant(job, Plan(slot=replica.slots[0], displaced=None)))


def pause_to_leave(replicas: Sequence[Replica]) -> None:
    """Someone waits for the model to be unloaded."""
    for replica in replicas:
        for grant in replica.staying:
            if grant.job.can_leave and grant.can_pause:
                grant.must_pause.set()


def _in_the_way(job: Job, replica: Replica, grants: list[Grant]) -> list[Grant] | None:
    """None if the job would have to wait even without all that can be paused."""
    pausable = [grant for grant in grants if grant.job.is_background and grant.can_pause]
    # One that is still on its prompt would hold the job up. After those, the shortest is the quickest to save.
    pausable.sort(key=lambda grant: (not grant.is_prefilling, grant.content.tokens + grant.generated))
    for count in range(len(pausable) + 1):
        others = [grant for grant in grants if grant not in pausable[:count]]
        if len(others) < len(replica.slots) and room.admits(job, replica, others):
            return pausable[:count]
    return None


def may_keep_a_slot(replicas: Sequence[Replica]) -> bool:
    """Whether a background reply that can't be paused would leave a slot that others can have at once.

    The slot that it is to have counts as one of those until then.
    """
    slots = [slot for replica in replicas if replica.up for slot in replica.slots]
    kept = [slot for slot in slots if slot.grant and _keeps_its_slot(slot.grant)]
    return len(slots) == 1 or len(slots) - len(kept) > 1


def _keeps_its_slot(grant: Grant) -> bool:
    return grant.is_running and not (grant.job.is_background and grant.can_pause)


def seconds_to_rest(replica: Replica, now: float) -> float | None:
    """Until a background prompt may go on in this replica. None while someone waits there for a first token."""
    foreground = replica.foreground
    is_making_way = any(grant.must_pause.is_set() for grant in replica.grants)
    if is_making_way or any(grant.is_prefilling for grant in foreground):
        return None
    return max(replica.rests_until - now, 0) if foreground else 0


def claim_start(planner: Planner, plan: Plan) -> bool:
    """Whether a background job may start so. Beside another's reply, not with a long prompt that can't go in steps."""
    replica = plan.slot.replica
    costs = planner.costs
    job = planner.job
    # The server would put all the prompts' steps in one batch, which a newcomer must wait out.
    prefills = [grant for grant in replica.grants if grant.is_prefilling and not grant.job.is_pooling]
    is_wary = planner.now - replica.foreground_at < WARY_SECONDS
    if is_wary and sum(map(planner.prefill_left, prefills)) > STEP_SECONDS:
        return False
    seconds = (job.content.tokens - plan.reused) * costs.prefill.value + plan.images * costs.encode.value
    if replica.foreground and seconds > STEP_SECONDS and not job.can_step:
        return False
    if plan.source and plan.source.content:
        seconds += costs.restore_seconds(plan.source.content)
    if plan.save and plan.displaced:
        seconds += costs.save_seconds(plan.displaced)
    note_stall(replica, min(seconds, STEP_SECONDS), planner.now)
    return True


def note_stall(replica: Replica, seconds: float, now: float) -> None:
    if replica.foreground:
        replica.rests_until = max(replica.rests_until, now) + REST_FACTOR * seconds
