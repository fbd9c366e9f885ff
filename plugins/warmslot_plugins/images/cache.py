"""Prepared images and clips, each made once however many requests want it at the same moment."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from warmslot.plugin import Erasure, ScopedCache

ENTRY_BYTES = 1024
"""Allowed for an entry's own objects, so that tiny images are bounded in number."""

Key: TypeAlias = tuple[str, bytes]
"""A scope, and the fingerprint of what was sent."""


class MediaCache:
    """The images that were used longest ago go first, of the scope that holds most."""

    def __init__(self, max_bytes: int) -> None:
        self._kept = ScopedCache[Key, tuple[str, float]](max_bytes, lambda entry: len(entry[0]) + ENTRY_BYTES)
        """Each with the time at which it expires."""
        self._making: dict[Key, asyncio.Task[str]] = {}
        self._waiters: Counter[Key] = Counter()

    @property
    def size(self) -> float:
        return self._kept.size

    def find(self, key: Key) -> str | None:
        media, expiry = self._kept.get(key) or (None, 0)
        if expiry > time.monotonic():
            return media
        self._kept.discard(key)
        return None

    def keep(self, key: Key, media: str, seconds: float = math.inf) -> None:
        if seconds > 0:
            self._kept[key] = media, time.monotonic() + seconds

    def forget(self, erasure: Erasure) -> None:
        self._kept.forget(erasure)

    async def get(self, key: Key, make: Callable[[], Awaitable[tuple[str, float]]]) -> str:
        """`make` also tells for how many seconds its result may be kept."""
        if kept := self.find(key):
            return kept
        if key not in self._making:
            self._making[key] = asyncio.create_task(self._make(key, make))
        self._waiters[key] += 1
        try:
            return await asyncio.shield(self._making[key])
        finally:
            # Work ends with its last waiter, so clients that leave can't pile it up.
            self._waiters[key] -= 1
            if not self._waiters[key]:
                del self._waiters[key]
                self._making.pop(key).cancel()

    async def _make(self, key: Key, make: Callable[[], Awaitable[tuple[str, float]]]) -> str:
        media, seconds = await make()
        self.keep(key, media, seconds)
        return media
