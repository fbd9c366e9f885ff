"""Totals and a history of the records, in constant memory."""

import bisect
from collections import Counter, deque
from dataclasses import dataclass, field

from warmslot.plugin import Record

BOUNDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0)
MAX_REASONS = 32
POINTS = 60
STEPS = (1, 5, 60, 24 * 60)
"""Seconds a point, for a minute, five minutes, an hour and a day."""


@dataclass(slots=True)
class Sums:
    requests: int = 0
    reused_tokens: int = 0
    evaluated_tokens: int = 0
    generated_tokens: int = 0
    saved_seconds: float = 0.0

    def add(self, record: Record) -> None:
        self.requests += 1
        self.reused_tokens += record.cached_tokens
        self.evaluated_tokens += record.prompt_tokens - record.cached_tokens
        self.generated_tokens += record.generated_tokens
        self.saved_seconds += record.saved_seconds


@dataclass(slots=True)
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS) + 1))
    total: float = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(BOUNDS, seconds)] += 1
        self.total += seconds


@dataclass(slots=True)
class Stats:
    sums: Sums = field(default_factory=Sums)
    statuses: Counter[str] = field(default_factory=Counter)
    misses: Counter[str] = field(default_factory=Counter)
    missed_tokens: Counter[str] = field(default_factory=Counter)
    stops: Counter[str] = field(default_factory=Counter)
    first_token: Histogram = field(default_factory=Histogram)
    queued: Histogram = field(default_factory=Histogram)

    def add(self, record: Record) -> None:
        self.sums.add(record)
        self.statuses[str(record.status)] += 1
        if record.first_token_seconds is not None:
            self.first_token.add(record.first_token_seconds)
            self.queued.add(record.queued_seconds)
        if record.miss:
            self.misses[record.miss.cause] += 1
            self.missed_tokens[record.miss.cause] += record.miss.tokens
        if stopped := record.notes.get("stopped") or record.notes.get("reasoning_stopped"):
            # Plugins choose these words, and might not choose few.
            reason = str(stopped)[:40]
            self.stops[reason if reason in self.stops or len(self.stops) < MAX_REASONS else "other"] += 1


class History:
    """Times are monotonic: a wall clock that is set back would put the points out of order."""

    def __init__(self, now: float) -> None:
        self.started = now
        self.total = Sums()
        self._series: dict[int, deque[tuple[int, Sums]]] = {step: deque(maxlen=POINTS) for step in STEPS}

    def add(self, record: Record, now: float) -> None:
        self.total.add(record)
        for step, points in self._series.items():
            if not points or points[-1][0] != now // step:
                points.append((int(now // step), Sums()))
            points[-1][1].add(record)

    def points(self, now: float) -> tuple[int, list[Sums]]:
        """The finest step that covers the time since the start, and its points, oldest first."""
        step = next((step for step in STEPS if now - self.started < step * POINTS), STEPS[-1])
        known = dict(self._series[step])
        last = int(now // step)
        return step, [known.get(number) or Sums() for number in range(last - POINTS + 1, last + 1)]
