"""Requests that were running when a server died. Clients retry, and one such request could kill it for ever."""

import time

import orjson
import xxhash

from warmslot.errors import RequestError
from warmslot.plugin import Request

MAX_STRIKES = 3
MAX_SUSPECTS = 256
MEMORY_SECONDS = 600


class CrashTracker:
    def __init__(self) -> None:
        self._strikes: dict[bytes, list[float]] = {}

    def check(self, request: Request) -> None:
        if self._strikes and len(self._recent(_identity(request))) >= MAX_STRIKES:
            message = f"llama-server died {MAX_STRIKES} times while it ran this request. Change the request."
            raise RequestError(message, status=422, code="request_crashes_server")

    def record(self, request: Request) -> None:
        identity = _identity(request)
        strikes = [*self._recent(identity), time.monotonic()]
        self._strikes.pop(identity, None)
        self._strikes[identity] = strikes[-MAX_STRIKES:]
        if len(self._strikes) > MAX_SUSPECTS:
            del self._strikes[next(iter(self._strikes))]

    def clear(self, request: Request) -> None:
        if self._strikes:
            self._strikes.pop(_identity(request), None)

    def _recent(self, identity: bytes) -> list[float]:
        return [at for at in self._strikes.get(identity, ()) if at > time.monotonic() - MEMORY_SECONDS]


def _identity(request: Request) -> bytes:
    return xxhash.xxh3_128_digest(orjson.dumps([request.scope, request.body]))
