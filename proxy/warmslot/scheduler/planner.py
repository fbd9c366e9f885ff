"""Pricing the ways to place one job, in seconds."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from warmslot.llamacpp.capabilities import Feature
from warmslot.plugin import SlotOption
from warmslot.scheduler.cost_model import CostModel
from warmslot.scheduler.prefix import CachedPrefix, PrefixIndex, shiftable_length
from warmslot.scheduler.state import Job, Phase, Plan, Replica, Slot, Snapshot

NEIGHBOURS = 3
FEW_TOKENS = 8
"""Fewer than this are not worth a save, a restore or a wait."""
SLOWDOWN = 0.5
"""What each other running request adds to a request's time, and loses to it."""
MAX_AGE = 1e6
SHIFT_LENIENCY = 0.75
"""The server measures runs in tokens and we in bytes, and a run that we miss costs more than one that it does."""
QUESTION_TOKENS = 256
EXCHANGE_TOKENS = 1024
"""A short question about a picture may take the place of the last one and its answer, at no cost."""


def is_hinted(slot: Slot, job: Job) -> bool:
    return job.hint is not None and (slot.hint, slot.scope) == (job.hint, job.content.scope)


@dataclass(slots=True)
class Planner:
    job: Job
    now: float
    costs: CostModel
    snapshots: PrefixIndex[Snapshot]

    home: Replica | None = None
    """The server whose own cache has the job's pictures."""

    def best(self, targets: Iterable[Slot], holders: Iterable[Slot]) -> Plan:
        """The cheapest plan on one of the idle `targets`. Idle `holders` may be copied."""
        sources = list(self._sources(holders))
        return min((plan for slot in targets for plan in self._plans(slot, sources)), key=lambda p: p.cost)

    def continuation(self, slot: Slot) -> Plan | None:
        """The plan that only adds to what an idle slot holds, if it costs no more than any plan must."""
        held, wanted = slot.content, self.job.content
        if self.job.no_cache or not held or not wanted.text.startswith(held.text):
            return None
        if any(shared > len(held.text) for shared, _ in self.snapshots.nearest(wanted, 1)):
            return None
        plan = self._priced(slot, held.tokens, None)
        least = max(wanted.tokens - held.tokens, 0) * self.costs.prefill.value + self._crowding(slot.replica, None)
        return plan if plan.cost <= least + 1e-9 else None

    def after_waiting(self, slot: Slot) -> Plan:
        """The plan that takes what a busy slot holds, once it can be had."""
        holder = slot.job
        assert holder
        plan = self._priced(slot, self._reusable(slot.content, live=True), None, ignoring=holder)
        if holder.phase is Phase.PREFILL:
            plan.cost += self._prefill_left(holder)
        if holder.phase is not Phase.RELEASING and not self.can_share(holder):
            plan.cost += self._decode_left(holder)
        return plan

    def can_share(self, holder: Job) -> bool:
        """Whether a job could pause after its prompt, so that the prompt is saved for others."""
        capabilities = self.costs.capabilities
        can_pause = capabilities.has(Feature.PROGRESS) and holder.phase is Phase.PREFILL
        return capabilities.snapshots and capabilities.rewinds and can_pause

    def _sources(self, holders: Iterable[Slot]) -> Iterator[tuple[int, Snapshot | Slot]]:
        if not self.costs.capabilities.snapshots:
            return
        saved = [snapshot for _, snapshot in self.snapshots.nearest(self.job.content, NEIGHBOURS)]
        groups: tuple[Iterable[Snapshot | Slot], ...] = (saved, holders)
        for group in groups:
            found = [(self._reusable(source.content, live=False), source) for source in group]
            if found:
                yield max(found, key=lambda pair: pair[0])

    def _plans(self, slot: Slot, sources: list[tuple[int, Snapshot | Slot]]) -> Iterator[Plan]:
        in_place = self._reusable(slot.content, live=True)
        yield self._priced(slot, in_place, None)
        for reused, source in sources:
            if source is not slot and reused >= in_place + FEW_TOKENS:
                yield self._priced(slot, reused, source)

    def _reusable(self, held: CachedPrefix | None, *, live: bool) -> int:
        if held is None or self.job.no_cache:
            return 0
        shared = held.shared_with(self.job.content)
        if self.job.shift_tokens and held.scope == self.job.content.scope:
            chunk = math.ceil(SHIFT_LENIENCY * self.job.shift_tokens * len(held.text) / max(held.tokens, 1))
            shared = shiftable_length(held.text, self.job.content.text, max(chunk, 1))
        # A live slot has checkpoints to rewind to, which a snapshot lacks. They are in its own conversation.
        rewinds = self.costs.capabilities.rewinds or (
            live and held.conversation_key == self.job.content.conversation_key
        )
        return held.tokens_in(shared) if rewinds or shared == len(held.text) else 0

    def _priced(self, slot: Slot, reused: int, source: Snapshot | Slot | None, ignoring: Job | None = None) -> Plan:
        costs, held, replica = self.costs, slot.content, slot.replica
        plan = Plan(slot=slot, cost=0.0, reused=reused, source=source, displaced=held)
        evicted = held.tokens - (0 if source else reused) if held else 0
        recovery = evicted * costs.prefill.value
        if self.job.content.media_tokens or (held and held.media_tokens):
            lost = self._price_pictures(plan)
            keeps_pictures = held and held.media_tokens and not lost
            is_spent = (
                keeps_pictures and evicted <= EXCHANGE_TOKENS and self.job.content.tokens - reused <= QUESTION_TOKENS
            )
            recovery = 0.0 if is_spent else recovery + lost * costs.encode.value
        if held and costs.capabilities.snapshots and evicted >= min(FEW_TOKENS, held.tokens):
            # A save stalls every slot of its server.
            saving = costs.save_seconds(held.tokens) * (1 + replica.running)
            already_saved = self.snapshots.covers(held, exactly=not costs.capabilities.rewinds)
            plan.save = not already_saved and (2 * evicted >= held.tokens or saving < recovery)
            plan.cost += saving if plan.save else 0.0
            if plan.save or already_saved:
                recovery = min(recovery, costs.restore_seconds(held.tokens))
        if source and source.content:
            plan.cost += costs.restore_seconds(source.content.tokens) * (1 + replica.running)
            if isinstance(source, Slot):
                plan.cost += costs.save_seconds(source.content.tokens) * (1 + source.replica.running)
        plan.cost += self._crowding(replica, ignoring)
        option = SlotOption(
            replica=replica.number,
            slot=slot.id,
            prompt_tokens=max(self.job.content.tokens, reused),
            reused_tokens=reused,
            evicted_tokens=evicted,
            evicted_age=min(self.now - slot.last_used, MAX_AGE),
            recovery_seconds=0.0 if is_hinted(slot, self.job) else recovery,
            seconds_per_token=costs.prefill.value,
        )
        plan.cost += self.job.score(option)
        return plan

    def _price_pictures(self, plan: Plan) -> int:
        """Add the encoding that the plan needs. Returns how many pictures it overwrites."""
        held, wanted = plan.displaced, self.job.content
        basis = plan.source.content if plan.source else held
        shared = basis.shared_with(wanted) if basis and plan.reused else 0
        plan.pictures = 0 if plan.slot.replica is self.home else wanted.pictures_from(shared)
        plan.cost += plan.pictures * self.costs.encode.value
        return held.pictures_from(0 if plan.source else shared) if held else 0

    def _prefill_left(self, job: Job) -> float:
        return job.unevaluated * self.costs.prefill.value + job.unencoded * self.costs.encode.value

    def _crowding(self, replica: Replica, ignoring: Job | None) -> float:
        if not replica.jobs:
            return 0.0
        others = [job for job in replica.jobs if job is not ignoring and job.phase is not Phase.RELEASING]
        backlog = sum(self._prefill_left(job) for job in others if job.phase is Phase.PREFILL)
        return backlog + SLOWDOWN * len(others) * self._decode_left(self.job)

    def _decode_left(self, job: Job) -> float:
        # The longer a reply has run, the longer it is likely to go on.
        likely = max(self.costs.reply.value - job.generated, job.generated / 2)
        return max(min(likely, job.max_tokens - job.generated), 1) * self.costs.decode.value
