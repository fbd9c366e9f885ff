"""Finding the texts that start most like a given one."""

import itertools
from dataclasses import dataclass, replace
from typing import AnyStr, Generic, TypeVar

from sortedcontainers import SortedList

from warmslot.slots.media import WEIGHT

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Content:
    """What a slot or a snapshot holds, or a request needs. Text stands in for tokens: it needs no server."""

    scope: str
    text: bytes
    tokens: int

    topic: str = ""
    """Equal for the turns of one conversation, and seldom for others."""

    media_tokens: int = 0
    """The part of `tokens` that pictures and sounds take."""

    def tokens_in(self, length: int) -> int:
        """About how many tokens the first `length` bytes make."""
        if not (pictures := self.pictures_from(0)):
            return self.tokens * length // len(self.text) if self.text else 0
        within, media = pictures - self.pictures_from(length), min(self.media_tokens, self.tokens)
        words, all_words = length - within * len(WEIGHT), len(self.text) - pictures * len(WEIGHT)
        return (self.tokens - media) * words // max(all_words, 1) + media * within // pictures

    def pictures_from(self, start: int) -> int:
        """How many pictures or sounds lie beyond the first `start` bytes."""
        return self.text.count(WEIGHT, start) if self.media_tokens else 0

    def counted(self, tokens: int) -> "Content":
        """With the server's own count. Pictures are what an estimate most likely got wrong."""
        media = min(max(self.media_tokens + tokens - self.tokens, 1), tokens) if self.media_tokens else 0
        return replace(self, tokens=tokens, media_tokens=media)

    def shared_with(self, other: "Content") -> int:
        return common_length(self.text, other.text) if self.scope == other.scope else 0


def common_length(a: AnyStr, b: AnyStr) -> int:
    """The length of the common prefix, found by halving so that the comparing is done in C."""
    low, high = 0, min(len(a), len(b))
    if a.startswith(b) or b.startswith(a):
        return high
    while high - low > 1:
        middle = (low + high) // 2
        if a.startswith(b[low:middle], low):
            low = middle
        else:
            high = middle
    return low


class PrefixIndex(Generic[T]):
    """In sorted order, the texts that share most with a given one are its neighbours."""

    def __init__(self) -> None:
        self._sorted: SortedList[tuple[str, bytes, int]] = SortedList()
        self._keys: dict[T, tuple[str, bytes, int]] = {}
        self._items: dict[int, T] = {}
        self._serials = itertools.count()

    def __len__(self) -> int:
        return len(self._keys)

    def put(self, item: T, content: Content | None) -> None:
        """File an item under its content, in place of any earlier one. None removes it."""
        if old := self._keys.pop(item, None):
            self._sorted.remove(old)
            del self._items[old[2]]
        if content:
            key = self._keys[item] = (content.scope, content.text, next(self._serials))
            self._sorted.add(key)
            self._items[key[2]] = item

    def nearest(self, content: Content, count: int) -> list[tuple[int, T]]:
        """Up to `count` items of the same scope with the bytes that they share, most first."""
        at = self._sorted.bisect_left((content.scope, content.text, -1))
        matches = [
            (shared, self._items[serial])
            for scope, text, serial in self._sorted.islice(max(at - count, 0), at + count)
            if scope == content.scope and (shared := common_length(text, content.text))
        ]
        return sorted(matches, key=lambda match: -match[0])[:count]
