"""Placement: Warmslot chooses each slot. With snapshots, it saves what it evicts, and restores what it needs."""

import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from warmslot.cache.catalog import Catalog
from warmslot.cache.snapshot import Snapshot
from warmslot.llamacpp.capabilities import Feature
from warmslot.prefix.prefix import Point, Prefix
from warmslot.scheduler.cost_model import CostModel
from warmslot.scheduler.planner import FEW_TOKENS, Planner
from warmslot.scheduler.queue import Scheduler
from warmslot.scheduler.state import Job, Phase, Plan, Slot

BRANCH_TOKENS = 48
"""A resume point must be this far beyond the one before it."""
BRANCH_RETURN = 2
"""Its first use must save this many times what making it costs."""


class PinnedScheduler(Scheduler):
    def __init__(self, costs: CostModel, snapshots: Catalog) -> None:
        super().__init__(costs)
        self._snapshots = snapshots

    def nearest(self, content: Prefix) -> list[tuple[int, Prefix]]:
        return [*super().nearest(content), *self._snapshots.nearest(content, 1)]

    def saved_length(self, content: Prefix) -> int:
        planner = PinnedPlanner(Job(content=content), 0, self.costs, self._snapshots)
        return max((start.length for start, _ in planner.sources(())), default=0)

    def _plan(self, job: Job, now: float, targets: list[Slot], holders: list[Slot]) -> Plan | None:
        planner = PinnedPlanner(job, now, self.costs, self._snapshots)
        plan = planner.best(targets, [slot for slot in holders if not slot.job])
        if planner.awaits_branch(plan, holders) or planner.prefers_waiting(plan, holders):
            return None
        if job.can_cut and not self.costs.capabilities.rewinds:
            shared, known = max(self.nearest(job.content), key=lambda pair: pair[0], default=(0, job.content))
            plan.is_own_branch = known.conversation_key == job.content.conversation_key
            job.branches = sorted({*job.branches, *planner.branches(plan, shared)})
        return plan


@dataclass
class PinnedPlanner(Planner):
    snapshots: Catalog

    def best(self, targets: Iterable[Slot], holders: Iterable[Slot]) -> Plan:
        """The cheapest plan on one of the idle `targets`. Idle `holders` may be copied."""
        sources = list(self.sources(holders))
        plans = (plan for slot in targets for plan in self._plans(slot, sources))
        # With the `affinity` plugin off, reuse has no price, and only settles ties.
        return min(plans, key=lambda plan: (plan.cost, -plan.reused))

    def sources(self, holders: Iterable[Slot]) -> Iterator[tuple[Point, Snapshot | Slot]]:
        """The best snapshot, and the best of the `holders` to copy, each with the point that it resumes from."""
        if not self.costs.capabilities.snapshots:
            return
        matches = self.snapshots.match(self.job.content, self.costs.capabilities.saved)
        groups: tuple[Iterable[Snapshot | Slot], ...] = [match.snapshot for match in matches], holders
        for group in groups:
            if found := [(self._start_from(one.content, self.costs.capabilities.saved), one) for one in group]:
                yield max(found, key=lambda pair: pair[0].length)

    def branches(self, plan: Plan, shared: int) -> Iterator[int]:
        """Where to make resume points: where prompts are likely to part, and where this one does from a known one."""
        content, last = self.job.content, plan.reused
        for length in sorted({*self.job.preamble, self.job.rewritten_from, min(shared, content.history_length)}):
            if self._is_worth_a_branch(content, last, length):
                last = content.tokens_in(length)
                yield length

    def awaits_branch(self, plan: Plan, holders: Iterable[Slot]) -> bool:
        """Whether a running prefill will leave a resume point for this job. It is asked for one, if there is time."""
        content = self.job.content
        for holder in () if self.job.no_cache else (slot.job for slot in holders if slot.job):
            shared = min(holder.content.shared_with(content), content.history_length, holder.content.history_length)
            coming = max((content.tokens_in(length) for length in holder.branches if length <= shared), default=0)
            can_stop = holder.can_cut and holder.phase is Phase.PREFILL and shared > holder.sent
            if can_stop and self._is_worth_a_branch(content, max(coming, plan.reused), shared):
                bisect.insort(holder.branches, shared)
            elif coming < plan.reused + BRANCH_TOKENS:
                continue
            self.job.patient_since = self.now
            return True
        return False

    def can_share(self, holder: Job) -> bool:
        capabilities = self.costs.capabilities
        can_stop = capabilities.has(Feature.PROGRESS) and holder.phase is Phase.PREFILL
        return capabilities.snapshots and capabilities.rewinds and can_stop

    def _is_worth_a_branch(self, content: Prefix, reached: int, length: int) -> bool:
        tokens, costs = content.tokens_in(length), self.costs
        images = content.images_from(0) - content.images_from(length) if tokens - reached > FEW_TOKENS else 0
        gain = (tokens - reached) * costs.prefill.value + (images * costs.encode.value if not reached else 0)
        is_far = tokens - reached >= BRANCH_TOKENS
        return is_far and gain > BRANCH_RETURN * costs.save_seconds(Prefix("", b"", tokens))

    def _plans(self, slot: Slot, sources: list[tuple[Point, Snapshot | Slot]]) -> Iterator[Plan]:
        yield (in_place := self.in_place(slot))
        for start, source in sources:
            if source is not slot and self.job.content.tokens_in(start.length) >= in_place.reused + FEW_TOKENS:
                yield self._priced(slot, start, source)

    def _price_snapshots(self, plan: Plan, evicted: int, recovery: float) -> float:
        # A save or a restore stalls every running request of its server.
        costs, held, source = self.costs, plan.displaced, plan.source
        stalled = 1 + plan.slot.replica.running
        if source and source.content:
            plan.cost += costs.restore_seconds(source.content) * stalled
            if isinstance(source, Slot):
                plan.cost += costs.save_seconds(source.content) * (1 + source.replica.running)
        if not held or not costs.capabilities.snapshots or evicted < min(FEW_TOKENS, held.tokens):
            return recovery
        if not self.snapshots.covering(held, exactly=not costs.capabilities.rewinds):
            if self.job.content.continues(held) and not source:
                return 0.0  # Only its last reply is lost, which this very request rewrites.
            saving = costs.save_seconds(held) * stalled
            plan.save = 2 * evicted >= held.tokens or saving < recovery
            if not plan.save:
                plan.skips_save = True
                return recovery
            plan.cost += saving
        return min(recovery, costs.restore_seconds(held))
