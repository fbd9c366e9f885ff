"""Holding a caller to its limits."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

from cachetools import LRUCache

from warmslot.errors import RequestError
from warmslot.plugin import Caller

MAX_CALLERS = 100_000


@dataclass(slots=True)
class _Bucket:
    """It holds a minute's requests, and drains evenly."""

    running: int = 0
    level: float = 0.0
    measured: float = 0.0


class RateLimiter:
    """The counts are kept apart from the limits, so that they outlast a reload."""

    def __init__(self) -> None:
        self._callers: LRUCache[str, _Bucket] = LRUCache(MAX_CALLERS)
        self._people: LRUCache[str, _Bucket] = LRUCache(MAX_CALLERS)
        """Apart, so that no number of people pushes out a key's count."""

    @contextlib.contextmanager
    def admit(self, caller: Caller, now: float) -> Iterator[None]:
        """Count a request for the length of the block, or refuse it. A refused one counts for nobody."""
        holders = [("key", caller, self._callers.setdefault(caller.id, _Bucket()))]
        if caller.person:
            holders.append(("person", caller.person, self._people.setdefault(caller.person.id, _Bucket())))
        levels = [(bucket, _level_after(who, limits, bucket, now)) for who, limits, bucket in holders]
        for bucket, level in levels:
            bucket.level = level
            bucket.measured = now
            bucket.running += 1
        try:
            yield
        finally:
            for bucket, _ in levels:
                bucket.running -= 1


def _level_after(who: str, limits: Caller, bucket: _Bucket, now: float) -> float:
    """The bucket's level with one more request. Raises if that would break a limit."""
    if limits.max_concurrent and bucket.running >= limits.max_concurrent:
        message = f"This {who} may run {limits.max_concurrent} requests at once (`max_concurrent`)."
        raise RequestError(message, status=429, code="concurrency_limit_exceeded", retry_after=1)
    rate = limits.requests_per_minute
    if not rate:
        return 0.0
    level = max(min(bucket.level, rate) - (now - bucket.measured) * rate / 60, 0) + 1
    if level > rate + 1e-9:
        message = f"This {who} may send {rate} requests a minute (`requests_per_minute`)."
        wait = math.ceil((level - rate) * 60 / rate)
        raise RequestError(message, status=429, code="rate_limit_exceeded", retry_after=wait)
    return level
