"""Requests that were running when a server died. Clients retry, and one such request could kill it for ever."""

from collections.abc import Iterator

import orjson
import xxhash
from cachetools import TTLCache

from warmslot.errors import RequestError
from warmslot.llamacpp.errors import ServerLostError, UnreachableError
from warmslot.pipeline.context import RequestContext
from warmslot.plugin import Request
from warmslot.tasks import give_way
from warmslot.validation.json_size import characters_in

MAX_CRASHES = 3
MAX_REQUESTS = 256
MEMORY_SECONDS = 600
ITEMS_A_PIECE = 256
CHARACTERS_A_PIECE = 2**19
_LONG_FIELDS = ("messages", "prompt", "input", "documents")


class CrashTracker:
    def __init__(self) -> None:
        self._crashes: TTLCache[bytes, int] = TTLCache(MAX_REQUESTS, MEMORY_SECONDS)

    async def admit(self, ctx: RequestContext) -> None:
        """Call this first, before plugins change the request."""
        ctx.digest = await _digest(ctx.request)
        self._check(ctx.digest)

    def record(self, ctx: RequestContext, error: ServerLostError) -> None:
        if isinstance(error, UnreachableError):
            return
        self._crashes[ctx.digest] = self._crashes.get(ctx.digest, 0) + 1
        self._check(ctx.digest)

    def clear(self, ctx: RequestContext) -> None:
        self._crashes.pop(ctx.digest, None)

    def _check(self, digest: bytes) -> None:
        if self._crashes.get(digest, 0) >= MAX_CRASHES:
            message = f"llama-server died {MAX_CRASHES} times while it ran this request. Change the request."
            raise RequestError(message, status=422, code="request_crashes_server")


async def _digest(request: Request) -> bytes:
    """The fields that may be long are taken in pieces, as serialising one whole would hold up the event loop."""
    digest = xxhash.xxh3_128(orjson.dumps([request.scope, request.body | dict.fromkeys(_LONG_FIELDS)]))
    for name in _LONG_FIELDS:
        for piece in _pieces(request.body.get(name, "")):
            await give_way()
            digest.update(orjson.dumps(piece))
    return digest.digest()


def _pieces(value: object) -> Iterator[object]:
    match value:
        case str():
            for start in range(0, len(value), CHARACTERS_A_PIECE):
                yield value[start : start + CHARACTERS_A_PIECE]
        case dict():
            for name, member in value.items():
                yield name
                yield from _pieces(member)
        case list():
            for start in range(0, len(value), ITEMS_A_PIECE):
                items = value[start : start + ITEMS_A_PIECE]
                if characters_in(items) <= CHARACTERS_A_PIECE:
                    yield items
                    continue
                for item in items:
                    yield from _pieces(item)
        case _:
            yield value
