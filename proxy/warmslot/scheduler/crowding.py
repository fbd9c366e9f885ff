"""What other slots' tokens cost a request in a unified KV cache, where attention runs over every cell in use."""

import statistics
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

FIRST_RUNS = 4
MAX_RUNS = 16
MAX_SLOPES = 15
PADDING_CELLS = 256
"""The server rounds the cells in use up to a multiple of this, so smaller differences show only noise."""
FULL_BATCH_TOKENS = 256
"""From here on, the time for a token hardly depends on the length of the run."""


class Run(NamedTuple):
    """A prefill or a reply that had its server to itself."""

    seconds: float
    tokens: int

    own_cells: int
    """Its own slot's, halfway through."""

    idle_cells: int

    def is_like(self, other: "Run") -> bool:
        """Whether only their idle cells should set their speeds apart."""
        fewer, more = sorted(min(run.tokens, FULL_BATCH_TOKENS) for run in (self, other))
        idle_gap = abs(self.idle_cells - other.idle_cells)
        own_gap = abs(self.own_cells - other.own_cells)
        return 2 * fewer >= more and idle_gap >= max(2 * PADDING_CELLS, 4 * own_gap)


@dataclass(slots=True)
class Drag:
    """The seconds that one idle cell adds to each token. It depends on the device, and much on flash attention.

    It is the median slope between runs that are alike, so one that was disturbed does not move it.
    """

    value: float = 0.0
    _runs: deque[Run] = field(default_factory=lambda: deque(maxlen=MAX_RUNS))
    _slopes: deque[float] = field(default_factory=lambda: deque(maxlen=MAX_SLOPES))

    @property
    def is_new(self) -> bool:
        """Whether it has seen too few runs to say anything."""
        return not self._slopes and len(self._runs) < FIRST_RUNS

    def observe(self, run: Run) -> None:
        if run.tokens <= 0:
            return
        slopes = [_slope(run, earlier) for earlier in self._runs if run.is_like(earlier)]
        self._runs.append(run)
        if slopes:
            self._slopes.append(statistics.median_low(slopes))
            self.value = max(statistics.median_low(self._slopes), 0.0)


def _slope(one: Run, other: Run) -> float:
    return (one.seconds / one.tokens - other.seconds / other.tokens) / (one.idle_cells - other.idle_cells)
