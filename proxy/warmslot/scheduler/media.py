"""How pictures and sounds stand in a prompt's text, and how many tokens each takes."""

import re
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

TAG = re.compile(r"<__media:[0-9a-f]{32}(?::[1-9]\d{0,4}x[1-9]\d{0,4})?__>")
"""A digest of the content, and a picture's size where that is known."""

WEIGHT = b"\0" * 1000
"""Follows each tag in a `CachedPrefix`, so that sharing a picture outweighs sharing a few sentences."""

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
    """Learnt from the server's counts of whole prompts, as it can't be asked about a picture alone.

    A projector gives all pictures of one size the same number of tokens, so one measurement prices them all.
    """

    def __init__(self, first_guess: int) -> None:
        self._first_guess = first_guess
        self._costs: OrderedDict[tuple[str, str], _Cost] = OrderedDict()

    def of(self, scope: str, tags: Sequence[str]) -> Tokens:
        measured = guessed = 0
        for one in tags:
            if cost := self._costs.get(key := _key(scope, one)):
                self._costs.move_to_end(key)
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
            self._costs[_key(scope, one)] = _Cost(round(left * _pixels(one) / area), _pixels(one), is_exact)
        while len(self._costs) > MAX_COSTS:
            self._costs.popitem(last=False)

    def _open(self, scope: str, tags: Sequence[str]) -> list[str]:
        return [one for one in tags if not ((cost := self._costs.get(_key(scope, one))) and cost.is_exact)]

    def _guess(self, pixels: int) -> int:
        recent = (cost for cost, _ in zip(reversed(self._costs.values()), range(64), strict=False))
        nearest = min(recent, key=lambda cost: abs(cost.pixels - pixels), default=None)
        return nearest.tokens if nearest else self._first_guess


def _key(scope: str, one: str) -> tuple[str, str]:
    size = _SIZE.search(one)
    return ("", size[0]) if size else (scope, one)


def _pixels(one: str) -> int:
    size = _SIZE.search(one)
    return int(size[1]) * int(size[2]) if size else 1
