"""Finding where a text rejoins another that it has parted from. The searching and comparing are done in C."""

from collections.abc import Iterator
from typing import NamedTuple

from warmslot.text import common_length

MAX_SEARCHES = 1000
PROBE_BYTES = 48
PROBE_REACH = 64 * 1024
"""How far a piece of a near copy is expected to have moved."""


class Strictness(NamedTuple):
    shortest: int
    """A shared run of fewer bytes is taken for a coincidence."""

    gap_cost: float
    """How many bytes must rejoin for each new byte ahead of them."""


def likeness(old: bytes, new: bytes, start: int) -> int:
    """How many of a few pieces of `new`, ever further beyond `start`, are in `old`. Its cost has a fixed bound."""
    places = (start + (16 << power) for power in range(12))
    return sum(
        old.find(new[at : at + PROBE_BYTES], max(at - PROBE_REACH, 0), at + PROBE_REACH) >= 0
        for at in places
        if at + PROBE_BYTES <= len(new)
    )


def rejoined(old: bytes, new: bytes, strictness: Strictness) -> list[range]:
    """The runs of `new`, beyond the common start, that are in `old`, as far as they outweigh what is new."""
    runs: list[range] = []
    start = common_length(old, new)
    matched = 0
    best = 0.0
    count = 0
    for run in _shared_runs(old, new, start, strictness.shortest):
        runs.append(run)
        matched += len(run)
        score = matched - strictness.gap_cost * (run.stop - start - matched)
        if score > best:
            best = score
            count = len(runs)
    return runs[:count]


def _shared_runs(old: bytes, new: bytes, start: int, shortest: int) -> Iterator[range]:
    """Text may have moved, so a run may come from anywhere in the rest of `old`. They add up to no more than that."""
    at = end = expected = start
    left = len(old) - start
    for _ in range(MAX_SEARCHES):
        if left <= 0 or at + shortest > len(new):
            return
        piece = new[at : at + shortest]
        found = old.find(piece, expected)
        if found < 0:
            found = old.find(piece, start, expected + shortest)
        if found < 0:
            # The longer the gap, the longer a run must be to matter.
            at += shortest // 4 + (at - end) // 8
            continue
        before = common_length(old[max(found - (at - end), start) : found][::-1], new[end:at][::-1])
        after = common_length(old[found:], new[at:])
        run = range(at - before, min(at + after, at - before + left))
        yield run
        at = end = run.stop
        expected = found + after
        left -= len(run)
