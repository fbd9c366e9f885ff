"""Saying why a prompt reused less than the start that it shares with a text that was evaluated before."""

import itertools
import math
from dataclasses import dataclass

from warmslot.cache.store import SnapshotStore
from warmslot.llamacpp.capabilities import Resume
from warmslot.observability.misses.changes import Cause
from warmslot.observability.misses.near_copies import Held
from warmslot.observability.misses.remedies import to_paste
from warmslot.observability.misses.turns import PastTurn, PastTurns
from warmslot.scheduler.cost_model import CostModel
from warmslot.scheduler.state import Job, Plan

SPARE_CHECKPOINTS = 4
"""The server makes some that its reports of progress do not show."""
MB = 1024**2

_FATES = {
    "erased": "its state was erased by an admin",
    "save_skipped": "its state was evicted unsaved, as a save would have taken longer than evaluating it again",
    "save_no_room": "its state was evicted, and the store had no room for a snapshot",
    "save_failed": "its state was evicted, and the save failed",
    "save": "its state was evicted, and its snapshot was then dropped to make room",
}


@dataclass(frozen=True)
class Losses:
    turns: PastTurns
    store: SnapshotStore
    costs: CostModel

    def of_gone_state(self, past: PastTurn) -> Cause:
        """No slot or snapshot held the text."""
        if past.fate in ("save", "save_no_room"):
            return Cause("eviction", _FATES[past.fate], self._more_room(past))
        if past.fate == "save_failed":
            return Cause("eviction", _FATES[past.fate], "see the log's `a snapshot was not saved`")
        if past.fate:
            return Cause("eviction", _FATES[past.fate])
        if past.slot not in past.slot.replica.slots:
            return Cause("eviction", "the server was restarted before its state had been saved")
        if not self.costs.capabilities.snapshots:
            return Cause("eviction", "its state was evicted, and this model has no snapshots")
        return Cause("eviction", "its state had been overwritten, and no snapshot was left")

    def of_held_state(self, job: Job, plan: Plan, held: Held, reused: float) -> Cause:
        """`held` had the text. `reused` is the part of what the plan counted on that the server gave."""
        holder, past = held
        capabilities = self.costs.capabilities
        shared = holder.shared_with(job.content)
        resume = capabilities.live if holder is plan.displaced else capabilities.saved
        possible = holder.reusable_for(job.content, resume).length
        gaps = {
            "server": plan.start.length * (1 - reused),
            "placement": possible - plan.start.length,
            "resume": shared - max(possible, plan.start.length),
        }
        match max(gaps, key=gaps.__getitem__):
            case "server":
                return Cause("server", "the server did not reuse what the slot held")
            case "placement":
                return Cause("placement", "waiting for its slot, or restoring it, was expected to take longer")
        cause = Cause("server", "this model can't resume at any token, and had no resume point near the change")
        if past and resume is Resume.CHECKPOINTS and (count := _checkpoints_needed(past, plan.start.length, shared)):
            flag = {"args": ["--ctx-checkpoints", count + SPARE_CHECKPOINTS]}
            if count >= capabilities.max_checkpoints:
                return cause._replace(remedy=f"add to the model's {to_paste(flag)}")
        return cause

    def _more_room(self, past: PastTurn) -> str:
        """Enough for it, and for each later state that may have been dropped as well."""
        later = itertools.takewhile(lambda other: other is not past, self.turns)
        saved = [past, *(other for other in later if other.fate in ("save", "save_no_room"))]
        needed = sum(self.costs.snapshot_bytes(one.content) for one in saved)
        tier, limit, room = self.store.last_tier()
        limit += needed
        if room < needed:
            return f"free some space in {'`state_dir`' if self.store.has_disk else 'the runtime folder'}"
        size = f"{math.ceil(limit / MB)}MB" if limit < 1024 * MB else f"{math.ceil(limit / MB / 1024)}GB"
        return f"set {to_paste({'cache': {tier: size}})}"


def _checkpoints_needed(past: PastTurn, start: int, shared: int) -> int:
    """To have kept one that saves half of the text from `start` to `shared`. 0 if none such was dropped."""
    useful = [at for at, point in enumerate(past.dropped) if (start + shared) / 2 <= point.length <= shared]
    return len(past.dropped) - useful[-1] + len(past.content.checkpoints) if useful else 0
