"""The text that a slot or a snapshot holds, or that a request needs."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import orjson

from warmslot.erasure import Erasure
from warmslot.llamacpp.capabilities import Resume
from warmslot.prefix.media import WEIGHT
from warmslot.text import common_length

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


START = Point(0, 0)


@dataclass(frozen=True, slots=True)
class Prefix:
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

    slack: int = field(default=0, compare=False)
    """How many tokens a slot can go back with no checkpoint, as its window's cache still has what came before."""

    account: str = field(default="", compare=False)
    """The scope of the key that asked. A request may narrow that for `scope`, which is then only a hash of it."""

    used: float = field(default_factory=lambda: time.time(), compare=False)
    """When a request last asked for it, in seconds since the epoch."""

    template: str = field(default="", compare=False)
    """A digest of the model's chat template. Empty unless the text spells all the tokens."""

    is_disposable: bool = field(default=False, compare=False)
    """Unfinished work that no request has asked for. It is never saved, and evicting it costs nothing."""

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
        all_images = self.images_from(0)
        if not all_images:
            return self.tokens * length // len(self.text) if self.text else 0
        images = all_images - self.images_from(length)
        text_bytes = length - images * len(WEIGHT)
        all_text_bytes = len(self.text) - all_images * len(WEIGHT)
        media_tokens = min(self.media_tokens, self.tokens)
        text_tokens = self.tokens - media_tokens
        return text_tokens * text_bytes // max(all_text_bytes, 1) + media_tokens * images // all_images

    def images_from(self, start: int) -> int:
        """How many images or sounds lie beyond the first `start` bytes."""
        return self.text.count(WEIGHT, start) if self.media_tokens else 0

    def counted(self, tokens: int) -> "Prefix":
        """With the server's own count. Images are what an estimate most likely got wrong."""
        media = min(max(self.media_tokens + tokens - self.tokens, 1), tokens) if self.media_tokens else 0
        return replace(self, tokens=tokens, media_tokens=media)

    def extended(self, text: bytes, tokens: int) -> "Prefix":
        return replace(self, text=self.text + text, tokens=self.tokens + tokens, tail=self.tail + len(text))

    def continues(self, earlier: "Prefix") -> bool:
        """Whether it is a later turn of the same conversation. The last reply may have been rewritten meanwhile."""
        is_later = self.history_length > earlier.history_length or self.text.startswith(earlier.text)
        return is_later and self.scope == earlier.scope and earlier.shared_with(self) >= earlier.history_length

    def has_history_of(self, earlier: "Prefix") -> bool:
        """Whether `earlier` is this turn or an earlier one of the same owner, under any adapters, shifted or not."""
        return self.owner == earlier.owner and common_length(self.text, earlier.text) >= earlier.history_length

    def shared_with(self, other: "Prefix") -> int:
        """How many of its bytes `other` may reuse."""
        return common_length(self.text, other.text) if self.scope in other.scopes else 0

    def reusable_for(self, wanted: "Prefix", resume: Resume) -> Point:
        """The last position within their shared text from which this state can go on."""
        shared = self.shared_with(wanted)
        if resume is Resume.ANYWHERE:
            return Point(shared, self.tokens_in(shared))
        points = [Point(len(self.text), self.tokens)]
        if resume is Resume.CHECKPOINTS:
            points += self.checkpoints
        limit = min(shared, len(wanted.text) - 1)  # The server must evaluate at least one token.
        return max((point for point in points if point.length <= limit), default=START)


Selector: TypeAlias = Callable[[Prefix], bool]


def selector_of(erasure: Erasure) -> Selector:
    """Shared prompts are the operator's text, and never grow too old."""
    return lambda content: (
        content.scope != SHARED_SCOPE and erasure.covers(content.owner, content.account, content.used)
    )


def shiftable_length(held: bytes, wanted: bytes, chunk: int) -> int:
    """How much of `wanted` a slot can give with `--cache-reuse`, by moving runs of `chunk` bytes or more back.

    As in the server, runs are taken in order, and the first gap in `wanted` ends the search.
    """
    have = at = common_length(held, wanted)
    while have + chunk <= len(wanted):
        at = held.find(wanted[have : have + chunk], at)
        if at < 0:
            break
        run = common_length(held[at:], wanted[have:])
        have += run
        at += run
    return have
