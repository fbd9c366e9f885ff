"""A cap on clients' connections, and deadlines for those with no call in progress. aiohttp has neither."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import cast

from aiohttp import web

from warmslot.errors import RequestError

OWN_DESCRIPTORS = 64
"""For files, pipes and the like."""
IDLE_SECONDS = 620
"""Longer than load balancers keep an idle connection, or one could send a request just as it is closed."""
UNREAD_SECONDS = 120


class Connections:
    """At the cap, a new connection closes the one that has been quiet longest.

    Calls in progress may use only seven eighths of the cap, so there is always a quiet one to close.
    """

    def __init__(self, server: web.Server, descriptors: int, header_seconds: Callable[[], float]) -> None:
        self._server = server
        self.header_seconds = header_seconds
        self.cap = max((descriptors - OWN_DESCRIPTORS) // 2, 8)
        """Each call may need a second descriptor, to reach a server."""
        self.quiet: dict[Connection, None] = {}
        """Oldest first."""
        self.busy: set[Connection] = set()

    def accept(self) -> "Connection":
        return Connection(self, self._server())

    def make_room(self) -> None:
        if self.quiet and len(self.quiet) + len(self.busy) >= self.cap:
            next(iter(self.quiet)).abort()


class Connection(asyncio.Protocol):
    """Passes everything on to aiohttp's protocol."""

    def __init__(self, connections: Connections, handler: asyncio.Protocol) -> None:
        self._all = connections
        self._handler = handler
        self._timer: asyncio.TimerHandle | None = None
        self._is_idle = False
        """Whether nothing has arrived since the last call."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)
        self._all.make_room()
        self._handler.connection_made(transport)
        self._wait(self._all.header_seconds())

    def data_received(self, data: bytes) -> None:
        if self._is_idle:
            self._wait(self._all.header_seconds())
        self._handler.data_received(data)

    def eof_received(self) -> bool | None:
        return self._handler.eof_received()

    def pause_writing(self) -> None:
        self._handler.pause_writing()

    def resume_writing(self) -> None:
        self._handler.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        self._handler.connection_lost(exc)

    def abort(self) -> None:
        self._forget()
        self._transport.abort()

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        self._forget()
        self._all.busy.add(self)
        try:
            if len(self._all.busy) > self._all.cap * 7 // 8:
                message = "Warmslot has too many calls open. Try again shortly."
                raise RequestError(message, status=503, code="overloaded", retry_after=1)
            yield
        finally:
            if self in self._all.busy:
                self._wait(UNREAD_SECONDS, self._end_if_unread)
                self._is_idle = True

    def _end_if_unread(self, before: float = math.inf) -> None:
        """A whole response is written after its call has ended, and holds memory until the client has taken it."""
        unsent = self._transport.get_write_buffer_size()
        if not unsent:
            self._wait(IDLE_SECONDS - UNREAD_SECONDS)
        elif unsent < before:
            self._wait(UNREAD_SECONDS, lambda: self._end_if_unread(unsent))
        else:
            self.abort()
        self._is_idle = self in self._all.quiet

    def _wait(self, seconds: float, then: Callable[[], None] | None = None) -> None:
        self._forget()
        self._all.quiet[self] = None
        self._timer = asyncio.get_running_loop().call_later(seconds, then or self.abort)

    def _forget(self) -> None:
        self._is_idle = False
        self._all.quiet.pop(self, None)
        self._all.busy.discard(self)
        if self._timer:
            self._timer.cancel()


def serving(http: web.Request) -> contextlib.AbstractContextManager[None]:
    """Around a call, whose connection has no deadline meanwhile."""
    connection = http.transport and http.transport.get_protocol()
    return connection.serving() if isinstance(connection, Connection) else contextlib.nullcontext()
