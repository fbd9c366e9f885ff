"""Holding a key to its limits."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from warmslot.api.auth import Caller
from warmslot.errors import RequestError


@dataclass(slots=True)
class Usage:
    """A bucket that holds a minute's requests, and drains evenly."""

    running: int = 0
    level: float = 0.0
    measured: float = 0.0


class RateLimiter:
    """The counts are kept by key, apart from the limits, so that they outlast a reload."""

    def __init__(self) -> None:
        self._usage: dict[str, Usage] = {}

    def keep_only(self, callers: Collection[str]) -> None:
        self._usage = {caller: usage for caller, usage in self._usage.items() if caller in callers}

    def admit(self, caller: Caller, now: float) -> Usage:
        """Count a request, or refuse it. Lower the result's `running` when it ends."""
        usage = self._usage.get(caller.id) or self._usage.setdefault(caller.id, Usage())
        if caller.max_concurrent and usage.running >= caller.max_concurrent:
            message = f"This key may run {caller.max_concurrent} requests at once (`max_concurrent`)."
            raise RequestError(message, status=429, code="concurrency_limit_exceeded", retry_after=1)
        if rate := caller.requests_per_minute:
            level = max(min(usage.level, rate) - (now - usage.measured) * rate / 60, 0) + 1
            if level > rate + 1e-9:
                message = f"This key may send {rate} requests a minute (`requests_per_minute`)."
                wait = math.ceil((level - rate) * 60 / rate)
                raise RequestError(message, status=429, code="rate_limit_exceeded", retry_after=wait)
            usage.level, usage.measured = level, now
        usage.running += 1
        return usage
