"""Finding the texts that start most like a given one."""

import bisect
import itertools
import operator
from collections.abc import Iterator
from typing import Generic, TypeVar

from warmslot.prefix.prefix import Prefix
from warmslot.text import common_length

T = TypeVar("T")

MAX_DEPTH = 16


class PrefixIndex(Generic[T]):
    """In sorted order, the texts that share most with a given one are its neighbours."""

    def __init__(self) -> None:
        self._sorted: list[tuple[str, bytes, int, T]] = []
        self._entries: dict[T, tuple[str, bytes, int, T]] = {}
        self._serials = itertools.count()

    def __len__(self) -> int:
        return len(self._entries)

    def __reversed__(self) -> Iterator[T]:
        """The last to be put comes first."""
        return reversed(self._entries)

    def put(self, item: T, content: Prefix | None) -> None:
        """File an item under its content, in place of any earlier one. None removes it."""
        if old := self._entries.pop(item, None):
            del self._sorted[bisect.bisect_left(self._sorted, old[:3])]
        if content:
            entry = self._entries[item] = (content.scope, content.text, next(self._serials), item)
            bisect.insort(self._sorted, entry)

    def nearest(self, content: Prefix, count: int) -> list[tuple[int, T]]:
        """Up to `count` items that `content` may start from, with the bytes that they share, most first."""
        matches = [
            (shared, item)
            for scope in content.scopes
            for text, item in self._around(scope, content.text, count, count)
            if (shared := common_length(text, content.text))
        ]
        return sorted(matches, key=operator.itemgetter(0), reverse=True)[:count]

    def relatives(self, content: Prefix, count: int) -> list[T]:
        """The `nearest`, and at each earlier point where texts part from `content`, the one that sorts last before it.

        So they include the items whose whole text `content` starts with, which need not be its neighbours.
        """
        found = [item for _, item in self.nearest(content, count)]
        for scope in content.scopes:
            start = content.text
            for _ in range(MAX_DEPTH):
                before = self._around(scope, start + b"\0", 1, 0) if start else []
                if not before:
                    break
                text, item = before[0]
                found.append(item)
                # If `start` holds all of this text, the search goes on from just before its end.
                start = start[: min(common_length(start, text), len(text) - 1)]
        return list(dict.fromkeys(found))

    def covering(self, content: Prefix, *, exactly: bool) -> T | None:
        """An item whose text is `content`'s, or, unless `exactly`, starts with it."""
        for text, item in self._around(content.scope, content.text, 0, 1):
            if text == content.text if exactly else text.startswith(content.text):
                return item
        return None

    def _around(self, scope: str, text: bytes, before: int, after: int) -> list[tuple[bytes, T]]:
        at = bisect.bisect_left(self._sorted, (scope, text))
        return [(text, item) for its, text, _, item in self._sorted[max(at - before, 0) : at + after] if its == scope]
