"""Whether to empty a unified KV cache's idle slots before a request, so that attention does not run over their cells.

It is all of them or none, and only before the request has cells of its own: the server goes as far as the last cell in
use, whatever is free before that.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from warmslot.cache.catalog import Catalog
from warmslot.cache.snapshot import TYPICAL_PAUSE_SECONDS
from warmslot.prefix.prefix import START, Prefix
from warmslot.scheduler.cost_model import CostModel
from warmslot.scheduler.planner import BRANCH_TOKENS, Planner, snapshot_of
from warmslot.scheduler.state import Grant, Plan, Slot

MIN_GAIN_SECONDS = 0.05
MIN_GAIN_SHARE = 0.1
"""Of the request's own time. Less than either may be noise in the measurements."""
MIN_TRIAL_BYTES = 64 * 1024**2
"""Attention over less takes no time that anyone would notice."""


@dataclass(frozen=True)
class Clearing:
    slots: Sequence[Slot]
    costs: CostModel
    catalog: Catalog

    @property
    def unsaved(self) -> list[Prefix]:
        held = [slot.content for slot in self.slots if slot.content]
        return [content for content in held if not snapshot_of(content, self.catalog, self.costs)]

    @property
    def cells(self) -> int:
        return sum(slot.content.tokens for slot in self.slots if slot.content)

    @property
    def fits_memory(self) -> bool:
        """Otherwise the saves would push other snapshots out."""
        return sum(map(self.costs.snapshot_bytes, self.unsaved)) <= self.catalog.spare_memory()

    @property
    def is_worth_a_trial(self) -> bool:
        """Until replies have been timed, a newcomer pays what it would on a bare server: one save, at the most.

        That also gives a reply with no idle cells, against which later ones show what those cost.
        """
        costs = self.costs
        is_large = self.cells * costs.capabilities.token_bytes >= MIN_TRIAL_BYTES
        return is_large and costs.restores_whole and costs.decode_drag.is_new and len(self.unsaved) <= 1

    def gain(self, prompt_tokens: int, reply_tokens: float, now: float) -> float:
        """The seconds that it spares a request, less the restores that the idle conversations may then wait for."""
        costs = self.costs
        if not costs.restores_whole:
            return 0.0
        gain = self.cells * (prompt_tokens * costs.prefill_drag.value + reply_tokens * costs.decode_drag.value)
        own_seconds = prompt_tokens * costs.prefill.value + reply_tokens * costs.decode.value
        if gain < max(MIN_GAIN_SECONDS, MIN_GAIN_SHARE * own_seconds):
            return 0.0
        for slot in self.slots:
            if slot.content:
                chance_of_return = TYPICAL_PAUSE_SECONDS / (TYPICAL_PAUSE_SECONDS + now - slot.last_used)
                gain -= chance_of_return * costs.restore_seconds(slot.content)
        return gain

    def pays(self, prompt_tokens: int, reply_tokens: float, now: float) -> bool:
        """Whether it gains more than the saves take."""
        gain = self.gain(prompt_tokens, reply_tokens, now)
        return gain > 0 and gain > sum(map(self.costs.save_seconds, self.unsaved))


def is_crowded(planner: Planner, plan: Plan) -> bool:
    """Whether the other slots are to be emptied first. Some may still be settling, or have a chore to end."""
    job = planner.job
    replica = plan.slot.replica
    has_cells = not plan.source and plan.reused >= BRANCH_TOKENS
    if has_cells or isinstance(plan.source, Slot) or replica.running or not replica.kv_capacity:
        return False
    others = [slot for slot in replica.slots if slot is not plan.slot]
    reply_tokens = min(planner.costs.reply.value, job.max_tokens)
    clearing = Clearing(others, planner.costs, planner.catalog)
    is_trial = not plan.source and clearing.is_worth_a_trial
    is_wanted = is_trial or clearing.pays(job.content.tokens - plan.reused, reply_tokens, planner.now)
    return is_wanted and clearing.fits_memory


def clear_all(plan: Plan) -> None:
    """The few tokens that it would reuse in place go too, as they may lie behind all the others."""
    plan.clears_all = True
    if not plan.source:
        plan.start = START
        plan.reused = 0


def count_idle_cells(grant: Grant) -> None:
    """Note what lies beside a job that is starting. Jobs that run together say nothing of what idle cells cost."""
    replica = grant.slot.replica
    running = replica.running
    for other in running:
        other.idle_cells = None
    if replica.kv_capacity and running == [grant]:
        others = [slot for slot in replica.slots if slot is not grant.slot]
        grant.idle_cells = sum(slot.content.tokens for slot in others if slot.content)
