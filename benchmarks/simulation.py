"""The real scheduler, the affinity plugin and a snapshot index, driven by simulated traffic and no servers."""

import random
import statistics
import time
import tracemalloc
from collections import deque
from dataclasses import dataclass, replace
from typing import cast

from benchmarks.tables import markdown
from warmslot.bench.prose import paragraphs
from warmslot.cache.catalog import Catalog
from warmslot.cache.snapshot import Snapshot
from warmslot.llamacpp.capabilities import Capabilities
from warmslot.plugin import Storage
from warmslot.prefix.prefix import Prefix
from warmslot.scheduler.cost_model import CostModel
from warmslot.scheduler.queue import Refusal, Scheduler
from warmslot.scheduler.state import Grant, Job, Slot, State
from warmslot_plugins.affinity import Affinity, AffinitySettings

SLOTS_A_SERVER = 4
SYSTEM_PROMPTS = 20
BUSY_SHARE = 0.8
REPLY_SECONDS = 5
TOKEN_BYTES = 4


@dataclass(frozen=True, kw_only=True)
class Scaling:
    slots: int
    conversations: int
    median_ms: float
    p99_ms: float
    megabytes: float

    reused_share: float
    """How much of the prompts the plans reuse, which shows that the decisions found their conversations."""


class Simulation:
    """Every conversation starts with a snapshot. Half the turns come from one that spoke lately."""

    def __init__(self, slots: int, conversations: int, seed: int) -> None:
        self._random = random.Random(seed)
        self._prose = [f"{paragraph}\n".encode() for paragraph in paragraphs()]
        self._score = Affinity(AffinitySettings(), cast(Storage, None)).score_slot  # It stores nothing.
        self._catalog = Catalog()
        self._scheduler = Scheduler(CostModel(Capabilities()), self._catalog)
        for _ in range(slots // SLOTS_A_SERVER):
            self._scheduler.set_up(self._scheduler.add_replica(SLOTS_A_SERVER), True)

        systems = [self._text(6) for _ in range(SYSTEM_PROMPTS)]
        self._latest = [
            _extended(Prefix("", b"", 0, str(number)), self._random.choice(systems) + self._text(3))
            for number in range(conversations)
        ]
        self._snapshots = [Snapshot(content) for content in self._latest]
        for snapshot in self._snapshots:
            self._catalog.put(snapshot)

        self._now = 0.0
        self._busy_limit = round(slots * BUSY_SHARE)
        self._running: deque[Grant] = deque()
        self._recent: deque[int] = deque(maxlen=slots - self._busy_limit)
        self.decision_seconds: list[float] = []
        self.asked = self.reused = 0

    def turn(self) -> None:
        self._now += REPLY_SECONDS / self._busy_limit
        if len(self._running) >= self._busy_limit:
            oldest = self._running.popleft()
            self._scheduler.release(oldest, oldest.content, self._now)
            self._recent.append(int(oldest.content.conversation_key))
        lately = self._recent and self._random.random() < 0.5
        number = self._random.choice(self._recent if lately else range(len(self._latest)))
        content = self._latest[number] = _extended(self._latest[number], self._text(1))
        self._scheduler.submit(Job(content=content, arrived=self._now, max_tokens=256, score=self._score), self._now)
        while self._scheduler.waiting and self._decide():
            pass

    def _decide(self) -> bool:
        started = time.perf_counter()
        grant = self._scheduler.next(self._now)
        self.decision_seconds.append(time.perf_counter() - started)
        if grant is None:
            return False
        if isinstance(grant, Refusal):
            raise grant.error
        self._carry_out(grant)
        return True

    def _carry_out(self, grant: Grant) -> None:
        plan = grant.plan
        if plan.save and plan.displaced:
            snapshot = self._snapshots[int(plan.displaced.conversation_key)]
            snapshot.content = plan.displaced
            self._catalog.put(snapshot)
        if isinstance(plan.source, Slot) and plan.source.grant:
            self._scheduler.release(plan.source.grant, plan.source.content, self._now)
        grant.state = State.DECODE
        self._running.append(grant)
        self.asked += grant.content.tokens
        self.reused += plan.reused

    def _text(self, count: int) -> bytes:
        return b"".join(self._random.choices(self._prose, k=count))


def measure(slots: int, conversations: int, turns: int, seed: int) -> Scaling:
    """Memory is that of the starting state, texts included. It is not traced while decisions are timed."""
    tracemalloc.start()
    simulation = Simulation(slots, conversations, seed)
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    for _ in range(turns):
        simulation.turn()
    percentiles = statistics.quantiles(simulation.decision_seconds, n=100)
    return Scaling(
        slots=slots,
        conversations=conversations,
        median_ms=percentiles[49] * 1000,
        p99_ms=percentiles[98] * 1000,
        megabytes=size / 1e6,
        reused_share=simulation.reused / simulation.asked,
    )


def _extended(content: Prefix, text: bytes) -> Prefix:
    return replace(content, text=content.text + text, tokens=content.tokens + len(text) // TOKEN_BYTES)


def report(slots: int = 1000, conversations: int = 100_000, turns: int = 20_000, seed: int = 1) -> str:
    small, large = (measure(slots // part, conversations // part, turns, seed) for part in (10, 1))
    pairs = {
        "Decision, median, ms": (small.median_ms, large.median_ms),
        "Decision, 99th percentile, ms": (small.p99_ms, large.p99_ms),
        "Memory, MB": (small.megabytes, large.megabytes),
        "Share of prompt tokens reused": (small.reused_share, large.reused_share),
    }
    sizes = [f"{run.slots:,} slots, {run.conversations:,} conversations" for run in (small, large)]
    rows = [[name, f"{a:.3g}", f"{b:.3g}", f"{b / a:.1f}"] for name, (a, b) in pairs.items()]
    return markdown(["Measure", *sizes, "Ratio"], rows)
