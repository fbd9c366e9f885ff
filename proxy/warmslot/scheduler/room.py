"""Sharing a unified KV cache between running jobs: who fits, and who is paused when they outgrow it."""

import math
from collections.abc import Sequence

from warmslot.scheduler.state import Grant, Job, Replica


def fits(job: Job, replica: Replica, others: Sequence[Grant]) -> bool:
    """Whether there is room for the job beside `others`. One that is alone always fits."""
    reserved = sum(other.reserved_tokens for other in others)
    has_room = not reserved or reserved + job.reserved_tokens <= (replica.kv_capacity or math.inf)
    return has_room and can_promise(job.promised_tokens, replica, others)


def can_promise(tokens: int, replica: Replica, others: Sequence[Grant]) -> bool:
    """Only promises count against a promise, as every other reply can be paused to keep it."""
    promised = sum(other.promised_tokens for other in others)
    return not (tokens and promised) or promised + tokens <= (replica.kv_capacity or math.inf)


def pause_excess(replica: Replica) -> None:
    """Ask replies to pause, the youngest first, until the others fit. One always goes on, so that all end."""
    staying = [grant for grant in replica.running if not grant.must_pause.is_set()]
    pausable = [grant for grant in staying if grant.job.can_pause and not grant.promised_tokens]
    pausable.sort(key=lambda grant: grant.job.arrived)
    capacity = replica.kv_capacity or math.inf
    while pausable and len(staying) > 1 and sum(grant.reserved_tokens for grant in staying) > capacity:
        youngest = pausable.pop()
        youngest.must_pause.set()
        staying.remove(youngest)
