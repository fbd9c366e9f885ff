"""Requests that were running when a server died. Clients retry, and one such request could kill it for ever."""

import weakref

import orjson
import xxhash
from cachetools import TTLCache

from warmslot.errors import RequestError
from warmslot.llamacpp.errors import ServerLostError, UnreachableError
from warmslot.pipeline.context import RequestContext
from warmslot.plugin import Request
from warmslot.tasks import give_way

MAX_CRASHES = 3
MAX_REQUESTS = 256
MEMORY_SECONDS = 600
MESSAGES_A_STEP = 32


class CrashTracker:
    def __init__(self) -> None:
        self._crashes: TTLCache[bytes, int] = TTLCache(MAX_REQUESTS, MEMORY_SECONDS)
        self._digests: weakref.WeakKeyDictionary[RequestContext, bytes] = weakref.WeakKeyDictionary()

    async def admit(self, ctx: RequestContext) -> None:
        """Call this first, before plugins change the request."""
        self._digests[ctx] = await _digest(ctx.request)
        self._check(self._digests[ctx])

    def record(self, ctx: RequestContext, error: ServerLostError) -> None:
        if isinstance(error, UnreachableError):
            return
        digest = self._digests[ctx]
        self._crashes[digest] = self._crashes.get(digest, 0) + 1
        self._check(digest)

    def clear(self, ctx: RequestContext) -> None:
        self._crashes.pop(self._digests[ctx], None)

    def _check(self, digest: bytes) -> None:
        if self._crashes.get(digest, 0) >= MAX_CRASHES:
            message = f"llama-server died {MAX_CRASHES} times while it ran this request. Change the request."
            raise RequestError(message, status=422, code="request_crashes_server")


async def _digest(request: Request) -> bytes:
    """A long history is taken in parts, as serialising it whole would hold up the event loop."""
    digest = xxhash.xxh3_128(orjson.dumps([request.scope, request.body | {"messages": None}]))
    messages = request.messages
    for start in range(0, len(messages), MESSAGES_A_STEP):
        await give_way()
        digest.update(orjson.dumps(messages[start : start + MESSAGES_A_STEP]))
    return digest.digest()
