"""How images and sounds stand in a prompt's text, and how many tokens each takes."""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from cachetools import LRUCache

TAG = re.compile(r"<__media:[0-9a-f]{32}(?::[1-9]\d{0,4}x[1-9]\d{0,4})?__>")
"""A digest of the content, and an image's size where that is known."""

WEIGHT = b"\0" * 1000
"""Follows each tag in a `Prefix`, so that sharing an image outweighs sharing a few sentences."""

MAX_COSTS = 4096
_SIZE = re.compile(r":(\d+)x(\d+)__>")


def tag(digest: str, size: tuple[int, int] | None = None) -> str:
    return f"<__media:{digest}:{size[0]}x{size[1]}__>" if size else f"<__media:{digest}__>"


@dataclass(frozen=True, slots=True)
class Tokens:
    measured: int = 0
    guessed: int = 0

    @property
    def total(self) -> int:
        return self.measured + self.guessed


@dataclass(frozen=True, slots=True)
class _Cost:
    tokens: int
    pixels: int
    is_exact: bool


class MediaCosts:
    """Learnt from the server's counts of whole prompts, as it can't be asked about an image alone.

    A projector gives all images of one size the same number of tokens, so one measurement prices them all.
    """

    def __init__(self, first_guess: int) -> None:
        self._first_guess = first_guess
        self._costs: LRUCache[tuple[str, str], _Cost] = LRUCache(MAX_COSTS)
        self._recent: deque[_Cost] = deque(maxlen=64)

    def of(self, scope: str, tags: Sequence[str]) -> Tokens:
        measured = guessed = 0
        for one in tags:
            cost = self._costs.get(_key(scope, one))
            if cost and cost.is_exact:
                measured += cost.tokens
            else:
                guessed += cost.tokens if cost else self._guess(_pixels(one))
        return Tokens(measured, guessed)

    def are_measured(self, scope: str, tags: Sequence[str]) -> bool:
        return not self._open(scope, tags)

    def learn(self, scope: str, tags: Sequence[str], tokens: int) -> None:
        """Together they took `tokens`. Several new sizes share that by area, which is right only in sum."""
        unknown = self._open(scope, tags)
        left = max(tokens - self.of(scope, tags).measured, 0)
        area = sum(map(_pixels, unknown))
        is_exact = len({_key(scope, one) for one in unknown}) == 1
        for one in unknown:
            cost = self._costs[_key(scope, one)] = _Cost(round(left * _pixels(one) / area), _pixels(one), is_exact)
            self._recent.appendleft(cost)

    def _open(self, scope: str, tags: Sequence[str]) -> list[str]:
        return [one for one in tags if not ((cost := self._costs.get(_key(scope, one))) and cost.is_exact)]

    def _guess(self, pixels: int) -> int:
        nearest = min(self._recent, key=lambda cost: abs(cost.pixels - pixels), default=None)
        return nearest.tokens if nearest else self._first_guess


def _key(scope: str, one: str) -> tuple[str, str]:
    size = _SIZE.search(one)
    return ("", size[0]) if size else (scope, one)


def _pixels(one: str) -> int:
    size = _SIZE.search(one)
    return int(size[1]) * int(size[2]) if size else 1
