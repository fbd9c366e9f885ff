"""Telling a conversation's turns from strangers', with no conversation id."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Self

import orjson
import xxhash

from warmslot.pipeline.context import RequestContext
from warmslot.plugin import Request, text_of

OPENING_CHARS = 256
ENDING_CHARS = 64


@dataclass(frozen=True, slots=True)
class SessionKey:
    """Digests of a conversation's user messages: the first, all but the last, and all."""

    first: str
    previous: str
    current: str
    is_opening: bool

    @classmethod
    def of(cls, request: Request) -> Self:
        said = [message.get("content") for message in request.messages if message["role"] == "user"]
        digest, digests = xxhash.xxh3_128(request.scope.encode()), []
        prompt = request.body.get("prompt")
        for content in said or [str(prompt[:OPENING_CHARS] if isinstance(prompt, list) else prompt)[:OPENING_CHARS]]:
            digest.update(orjson.dumps(content))
            digests.append(digest.hexdigest())
        has_reply = any(message["role"] == "assistant" for message in request.messages[:-1])
        return cls(digests[0], digests[-2:][0], digests[-1], request.kind == "chat" and not has_reply)

    @property
    def keys(self) -> str:
        """The most telling first."""
        return f"{self.current},{self.previous},{self.first}"


class Conversations:
    """A quick client sends its next turn before the last one has been remembered, and would miss the cache."""

    def __init__(self) -> None:
        self._running: dict[RequestContext, tuple[SessionKey, asyncio.Event]] = {}

    @property
    def settling(self) -> int:
        """Turns that have been answered, and may yet start a prefill."""
        return sum(map(_is_settling, self._running))

    @contextlib.asynccontextmanager
    async def in_order(self, ctx: RequestContext) -> AsyncIterator[None]:
        """Wait for the conversation's last turn to settle, and make its next turn wait for this block."""
        session = SessionKey.of(ctx.request)
        if not session.is_opening:
            for earlier, (theirs, settled) in list(self._running.items()):
                is_same = theirs.current in (session.previous, session.current)
                if _is_settling(earlier) and (is_same or _quotes(ctx, earlier)):
                    await settled.wait()
        self._running[ctx] = session, asyncio.Event()
        try:
            yield
        finally:
            self._running.pop(ctx)[1].set()


def _is_settling(ctx: RequestContext) -> bool:
    return ctx.outcome.done() and ctx.endpoint.generates


def _quotes(later: RequestContext, earlier: RequestContext) -> bool:
    """Some clients rewrite their own earlier messages, so the reply is looked for as well."""
    if not earlier.generation or later.request.scope != earlier.request.scope:
        return False
    ending = earlier.generation.turn.reply.content.strip()[-ENDING_CHARS:]
    replies = (text_of(message) for message in reversed(later.request.messages) if message["role"] == "assistant")
    return bool(ending) and next(replies, "").rstrip().endswith(ending)
