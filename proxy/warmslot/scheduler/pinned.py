"""Placement where snapshots work: Warmslot chooses each slot, saves what it evicts, and restores what it needs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from warmslot.llamacpp.capabilities import Feature
from warmslot.scheduler.cost_model import CostModel
from warmslot.scheduler.planner import FEW_TOKENS, NEIGHBOURS, Planner
from warmslot.scheduler.prefix import CachedPrefix, PrefixIndex
from warmslot.scheduler.queue import Scheduler
from warmslot.scheduler.state import Job, Phase, Plan, Slot, Snapshot


class PinnedScheduler(Scheduler):
    def __init__(self, costs: CostModel, snapshots: PrefixIndex[Snapshot]) -> None:
        super().__init__(costs)
        self._snapshots = snapshots

    def nearest(self, content: CachedPrefix) -> list[tuple[int, CachedPrefix]]:
        saved = [(shared, snapshot.content) for shared, snapshot in self._snapshots.nearest(content, 1)]
        return [*super().nearest(content), *saved]

    def _plan(self, job: Job, now: float, targets: list[Slot], holders: list[Slot]) -> Plan | None:
        planner = PinnedPlanner(job, now, self.costs, self._snapshots)
        plan = planner.best(targets, [slot for slot in holders if not slot.job])
        return None if planner.prefers_waiting(plan, holders) else plan


@dataclass
class PinnedPlanner(Planner):
    snapshots: PrefixIndex[Snapshot]

    def best(self, targets: Iterable[Slot], holders: Iterable[Slot]) -> Plan:
        """The cheapest plan on one of the idle `targets`. Idle `holders` may be copied."""
        sources = list(self._sources(holders))
        return min((plan for slot in targets for plan in self._plans(slot, sources)), key=_merit)

    def can_share(self, holder: Job) -> bool:
        capabilities = self.costs.capabilities
        return capabilities.rewinds and capabilities.has(Feature.PROGRESS) and holder.phase is Phase.PREFILL

    def _sources(self, holders: Iterable[Slot]) -> Iterator[tuple[int, Snapshot | Slot]]:
        saved = [snapshot for _, snapshot in self.snapshots.nearest(self.job.content, NEIGHBOURS)]
        groups: tuple[Iterable[Snapshot | Slot], ...] = (saved, holders)
        for group in groups:
            if found := [(self._reusable(source.content, live=False), source) for source in group]:
                yield max(found, key=lambda pair: pair[0])

    def _plans(self, slot: Slot, sources: list[tuple[int, Snapshot | Slot]]) -> Iterator[Plan]:
        yield (in_place := self.in_place(slot))
        for reused, source in sources:
            if source is not slot and reused >= in_place.reused + FEW_TOKENS:
                yield self._priced(Plan(slot=slot, reused=reused, source=source, displaced=slot.content))

    def _price_snapshots(self, plan: Plan, evicted: int, recovery: float) -> float:
        # A save or a restore stalls every running request of its server.
        costs, held, source = self.costs, plan.displaced, plan.source
        stalled = 1 + plan.slot.replica.running
        if source and source.content:
            plan.cost += costs.restore_seconds(source.content.tokens) * stalled
            if isinstance(source, Slot):
                plan.cost += costs.save_seconds(source.content.tokens) * (1 + source.replica.running)
        if not held or evicted < min(FEW_TOKENS, held.tokens):
            return recovery
        saving = costs.save_seconds(held.tokens) * stalled
        is_saved = self.snapshots.covers(held, exactly=not costs.capabilities.rewinds)
        plan.save = not is_saved and (2 * evicted >= held.tokens or saving < recovery)
        plan.cost += saving if plan.save else 0.0
        return min(recovery, costs.restore_seconds(held.tokens)) if plan.save or is_saved else recovery


def _merit(plan: Plan) -> tuple[float, int]:
    """With the `affinity` plugin off, reuse has no price, and only settles ties."""
    return plan.cost, -plan.reused
