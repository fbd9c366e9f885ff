"""Prepared pictures and clips, each made once however many requests want it at the same moment."""

import asyncio
import math
import time
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable
from typing import TypeAlias

ENTRY_BYTES = 1024
"""Allowed for an entry's own objects, so that tiny pictures are bounded in number."""

Key: TypeAlias = tuple[str, bytes]
"""A scope, and the fingerprint of what was sent."""


class PictureCache:
    """The pictures that were used longest ago go first."""

    def __init__(self, max_bytes: int) -> None:
        self.size = 0
        self._max_bytes = max_bytes
        self._kept: OrderedDict[Key, tuple[str, float]] = OrderedDict()
        self._making: dict[Key, asyncio.Task[str]] = {}
        self._waiters: Counter[Key] = Counter()

    async def get(self, key: Key, make: Callable[[], Awaitable[str]], seconds: float = math.inf) -> str:
        if (kept := self._kept.get(key)) and time.monotonic() < kept[1]:
            self._kept.move_to_end(key)
            return kept[0]
        if key not in self._making:
            self._making[key] = asyncio.create_task(self._make(key, make, seconds))
        self._waiters[key] += 1
        try:
            return await asyncio.shield(self._making[key])
        finally:
            # Work ends with its last waiter, so clients that leave can't pile it up.
            self._waiters[key] -= 1
            if not self._waiters[key]:
                del self._waiters[key]
                self._making.pop(key).cancel()

    async def _make(self, key: Key, make: Callable[[], Awaitable[str]], seconds: float) -> str:
        picture = await make()
        self._drop(key)
        if len(picture) + ENTRY_BYTES <= self._max_bytes:
            self._kept[key] = picture, time.monotonic() + seconds
            self.size += len(picture) + ENTRY_BYTES
        while self.size > self._max_bytes:
            self._drop(next(iter(self._kept)))
        return picture

    def _drop(self, key: Key) -> None:
        if kept := self._kept.pop(key, None):
            self.size -= len(kept[0]) + ENTRY_BYTES
