"""Requests that were running when a server died. Clients retry, and one such request could kill it for ever."""

import weakref

import orjson
import xxhash
from cachetools import TTLCache

from warmslot.errors import RequestError
from warmslot.llamacpp.errors import ServerLostError, UnreachableError
from warmslot.pipeline.context import RequestContext

MAX_CRASHES = 3
MAX_REQUESTS = 256
MEMORY_SECONDS = 600


class CrashTracker:
    def __init__(self) -> None:
        self._crashes: TTLCache[bytes, int] = TTLCache(MAX_REQUESTS, MEMORY_SECONDS)
        self._digests: weakref.WeakKeyDictionary[RequestContext, bytes] = weakref.WeakKeyDictionary()

    def check(self, ctx: RequestContext) -> None:
        """Call this first, before plugins change the request."""
        if ctx not in self._digests:
            self._digests[ctx] = xxhash.xxh3_128_digest(orjson.dumps([ctx.request.scope, ctx.request.body]))
        if self._crashes.get(self._digests[ctx], 0) >= MAX_CRASHES:
            message = f"llama-server died {MAX_CRASHES} times while it ran this request. Change the request."
            raise RequestError(message, status=422, code="request_crashes_server")

    def record(self, ctx: RequestContext, error: ServerLostError) -> None:
        if isinstance(error, UnreachableError):
            return
        self._crashes[self._digests[ctx]] = self._crashes.get(self._digests[ctx], 0) + 1
        self.check(ctx)

    def clear(self, ctx: RequestContext) -> None:
        self._crashes.pop(self._digests[ctx], None)
