"""Keeping a conversation's turns in order."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from warmslot.pipeline.context import RequestContext
from warmslot.plugin import text_of

ENDING_CHARS = 64


class Conversations:
    """A quick client sends its next turn before the last one has been remembered, and would miss the cache."""

    def __init__(self) -> None:
        self._running: dict[RequestContext, asyncio.Event] = {}

    @property
    def settling(self) -> int:
        """Turns that have been answered, and may yet start a prefill."""
        return sum(map(_is_settling, self._running))

    @contextlib.asynccontextmanager
    async def in_order(self, ctx: RequestContext) -> AsyncIterator[None]:
        """Wait for the conversation's last turn to settle, and make its next turn wait for this block."""
        # The turn that a hook's request seems to follow may be the very one that waits for it.
        if not (ctx.conversation.is_opening or ctx.request.made_by):
            for earlier, settled in list(self._running.items()):
                if _is_settling(earlier) and (ctx.conversation.follows(earlier.conversation) or _quotes(ctx, earlier)):
                    await settled.wait()
        self._running[ctx] = asyncio.Event()
        try:
            yield
        finally:
            self._running.pop(ctx).set()


def _is_settling(ctx: RequestContext) -> bool:
    return ctx.outcome.done() and ctx.endpoint.generates


def _quotes(later: RequestContext, earlier: RequestContext) -> bool:
    """Some clients rewrite their own earlier messages, so the reply is looked for as well."""
    if not earlier.generation or later.request.scope != earlier.request.scope:
        return False
    ending = earlier.generation.turn.reply.content.strip()[-ENDING_CHARS:]
    replies = (text_of(message) for message in reversed(later.request.messages) if message["role"] == "assistant")
    return bool(ending) and next(replies, "").rstrip().endswith(ending)
