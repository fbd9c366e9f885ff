"""Finding the texts that start most like a given one."""

import bisect
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import orjson

from warmslot.prefix.media import WEIGHT
from warmslot.text import common_length

T = TypeVar("T")

MAX_DEPTH = 16
SHARED_SCOPE = "shared"
"""Of the prompts that the operator has declared, which every scope may reuse. No caller's scope is spelled so."""
UNKNOWN_SCOPE = "\0unknown"
"""Of a slot whose tokens nobody may reuse."""
_SHIFTED = "\0shifted"


def cache_scope(owner: str, adapters: object, *, may_shift: bool) -> str:
    """Adapters and shifting change what tokens leave in the KV cache, so each kind of state gets a scope."""
    scope = f"{owner}\0{orjson.dumps(adapters).decode()}" if adapters else owner
    return scope + _SHIFTED if may_shift else scope


class Point(NamedTuple):
    """A position in a text."""

    length: int
    tokens: int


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

    tail: int = 0
    """The bytes after the history: the generation prompt and the reply, which the next turn may rewrite."""

    checkpoints: tuple[Point, ...] = ()
    """Those that the server is thought to keep. See `resume`."""

    @property
    def history_length(self) -> int:
        return len(self.text) - self.tail

    @property
    def scopes(self) -> list[str]:
        """Whose states it may start from. Declared prompts are evaluated without adapters."""
        unshifted = self.scope.removesuffix(_SHIFTED)
        scopes = [self.scope] if unshifted == self.scope else [self.scope, unshifted]
        if "\0" not in unshifted and unshifted != SHARED_SCOPE:
            scopes.append(SHARED_SCOPE)
        return scopes

    @property
    def owner(self) -> str:
        """The request's scope. See `cache_scope` for what `scope` may add to it."""
        return self.scope.partition("\0")[0]

    @property
    def adapters(self) -> list[object]:
        """The request's `lora`."""
        return list(orjson.loads(self.scope.removesuffix(_SHIFTED).partition("\0")[2] or "[]"))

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
        return replace(self, tokens=tokens, media_tokens=media)

    def extended(self, text: bytes, tokens: int) -> "CachedPrefix":
        return replace(self, text=self.text + text, tokens=self.tokens + tokens, tail=self.tail + len(text))

    def goes_on_from(self, earlier: "CachedPrefix") -> bool:
        """Whether it is a later turn of the same conversation. The last reply may have been rewritten meanwhile."""
        is_later = self.history_length > earlier.history_length or self.text.startswith(earlier.text)
        return is_later and self.scope == earlier.scope and earlier.shared_with(self) >= earlier.history_length

    def has_history_of(self, earlier: "CachedPrefix") -> bool:
        """Whether `earlier` is this turn or an earlier one of the same owner, under any adapters, shifted or not."""
        return self.owner == earlier.owner and common_length(self.text, earlier.text) >= earlier.history_length

    def shared_with(self, other: "CachedPrefix") -> int:
        """How many of its bytes `other` may reuse."""
        return common_length(self.text, other.text) if self.scope in other.scopes else 0


Selector: TypeAlias = Callable[[CachedPrefix], bool]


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
        """Up to `count` items that `content` may start from, with the bytes that they share, most first."""
        matches = [
            (shared, item)
            for scope in content.scopes
            for text, item in self._around(scope, content.text, count, count)
            if (shared := common_length(text, content.text))
        ]
        return sorted(matches, key=operator.itemgetter(0), reverse=True)[:count]

    def relatives(self, content: CachedPrefix, count: int) -> list[T]:
        """The `nearest`, and at each earlier point where texts part from `content`, the one that sorts last before it.

        So they include the items whose whole text `content` starts with, which need not be its neighbours.
        """
        found = [item for _, item in self.nearest(content, count)]
        for scope in content.scopes:
            start = content.text
            for _ in range(MAX_DEPTH):
                if not start or not (before := self._around(scope, start + b"\0", 1, 0)):
                    break
                found.append(before[0][1])
                shared = common_length(start, before[0][0])
                start = start[: shared - (shared == len(before[0][0]))]
        return list(dict.fromkeys(found))

    def covering(self, content: CachedPrefix, *, exactly: bool) -> T | None:
        """An item whose text is `content`'s, or, unless `exactly`, starts with it."""
        for text, item in self._around(content.scope, content.text, 0, 1):
            if text == content.text if exactly else text.startswith(content.text):
                return item
        return None

    def _around(self, scope: str, text: bytes, before: int, after: int) -> list[tuple[bytes, T]]:
        at = bisect.bisect_left(self._sorted, (scope, text))
        return [(text, item) for its, text, _, item in self._sorted[max(at - before, 0) : at + after] if its == scope]
