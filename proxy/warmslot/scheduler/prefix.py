"""Finding the texts that start most like a given one."""

import bisect
import itertools
import operator
from dataclasses import dataclass
from typing import Generic, TypeVar

import orjson

from warmslot.scheduler.media import WEIGHT
from warmslot.text import common_length

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class CachedPrefix:
    """What a slot or a snapshot holds, or a request needs. Text stands in for tokens: it needs no server."""

    scope: str
    text: bytes
    tokens: int

    conversation_key: str = ""
    """Equal for the turns of one conversation, and seldom for others."""

    media_tokens: int = 0
    """The part of `tokens` that images and sounds take."""

    @property
    def owner(self) -> str:
        """The request's scope. `scope` may go on, after a NUL, to name its adapters."""
        return self.scope.partition("\0")[0]

    @property
    def adapters(self) -> list[object]:
        """The request's `lora`."""
        return list(orjson.loads(self.scope.partition("\0")[2] or "[]"))

    def tokens_in(self, length: int) -> int:
        """About how many tokens the first `length` bytes make."""
        if not (self.media_tokens and (images := self.images_from(0))):
            return self.tokens * length // len(self.text) if self.text else 0
        within, media = images - self.images_from(length), min(self.media_tokens, self.tokens)
        words, all_words = length - within * len(WEIGHT), len(self.text) - images * len(WEIGHT)
        return (self.tokens - media) * words // max(all_words, 1) + media * within // images

    def images_from(self, start: int) -> int:
        """How many images or sounds lie beyond the first `start` bytes."""
        return self.text.count(WEIGHT, start) if self.media_tokens else 0

    def counted(self, tokens: int) -> "CachedPrefix":
        """With the server's own count. Images are what an estimate most likely got wrong."""
        media = min(max(self.media_tokens + tokens - self.tokens, 1), tokens) if self.media_tokens else 0
        return CachedPrefix(self.scope, self.text, tokens, self.conversation_key, media)

    def extended(self, text: bytes, tokens: int) -> "CachedPrefix":
        return CachedPrefix(
            self.scope, self.text + text, self.tokens + tokens, self.conversation_key, self.media_tokens
        )

    def shared_with(self, other: "CachedPrefix") -> int:
        return common_length(self.text, other.text) if self.scope == other.scope else 0


def shiftable_length(held: bytes, wanted: bytes, chunk: int) -> int:
    """How much of `wanted` a slot can give with `--cache-reuse`, by moving runs of `chunk` bytes or more back.

    As in the server, runs are taken in order, and the first gap in `wanted` ends the search.
    """
    have = at = common_length(held, wanted)
    while have + chunk <= len(wanted) and (at := held.find(wanted[have : have + chunk], at)) >= 0:
        run = common_length(held[at:], wanted[have:])
        have, at = have + run, at + run
    return have


class PrefixIndex(Generic[T]):
    """In sorted order, the texts that share most with a given one are its neighbours."""

    def __init__(self) -> None:
        self._sorted: list[tuple[str, bytes, int, T]] = []
        self._entries: dict[T, tuple[str, bytes, int, T]] = {}
        self._serials = itertools.count()

    def __len__(self) -> int:
        return len(self._entries)

    def put(self, item: T, content: CachedPrefix | None) -> None:
        """File an item under its content, in place of any earlier one. None removes it."""
        if old := self._entries.pop(item, None):
            del self._sorted[bisect.bisect_left(self._sorted, old[:3])]
        if content:
            entry = self._entries[item] = (content.scope, content.text, next(self._serials), item)
            bisect.insort(self._sorted, entry)

    def nearest(self, content: CachedPrefix, count: int) -> list[tuple[int, T]]:
        """Up to `count` items of the same scope with the bytes that they share, most first."""
        at = bisect.bisect_left(self._sorted, (content.scope, content.text))
        matches = [
            (shared, item)
            for scope, text, _, item in self._sorted[max(at - count, 0) : at + count]
            if scope == content.scope and (shared := common_length(text, content.text))
        ]
        return sorted(matches, key=operator.itemgetter(0), reverse=True)[:count]

    def covers(self, content: CachedPrefix, *, exactly: bool) -> bool:
        """Whether some item's text is `content`'s, or, unless `exactly`, starts with it."""
        at = bisect.bisect_left(self._sorted, (content.scope, content.text))
        return any(
            scope == content.scope and (text == content.text if exactly else text.startswith(content.text))
            for scope, text, *_ in self._sorted[at : at + 1]
        )
