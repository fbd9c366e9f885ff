"""Prepared images and clips, each made once however many requests want it at the same moment."""

import asyncio
import contextlib
import math
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from cachetools import TLRUCache

ENTRY_BYTES = 1024
"""Allowed for an entry's own objects, so that tiny images are bounded in number."""

Key: TypeAlias = tuple[str, bytes]
"""A scope, and the fingerprint of what was sent."""


class MediaCache:
    """The images that were used longest ago go first."""

    def __init__(self, max_bytes: int) -> None:
        self._kept: TLRUCache[Key, tuple[str, float]] = TLRUCache(
            max_bytes, lambda _, entry, now: now + entry[1], getsizeof=lambda entry: len(entry[0]) + ENTRY_BYTES
        )
        self._making: dict[Key, asyncio.Task[str]] = {}
        self._waiters: Counter[Key] = Counter()

    @property
    def size(self) -> float:
        return self._kept.currsize

    def find(self, key: Key) -> str | None:
        kept = self._kept.get(key)
        return kept[0] if kept else None

    def keep(self, key: Key, media: str, seconds: float = math.inf) -> None:
        with contextlib.suppress(ValueError):  # It is larger than the whole cache.
            self._kept[key] = media, seconds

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
