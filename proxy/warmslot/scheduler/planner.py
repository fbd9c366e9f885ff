"""Pricing the ways to place one job, in seconds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from warmslot.cache.catalog import Catalog
from warmslot.cache.snapshot import Snapshot
from warmslot.llamacpp.capabilities import Resume
from warmslot.plugin import SlotOption
from warmslot.prefix.prefix import START, Point, Prefix, shiftable_length
from warmslot.scheduler.cost_model import CostModel
from warmslot.scheduler.state import Grant, Job, Plan, Slot

FEW_TOKENS = 8
"""Fewer than this are not worth a save, a restore or a wait."""
SHORT_TOKENS = 64
"""A longer conversation is saved whatever the rates say: a wrong rate would lose it, and never be corrected."""
SLOWDOWN = 0.5
"""What each other running request adds to a request's time, and loses to it."""
MAX_AGE = 1e6
STEP_SECONDS = 0.5
"""A long prefill stops this often, to let other requests in."""
SHIFT_LENIENCY = 0.75
"""The server measures runs in tokens and we in bytes, and a run that we miss costs more than one that it does."""
SLACK_MARGIN = 0.95
"""Tokens are estimated from bytes, and a rewind that just fails may cost the whole prompt."""
QUESTION_TOKENS = 256
EXCHANGE_TOKENS = 1024
"""A short question about an image may take the place of the last one and its answer, at no cost."""
BRANCH_TOKENS = 48
"""A resume point must be this far beyond the one before it."""
BRANCH_RETURN = 2
"""A resume point's first use must save this many times what making it costs."""
UNMEASURED_RESTORE_SHARE = 0.25
"""Until both are measured, a restore is taken to cost at most this share of the prefill that it spares."""


class Source(NamedTuple):
    """A state that could be restored for the job."""

    holder: Snapshot | Slot
    content: Prefix
    start: Point

    fetch_seconds: float
    """Until there is a file to restore. Another slot has to be saved first."""


