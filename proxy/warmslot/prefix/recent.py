"""Remembering the texts of recent turns, within a bound on memory."""

from collections.abc import Iterator
from typing import Generic, TypeVar

from warmslot.prefix.index import PrefixIndex
from warmslot.prefix.prefix import Prefix, Selector
from warmslot.shares import ScopeShares

T = TypeVar("T")

MAX_BYTES = 32 * 1024**2


class RecentTexts(Generic[T]):
    """Items under their texts. The oldest go first, of the scope that holds most if any holds much."""

    def __init__(self) -> None:
        self.index = PrefixIndex[T]()
        self._entries: dict[T, tuple[Prefix, int]] = {}
        self._shares = ScopeShares(MAX_BYTES)
        self.size = 0

    def __iter__(self) -> Iterator[T]:
        """Newest first."""
        return reversed(self._entries)

    def __contains__(self, item: T) -> bool:
        return item in self._entries

    def add(self, item: T, content: Prefix, *, overhead: int) -> None:
        """`overhead` is the bytes that the item takes beside its text."""
        size = len(content.text) + overhead
        self._entries[item] = content, size
        self.index.put(item, content)
        self._count(content, size)
        while self.size > MAX_BYTES:
            owner = self._shares.largest()
            self.discard(next(one for one, (text, _) in self._entries.items() if owner in (None, text.owner)))

    def discard(self, item: T) -> None:
        if item in self._entries:
            content, size = self._entries.pop(item)
            self.index.put(item, None)
            self._count(content, -size)

    def forget(self, which: Selector) -> None:
        for item, (content, _) in list(self._entries.items()):
            if which(content):
                self.discard(item)

    def _count(self, content: Prefix, size: int) -> None:
        self.size += size
        self._shares.add(content.owner, size)
