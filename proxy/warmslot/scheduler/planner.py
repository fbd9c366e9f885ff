"""Pricing the ways to place one job, in seconds."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from warmslot.cache.snapshot import Snapshot
from warmslot.llamacpp.capabilities import Resume
from warmslot.plugin import SlotOption
from warmslot.prefix.prefix import START, Point, Prefix, shiftable_length
from warmslot.scheduler.cost_model import CostModel
from warmslot.scheduler.state import Job, Phase, Plan, Replica, Slot

NEIGHBOURS = 3
FEW_TOKENS = 8
"""Fewer than this are not worth a save, a restore or a wait."""
SLOWDOWN = 0.5
"""What each other running request adds to a request's time, and loses to it."""
PATIENCE = 2.0
"""A job stops waiting for a busy slot after this many times what its best other plan would cost."""
MAX_AGE = 1e6
STEP_SECONDS = 0.5
"""A long prefill stops this often, to let other requests in."""
SHIFT_LENIENCY = 0.75
"""The server measures runs in tokens and we in bytes, and a run that we miss costs more than one that it does."""
QUESTION_TOKENS = 256
EXCHANGE_TOKENS = 1024
"""A short question about an image may take the place of the last one and its answer, at no cost."""


def is_hinted(slot: Slot, job: Job) -> bool:
    return job.hint is not None and (slot.hint, slot.scope) == (job.hint, job.content.scope)


@dataclass
class Planner:
    job: Job
    now: float
    costs: CostModel

    def in_place(self, slot: Slot) -> Plan:
        """The plan that starts from what the slot holds. If it is busy, from what it will hold."""
        return self._priced(slot, self._start_from(slot.content, self.costs.capabilities.live), None)

    def can_share(self, holder: Job) -> bool:
        """Whether a running job could stop after its prefill, so that its prompt is saved for others."""
        return False

    def prefers_waiting(self, plan: Plan, holders: Iterable[Slot]) -> bool:
        """Whether one of the `holders` that is busy is worth waiting for. If so, its job is told."""
        job = self.job
        is_impatient = self.now - max(job.arrived, job.patient_since) > PATIENCE * plan.cost
        for slot in holders:
            if not (holder := slot.job):
                continue
            is_encoding = self._encodes_for_us(holder, plan)
            # An earlier job's prefill is always worth its wait: the rates may not have been measured yet.
            is_free = is_encoding or (self.can_share(holder) and holder.arrived <= job.arrived)
            if is_encoding or ((is_free or not is_impatient) and self._gains_by_waiting(slot, holder, plan)):
                holder.awaited |= self.can_share(holder)
                job.patient_since = self.now if is_free else job.patient_since
                return True
        return False

    def _gains_by_waiting(self, slot: Slot, holder: Job, plan: Plan) -> bool:
        later = self.in_place(slot)
        if holder.phase is Phase.PREFILL:
            later.cost += self._prefill_left(holder)
        if holder.phase is not Phase.RELEASING and not self.can_share(holder):
            later.cost += self._decode_left(holder)
        return later.reused >= plan.reused + FEW_TOKENS and later.cost < plan.cost

    def _encodes_for_us(self, holder: Job, plan: Plan) -> bool:
        """Whether an earlier job will soon hand over an image that `plan` would encode again."""
        job = self.job
        is_long_reply = holder.phase is Phase.DECODE and holder.max_tokens > FEW_TOKENS
        if is_long_reply or holder.arrived > job.arrived or job.no_cache:
            return False
        return job.content.images_from(holder.content.shared_with(job.content)) < plan.images

    def _start_from(self, held: Prefix | None, resume: Resume) -> Point:
        if held is None or self.job.no_cache:
            return START
        if self.job.shift_tokens and held.scope in self.job.content.scopes:
            chunk = math.ceil(SHIFT_LENIENCY * self.job.shift_tokens * len(held.text) / max(held.tokens, 1))
            length = shiftable_length(held.text, self.job.content.text, max(chunk, 1))
            return Point(length, held.tokens_in(length))
        return held.reusable_for(self.job.content, resume)

    def _priced(self, slot: Slot, start: Point, source: Snapshot | Slot | None) -> Plan:
        job, held = self.job, slot.content
        # Plans are compared on the prompt's own scale. By its holder's, a prefix that is followed by text of many
        # tokens a byte, such as JSON, would seem longer than a prefix that really is.
        plan = Plan(slot=slot, start=start, reused=job.content.tokens_in(start.length), source=source, displaced=held)
        evicted = held.tokens - (0 if source else start.tokens) if held else 0
        recovery = evicted * self.costs.prefill.value
        if job.content.media_tokens or (held and held.media_tokens):
            lost = self._price_images(plan)
            keeps_images = held and held.media_tokens and not lost
            is_spent = (
                keeps_images and evicted <= EXCHANGE_TOKENS and job.content.tokens - plan.reused <= QUESTION_TOKENS
            )
            recovery = 0.0 if is_spent else recovery + lost * self.costs.encode.value
        recovery = self._price_snapshots(plan, evicted, recovery)
        option = SlotOption(
            replica=slot.replica.number,
            slot=slot.id,
            prompt_tokens=max(job.content.tokens, plan.reused),
            reused_tokens=plan.reused,
            evicted_tokens=evicted,
            evicted_age=min(self.now - slot.last_used, MAX_AGE),
            recovery_seconds=0.0 if is_hinted(slot, job) else recovery,
            seconds_per_token=self.costs.prefill.value,
        )
        plan.cost += self._contention(slot) + job.score(option)
        return plan

    def _price_snapshots(self, plan: Plan, evicted: int, recovery: float) -> float:
        """Add the saves and the restore that the plan needs. Returns what is then left of `recovery`."""
        return recovery

    def _price_images(self, plan: Plan) -> int:
        """Add the encoding that the plan needs. Returns how many images it evicts."""
        held, shared = plan.displaced, plan.start.length
        plan.images = self._images_to_encode(plan.slot.replica, shared)
        plan.cost += plan.images * self.costs.encode.value
        return held.images_from(0 if plan.source else shared) if held else 0

    def _images_to_encode(self, replica: Replica, shared: int) -> int:
        return self.job.content.images_from(shared)

    def _contention(self, slot: Slot) -> float:
        """What it costs to run beside the jobs of the server's other slots."""
        others = [job for job in slot.replica.jobs if job is not slot.job and job.phase is not Phase.RELEASING]
        prefills = [(self._prefill_left(job), job.yields) for job in others if job.phase is Phase.PREFILL]
        backlog = sum(min(left, STEP_SECONDS) if yields else left for left, yields in prefills)
        return backlog + SLOWDOWN * len(others) * self._decode_left(self.job)

    def _prefill_left(self, job: Job) -> float:
        return job.unevaluated * self.costs.prefill.value + job.unencoded * self.costs.encode.value

    def _decode_left(self, job: Job) -> float:
        # The longer a reply has run, the longer it is likely to go on.
        likely = max(self.costs.reply.value - job.generated, job.generated / 2)
        return max(min(likely, job.max_tokens - job.generated), 1) * self.costs.decode.value