@dataclass
class Planner:
    job: Job
    now: float
    costs: CostModel
    catalog: Catalog

    def best(self, targets: Sequence[Slot], holders: Sequence[Slot]) -> Plan:
        """The cheapest plan on one of the idle `targets`. Those of the `holders` that are idle may be copied."""
        sources = self._sources(holders)
        plans = (plan for slot in targets for plan in self._plans(slot, sources))
        # With the `affinity` plugin off, reuse has no price, and only settles ties.
        return min(plans, key=lambda plan: (plan.cost, -plan.reused))

    def in_place(self, slot: Slot) -> Plan:
        """The plan that starts from what the slot holds. If it is busy, from what it will hold."""
        start = self.start_from(slot.content, self.costs.capabilities.live)
        return self._priced(slot, max(start, self._within_slack(slot)), None)

    def _within_slack(self, slot: Slot) -> Point:
        """Where the prompt parts from the slot's text, if a sliding window can still go back that far."""
        held = slot.content
        if not (held and held.slack) or self.job.no_cache:
            return START
        capabilities = self.costs.capabilities
        room = capabilities.window_slack
        if slot.replica.kv_capacity:
            # In a unified KV cache, each other slot keeps its own window, and takes the cells that have left ours.
            others = [other for other in slot.replica.slots if other is not slot]
            if any(other.grant or other.last_used > slot.last_used for other in others):
                return START
            room -= capabilities.window * sum(other.content is not None for other in others)
        parting = held.reusable_for(self.job.content, Resume.ANYWHERE)
        return parting if held.tokens - parting.tokens <= SLACK_MARGIN * min(held.slack, room) else START

    def start_from(self, held: Prefix | None, resume: Resume) -> Point:
        job = self.job
        if held is None or job.no_cache:
            return START
        if job.shift_tokens and held.scope in job.content.scopes:
            run_bytes = math.ceil(SHIFT_LENIENCY * job.shift_tokens * len(held.text) / max(held.tokens, 1))
            length = shiftable_length(held.text, job.content.text, max(run_bytes, 1))
            return Point(length, held.tokens_in(length))
        return held.reusable_for(job.content, resume)

    def branches(self, plan: Plan, shared: int) -> Iterator[int]:
        """Where to make resume points: where prompts are likely to part, and where this one does from a known one."""
        job = self.job
        parting = min(shared, job.content.history_length)
        reached = plan.reused
        for length in sorted({*job.preamble, job.rewritten_from, parting}):
            if self.is_worth_a_branch(length, reached):
                reached = job.content.tokens_in(length)
                yield length

    def is_worth_a_branch(self, length: int, reached: int) -> bool:
        """Whether to save a resume point at `length` bytes, when there is one at `reached` tokens."""
        content = self.job.content
        tokens = content.tokens_in(length)
        if tokens - reached < BRANCH_TOKENS:
            return False
        gain = (tokens - reached) * self.costs.prefill.value
        if not reached:
            images = content.images_from(0) - content.images_from(length)
            gain += images * self.costs.encode.value
        return gain > BRANCH_RETURN * self.costs.save_seconds(Prefix("", b"", tokens))

    def prefill_left(self, grant: Grant) -> float:
        return grant.unevaluated * self.costs.prefill.value + grant.unencoded * self.costs.encode.value

    def decode_left(self, job: Job, generated: int) -> float:
        # The longer a reply has run, the longer it is likely to go on.
        likely = max(self.costs.reply.value - generated, generated / 2)
        tokens = min(likely, job.max_tokens - generated)
        return max(tokens, 1) * self.costs.decode.value

    def _sources(self, holders: Sequence[Slot]) -> list[Source]:
        """The best snapshot, and the best idle slot to copy."""
        costs = self.costs
        if not costs.capabilities.snapshots:
            return []
        saved = [
            self._source(match.snapshot, match.snapshot.content, match.fetch_seconds)
            for match in self.catalog.match(self.job.content, costs.capabilities.saved)
        ]
        live = [
            self._source(slot, slot.content, costs.save_seconds(slot.content) * _stalled(slot))
            for slot in holders
            if slot.content and not slot.grant
        ]
        return [max(group, key=lambda source: source.start.length) for group in (saved, live) if group]

    def _source(self, holder: Snapshot | Slot, content: Prefix, fetch_seconds: float) -> Source:
        return Source(holder, content, self.start_from(content, self.costs.capabilities.saved), fetch_seconds)

    def _plans(self, slot: Slot, sources: list[Source]) -> Iterator[Plan]:
        in_place = self.in_place(slot)
        yield in_place
        for source in sources:
            gain = self.job.content.tokens_in(source.start.length) - in_place.reused
            if source.holder is not slot and gain >= FEW_TOKENS:
                yield self._priced(slot, source.start, source)

    def _priced(self, slot: Slot, start: Point, source: Source | None) -> Plan:
        job = self.job
        # Plans are compared on the prompt's own scale. By its holder's, a prefix that is followed by text of many
        # tokens a byte, such as JSON, would seem longer than a prefix that really is.
        plan = Plan(slot=slot, displaced=slot.content, start=start, reused=job.content.tokens_in(start.length))
        plan.images = job.content.images_from(start.length)
        plan.cost = plan.images * self.costs.encode.value + self._contention(plan)
        if source:
            plan.source = source.holder
            plan.cost += self._seconds_to_restore(source, slot)
        recovery = self._price_eviction(plan)
        option = SlotOption(
            replica=slot.replica.number,
            slot=slot.id,
            prompt_tokens=max(job.content.tokens, plan.reused),
            reused_tokens=plan.reused,
            evicted_age=min(self.now - slot.last_used, MAX_AGE),
            recovery_seconds=0.0 if is_hinted(slot, job) else recovery,
            seconds_per_token=self.costs.prefill.value,
        )
        plan.cost += job.score(option)
        return plan

    def _seconds_to_restore(self, source: Source, slot: Slot) -> float:
        """A snapshot that is mostly of use is not passed over for a guess, or its rate would never be measured."""
        costs = self.costs
        seconds = source.fetch_seconds + costs.restore_seconds(source.content) * _stalled(slot)
        is_good = isinstance(source.holder, Snapshot) and 2 * source.start.tokens >= source.content.tokens
        if is_good and not costs.can_price_restores:
            return min(seconds, UNMEASURED_RESTORE_SHARE * source.start.tokens * costs.prefill.value)
        return seconds

    def _price_eviction(self, plan: Plan) -> float:
        """Decide whether to save what the plan displaces. Returns how long its conversation would wait for it."""
        costs = self.costs
        held = plan.displaced
        if not held or held.is_disposable:
            return 0.0
        kept = START if plan.source else plan.start
        evicted = held.tokens - kept.tokens
        recovery = self._seconds_to_evaluate_again(plan, held, kept)
        if not costs.capabilities.snapshots or evicted < min(FEW_TOKENS, held.tokens):
            return recovery
        if not snapshot_of(held, self.catalog, costs):
            if not plan.source and self.job.content.continues(held):
                return 0.0  # Only its last reply is lost, which this very request rewrites.
            saving = costs.save_seconds(held) * _stalled(plan.slot)
            keeps_most = 2 * evicted < held.tokens
            is_short = held.tokens < SHORT_TOKENS and costs.prefill.is_measured
            if (keeps_most and saving >= recovery) or (is_short and saving + costs.restore_seconds(held) >= recovery):
                plan.skips_save = True
                return recovery
            plan.save = True
            plan.cost += saving
        return min(recovery, costs.restore_seconds(held))

    def _seconds_to_evaluate_again(self, plan: Plan, held: Prefix, kept: Point) -> float:
        tokens = held.tokens - kept.tokens
        images = held.images_from(kept.length)
        keeps_its_images = held.media_tokens and not images
        is_question = self.job.content.tokens - plan.reused <= QUESTION_TOKENS
        if keeps_its_images and is_question and tokens <= EXCHANGE_TOKENS:
            return 0.0
        return tokens * self.costs.prefill.value + images * self.costs.encode.value

    def _contention(self, plan: Plan) -> float:
        """What it costs to run beside the jobs of the server's other slots."""
        slot = plan.slot
        own_seconds = (self.job.content.tokens - plan.reused) * self.costs.prefill.value
        others = [grant for grant in slot.replica.running if grant is not slot.grant]
        seconds = SLOWDOWN * len(others) * self.decode_left(self.job, 0)
        for grant in others:
            if grant.is_prefilling:
                # Two prefills that go in steps take turns, so each waits about as long as it works.
                longest_wait = max(STEP_SECONDS, own_seconds) if grant.job.can_step else math.inf
                seconds += min(self.prefill_left(grant), longest_wait)
        return seconds


def snapshot_of(content: Prefix, catalog: Catalog, costs: CostModel) -> Snapshot | None:
    """One that makes saving `content` needless. A longer one will do only if the model can go back in it."""
    return catalog.covering(content, exactly=not costs.capabilities.rewinds)


def is_hinted(slot: Slot, job: Job) -> bool:
    return job.hint is not None and slot.hint == job.hint and slot.scope == job.content.scope


def _stalled(slot: Slot) -> int:
    """How many requests wait for a save or a restore: it stalls all that run on the slot's server."""
    return 1 + len(slot.replica.running)
