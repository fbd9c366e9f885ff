"""A job in the queue: whether it does better to wait for a busy slot that has its prefix, and who may pass it."""

from collections.abc import Sequence
from dataclasses import dataclass

from warmslot.llamacpp.capabilities import Feature
from warmslot.scheduler import room
from warmslot.scheduler.planner import BRANCH_TOKENS, FEW_TOKENS, Planner
from warmslot.scheduler.state import Action, Cut, Grant, Job, Plan, Replica, State

PATIENCE = 2.0
"""A job stops waiting for a busy slot after this many times what its best other plan would cost."""


@dataclass
class Waiter:
    """A job in the queue."""

    patient_since: float
    """When it last waited for an earlier job's prefill, which uses up none of its patience."""

    blockers: set[Grant] | None = None
    """Those that were running when it first found no room."""

    def lets_pass(self, job: Job, replicas: Sequence[Replica]) -> bool:
        """Later jobs may pass while it would have no room even without them. So it waits for one round of them."""
        if self.blockers is None:
            self.blockers = {grant for replica in replicas for grant in replica.grants}
        for replica in replicas:
            ahead = [grant for grant in replica.grants if grant in self.blockers or grant.job.arrived < job.arrived]
            if replica.up and room.fits(job, replica, ahead):
                return False
        return True

    def waits(self, planner: Planner, plan: Plan, holders: Sequence[Grant]) -> bool:
        """`plan` is its best on an idle slot. If it waits for a holder's prefill, that gets a cut to save at."""
        job = planner.job
        if any(_will_branch(planner, plan, holder) for holder in holders):
            self.patient_since = planner.now
            return True
        has_patience = planner.now - self.patient_since <= PATIENCE * plan.cost
        for holder in holders:
            can_share = _can_share(planner, holder)
            is_encoding = _is_encoding(planner, plan, holder)
            # An earlier job's prefill is always worth its wait: the rates may not have been measured yet.
            is_free = is_encoding or (can_share and holder.job.arrived <= job.arrived)
            if not (is_free or has_patience):
                continue
            if not (is_encoding or _gains_by_waiting(planner, plan, holder)):
                continue
            if can_share:
                holder.add_cut(Cut(len(holder.content.text), Action.SHARE))
            if is_free:
                self.patient_since = planner.now
            return True
        return False


def _will_branch(planner: Planner, plan: Plan, holder: Grant) -> bool:
    """Whether the holder's prefill will leave a resume point for the job. It is asked for one, if there is time."""
    if planner.job.no_cache:
        return False
    content = planner.job.content
    shared = min(holder.content.shared_with(content), content.history_length, holder.content.history_length)
    usable = [length for length in holder.cuts_that(Action.SAVE) if length <= shared]
    coming = content.tokens_in(max(usable, default=0))
    can_stop = holder.job.can_branch and holder.is_prefilling and shared > holder.sent
    if can_stop and planner.is_worth_a_branch(shared, max(coming, plan.reused)):
        holder.add_cut(Cut(shared, Action.SAVE))
        return True
    return coming >= plan.reused + BRANCH_TOKENS


def _can_share(planner: Planner, holder: Grant) -> bool:
    """Whether the holder could stop after its prefill, so that its prompt is saved for others."""
    capabilities = planner.costs.capabilities
    can_stop = capabilities.has(Feature.PROGRESS) and holder.is_prefilling
    return can_stop and capabilities.snapshots and capabilities.rewinds


def _is_encoding(planner: Planner, plan: Plan, holder: Grant) -> bool:
    """Whether an earlier job will soon hand over an image that `plan` would encode again."""
    job = planner.job
    is_long_reply = holder.state is State.DECODE and holder.job.max_tokens > FEW_TOKENS
    if is_long_reply or holder.job.arrived > job.arrived or job.no_cache:
        return False
    return job.content.images_from(holder.content.shared_with(job.content)) < plan.images


def _gains_by_waiting(planner: Planner, plan: Plan, holder: Grant) -> bool:
    later = planner.in_place(holder.slot)
    if holder.is_prefilling:
        later.cost += planner.prefill_left(holder)
    if holder.is_running and not _can_share(planner, holder):
        later.cost += planner.decode_left(holder.job, holder.generated)
    return later.reused >= plan.reused + FEW_TOKENS and later.cost < plan.cost
