"""Finding the parts in which two short texts differ."""

from typing import NamedTuple

from warmslot.text import common_length

RUNS = (32, 16)
"""The characters in common that show texts to have rejoined. The shorter may be a coincidence, so it is tried last."""


class Piece(NamedTuple):
    text: str
    is_change: bool = False


def rejoining(old: str, new: str) -> tuple[int, int]:
    """Where each has the first run that the other has too, or else where their common end starts."""
    for run in RUNS:
        if places := _first_run(old, new, run):
            return places
    end = common_length(old[::-1], new[::-1])
    return len(old) - end, len(new) - end


def _first_run(old: str, new: str, run: int) -> tuple[int, int] | None:
    best = None
    for at in range(len(new) - run + 1):
        if best and at >= sum(best):
            break
        found = old.find(new[at : at + run])
        if found >= 0 and (not best or found + at < sum(best)):
            best = found, at
    return best


def highlighted(old: str, new: str) -> tuple[list[Piece], list[Piece]]:
    """They are excerpts from where two prompts part, so it is no change that one ends before the other."""
    olds: list[Piece] = []
    news: list[Piece] = []
    while (old and new) or not olds:
        old_end, new_end = rejoining(old, new)
        same = common_length(old[old_end:], new[new_end:])
        shared = Piece(old[old_end : old_end + same])
        olds += Piece(old[:old_end], is_change=True), shared
        news += Piece(new[:new_end], is_change=True), shared
        old = old[old_end + same :]
        new = new[new_end + same :]
    return [*olds, Piece(old)], [*news, Piece(new)]
