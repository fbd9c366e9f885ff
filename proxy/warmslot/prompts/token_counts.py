"""A prompt's length in tokens: estimated from what is cached, or counted by the server."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any, TypeAlias

from warmslot.erasure import KEYLESS
from warmslot.errors import RequestError
from warmslot.plugin import JSON, Request
from warmslot.prefix.media import TAG, WEIGHT, MediaCosts, Tokens
from warmslot.prefix.prefix import Prefix, cache_scope
from warmslot.prompts.conversation import digests
from warmslot.prompts.media import Media
from warmslot.scheduler.cost_model import Ewma

Post: TypeAlias = Callable[[str, JSON], Awaitable[Any]]

COUNTED_CHARS_A_TOKEN = 16
"""Tokenizing takes 50 bytes of the server's memory a character, so a text far too long is only sampled."""
MARGIN = 8
"""For a start token, and a join that splits differently."""


@dataclass
class TokenCounts:
    """The defaults suit a model whose slots are not ours to see."""

    post: Post
    nearest: Callable[[Prefix], list[tuple[int, Prefix]]] = lambda content: []
    tokens_per_byte: Ewma = field(default_factory=lambda: Ewma(1, 4))
    media: MediaCosts = field(default_factory=lambda: MediaCosts(0))
    shift_tokens: Callable[[Request], int] = lambda request: 0
    template_digest: str = ""
    _learning: asyncio.Lock = field(default_factory=asyncio.Lock)

    def content(self, request: Request, text: str) -> Prefix:
        """A text as the scheduler knows it, with its tokens estimated."""
        content, tags = self._uncounted(request, text)
        shared, held = max(self.nearest(content), key=itemgetter(0), default=(0, content))
        length, media = self._beyond(content, tags, shared)
        tokens = held.tokens_in(shared) + round(length * self.tokens_per_byte.value) + media
        return replace(content, tokens=max(tokens, 1), conversation_key=next(digests(request, text)))

    def unknown_bytes(self, content: Prefix) -> int:
        """How much of a text no slot or snapshot has a count for."""
        return len(content.text) - max((shared for shared, _ in self.nearest(content)), default=0)

    def at_most(self, request: Request, text: str) -> int:
        """No token is shorter than a byte, and the count of a cached prefix is known."""
        content, tags = self._uncounted(request, text)
        known = [(0, 0), *((shared, held.tokens) for shared, held in self.nearest(content))]
        return MARGIN + min(tokens + sum(self._beyond(content, tags, shared)) for shared, tokens in known)

    async def count(self, request: Request, text: str, context: int) -> Tokens:
        given = request.body["prompt"] if request.kind == "completion" else None
        if isinstance(given, list):
            if str not in map(type, given):
                return Tokens(len(given))
            return Tokens(len((await self.post("/tokenize", {"content": given}))["tokens"]))
        tags = Media.of(request.body).found_in(text)
        async with self._learning if tags else contextlib.nullcontext():
            media = self.media.of(request.scope, tags)
        return replace(media, measured=media.measured + await self._count_text(text, context))

    async def learn(self, request: Request, text: str, tokens: int, context: int) -> bool:
        """Take the server's count of a prompt with media. Returns whether they had been underrated."""
        scope = request.scope
        tags = Media.of(request.body).found_in(text)
        before = self.media.of(scope, tags).total
        if not self.media.are_measured(scope, tags) and len(text) <= COUNTED_CHARS_A_TOKEN * context:
            with contextlib.suppress(RequestError):
                async with self._learning:
                    self.media.learn(scope, tags, tokens - await self._count_text(text, context))
        return self.media.of(scope, tags).total > before

    async def _count_text(self, text: str, context: int) -> int:
        sample = text[: COUNTED_CHARS_A_TOKEN * context]
        # The server tokenizes the pieces between images one by one.
        pieces = TAG.split(sample)
        answer = await self.post("/tokenize", {"content": pieces if pieces[1:] else sample, "add_special": True})
        return len(answer["tokens"]) * max(len(text), 1) // max(len(sample), 1)

    def _uncounted(self, request: Request, text: str) -> tuple[Prefix, list[str]]:
        scope = cache_scope(request.scope, request.body.get("lora"), may_shift=self.shift_tokens(request) > 0)
        media = Media.of(request.body)
        tags = media.found_in(text)
        media_tokens = max(self.media.of(request.scope, tags).total, 1) if tags else 0
        content = Prefix(
            scope,
            media.weighted(text),
            tokens=0,
            media_tokens=media_tokens,
            account=request.caller.scope or KEYLESS,
            template=self.template_digest if _is_text(request) and not tags else "",
        )
        return content, tags

    def _beyond(self, content: Prefix, tags: list[str], start: int) -> tuple[int, int]:
        """What follows the first `start` bytes: the length of its text, and the tokens of its media."""
        new = tags[len(tags) - content.images_from(start) :]
        length = len(content.text) - start - sum(len(one) + len(WEIGHT) for one in new)
        return max(length, 0), self.media.of(content.owner, new).total


def _is_text(request: Request) -> bool:
    """Token ids and the parts of an infill have only a stand-in for a text."""
    body = request.body
    return request.kind == "chat" or (isinstance(body.get("prompt"), str) and "input_prefix" not in body)
