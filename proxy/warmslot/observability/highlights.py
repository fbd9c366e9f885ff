"""Finding the parts in which two short texts differ."""

from typing import NamedTuple

from warmslot.text import common_length

SHORTEST_RUN = 16
"""Fewer characters in common are taken for a coincidence."""


class Piece(NamedTuple):
    text: str
    is_change: bool = False


def rejoining(old: str, new: str) -> tuple[int, int]:
    """Where each has the first run that the other has too, or else where their common end starts."""
    best = None
    for at in range(len(new) - SHORTEST_RUN + 1):
        if best and at >= sum(best):
            break
        found = old.find(new[at : at + SHORTEST_RUN])
        if found >= 0 and (not best or found + at < sum(best)):
            best = found, at
    end = common_length(old[::-1], new[::-1])
    return best or (len(old) - end, len(new) - end)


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
