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
class _Usage:
    """A bucket that holds a minute's requests, and drains evenly."""

    running: int = 0
    level: float = 0.0
    measured: float = 0.0


class RateLimiter:
    """The counts are kept apart from the limits, so that they outlast a reload."""

    def __init__(self) -> None:
        self._usage: LRUCache[str, _Usage] = LRUCache(MAX_CALLERS)

    @contextlib.contextmanager
    def admit(self, caller: Caller, now: float) -> Iterator[None]:
        """Count a request for the length of the block, or refuse it."""
        usage = self._usage.setdefault(caller.id, _Usage())
        if caller.max_concurrent and usage.running >= caller.max_concurrent:
            message = f"This key may run {caller.max_concurrent} requests at once (`max_concurrent`)."
            raise RequestError(message, status=429, code="concurrency_limit_exceeded", retry_after=1)
        if rate := caller.requests_per_minute:
            level = max(min(usage.level, rate) - (now - usage.measured) * rate / 60, 0) + 1
            if level > rate + 1e-9:
                message = f"This key may send {rate} requests a minute (`requests_per_minute`)."
                wait = math.ceil((level - rate) * 60 / rate)
                raise RequestError(message, status=429, code="rate_limit_exceeded", retry_after=wait)
            usage.level = level
            usage.measured = now
        usage.running += 1
        try:
            yield
        finally:
            usage.running -= 1
