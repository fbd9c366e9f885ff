"""Sharing a unified KV cache between running jobs: who fits, and who is paused when they outgrow it."""

import math
from collections.abc import Sequence

from warmslot.scheduler.state import Grant, Job, Replica


def admits(job: Job, replica: Replica, others: Sequence[Grant]) -> bool:
    return all(_may_run_together(job, other.job) for other in others) and fits(job, replica, others)


def _may_run_together(job: Job, other: Job) -> bool:
    if job.is_retry or other.is_retry or other.is_early:
        return False
    if job.is_pooling or other.is_pooling:
        return job.is_pooling == other.is_pooling and job.content.scope == other.content.scope
    return True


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
    """Ask replies to pause until the others fit: background ones first, then the youngest. One always goes on."""
    staying = replica.staying
    pausable = [grant for grant in staying if grant.can_pause]
    pausable.sort(key=lambda grant: (grant.job.is_background, grant.job.arrived))
    capacity = replica.kv_capacity or math.inf
    while pausable and len(staying) > 1 and sum(grant.reserved_tokens for grant in staying) > capacity:
        youngest = pausable.pop()
        youngest.must_pause.set()
        staying.remove(youngest)
