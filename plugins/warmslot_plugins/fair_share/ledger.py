"""Who is due next, by the tokens that each has been served.

This is the virtual token counter (VTC, arXiv 2401.00588), with an allowance for a prefix that is cached.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from cachetools import LRUCache

MAX_SHARES = 10_000
"""The one that is forgotten has been quiet for longest, and comes back as a newcomer."""


@dataclass(slots=True, eq=False)
class Share:
    weight: float = 1.0

    served: float = 0.0
    """Tokens, divided by the weight."""

    head_start: float = 0.0
    """It holds from when the share starts to wait until its first slot."""

    waiting: dict[str, int | None] = field(default_factory=dict)
    """For each request's id, in order of arrival: a hash of its prompt's start, if that is long."""


class Ledger:
    def __init__(self, slack: int, spacing: int = 0) -> None:
        """A share may run ahead by `slack` tokens while the free slot holds the start of its next prompt.

        Each new share starts `spacing` tokens behind the last.
        """
        self._slack = slack
        self._spacing = spacing
        self._shares: LRUCache[Hashable, Share] = LRUCache(MAX_SHARES)
        self._backlogged: set[Share] = set()
        self._clock = 0.0
        """Where a share starts when it begins to wait, so that no credit is saved up in quiet times."""

    def share_of(self, who: Hashable, weight: float = 1.0) -> Share:
        if who not in self._shares:
            self._advance()
            self._clock += self._spacing
        share = self._shares.setdefault(who, Share())
        share.weight = weight
        return share

    def enqueue(self, share: Share, request: str, prefix: int | None) -> None:
        if not share.waiting:
            self._advance()
            self._backlogged.add(share)
            share.served = max(share.served, self._clock)
            share.head_start = (self._slack + self._spacing + 1) / min(one.weight for one in self._backlogged)
        share.waiting[request] = prefix

    def start(self, share: Share) -> None:
        self._advance()
        share.head_start = 0.0

    def dequeue(self, share: Share, request: str) -> None:
        share.waiting.pop(request, None)
        if not share.waiting:
            self._backlogged.discard(share)

    def lead(self, share: Share, cached: int | None) -> float:
        """The share with the least is due. `cached` is the prefix in the slot that is free."""
        is_cached = cached is not None and cached == next(iter(share.waiting.values()), None)
        return share.served - self._clock - max(share.head_start, is_cached * self._slack / share.weight)

    def _advance(self) -> None:
        self._clock = max(self._clock, min((share.served for share in self._backlogged), default=0.0))
