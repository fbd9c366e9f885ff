"""HTTP/1.1 connections to one server.

A turn is three calls, and aiohttp's client would spend more CPU on them than all the rest of Warmslot. This one
does only what they need, on the parser that uvicorn uses.
"""

import asyncio
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeAlias, cast
from urllib.parse import urlsplit

import httptools

Sink: TypeAlias = Callable[[bytes], bool]
"""Takes a piece of an answer, and returns whether it has had enough."""

CONNECT_SECONDS = 10
REUSE_SECONDS = 2
"""llama-server closes an idle connection after 5 s."""


class Connection(asyncio.Protocol):
    """One exchange at a time. Reading raises ConnectionError if the answer breaks off."""

    def __init__(self) -> None:
        self.status = 0
        self.is_open = True
        self.is_reusable = False
        self.idle_since = 0.0
        self._body: list[bytes] = []
        self.on_body = self._body.append
        self._parser = httptools.HttpResponseParser(self)
        self._is_complete = False
        self._sink: Sink | None = None
        self._waiter: asyncio.Future[None] | None = None

    async def ask(self, head: bytes, body: bytes) -> None:
        """Returns when the status has come."""
        self.status, self._is_complete, self.is_reusable = 0, False, False
        if self.is_open:
            self._transport.writelines((head, body))
        while not self.status:
            await self._news()

    async def pour(self, sink: Sink) -> None:
        """Pass the body on as it comes. `sink` is called by the transport, as waking a task costs more than a token."""
        if not self._pour(sink):
            self._sink = sink
            try:
                await self._news()
            finally:
                self._sink = None

    def close(self) -> None:
        self.is_open = False
        self._transport.abort()

    def _news(self) -> asyncio.Future[None]:
        if not self.is_open:
            raise ConnectionResetError
        self._waiter = self._loop.create_future()
        return self._waiter

    def _pour(self, sink: Sink) -> bool:
        """Returns whether that was the last."""
        data = b"".join(self._body)
        self._body.clear()
        return sink(data) or self._is_complete

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self._loop = cast("asyncio.Transport", transport), asyncio.get_running_loop()

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_open = False
        del self._parser  # It refers to this connection, and such a cycle would wait for the collector.
        if self._waiter and not self._waiter.done():
            self._waiter.set_exception(ConnectionResetError())

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.close()
        if (waiter := self._waiter) and not waiter.done():
            try:
                if not self._sink or self._pour(self._sink):
                    waiter.set_result(None)
            except Exception as error:
                waiter.set_exception(error)

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_message_complete(self) -> None:
        self._is_complete, self.is_reusable = True, self._parser.should_keep_alive()


class Connections:
    def __init__(self, place: Path | str, key: str | None) -> None:
        """`place` is a Unix socket, or a URL."""
        self.is_closed = False
        self._place = place
        self._url = urlsplit(place if isinstance(place, str) else "http://localhost")
        self._headers = f"Host: {self._url.netloc}\r\nContent-Type: application/json\r\n"
        self._headers += f"Authorization: Bearer {key}\r\n" if key else ""
        self._busy: set[Connection] = set()
        self._idle: Connection | None = None
        """One at most: each keeps one of llama-server's few threads waiting."""

    async def ask(self, method: str, path: str, body: bytes, headers: Mapping[str, str] | None) -> Connection:
        """Pass the result to `release`."""
        extra = "".join(f"{name}: {value}\r\n" for name, value in headers.items()) if headers else ""
        head = f"{method} {self._url.path}{path} HTTP/1.1\r\n{self._headers}{extra}Content-Length: {len(body)}\r\n\r\n"
        kept, self._idle = self._idle, None
        if kept and kept.is_open and time.monotonic() - kept.idle_since < REUSE_SECONDS:
            try:
                return await self._ask(kept, head.encode(), body)
            except ConnectionError:
                pass  # The server closed it just then.
        elif kept:
            kept.close()
        return await self._ask(await self._connect(), head.encode(), body)

    def release(self, connection: Connection, *, keep: bool) -> None:
        self._busy.discard(connection)
        if keep and connection.is_reusable and not (self._idle or self.is_closed):
            self._idle, connection.idle_since = connection, time.monotonic()
        else:
            connection.close()

    def close(self) -> None:
        self.is_closed = True
        for connection in filter(None, [*self._busy, self._idle]):
            connection.close()

    async def _ask(self, connection: Connection, head: bytes, body: bytes) -> Connection:
        self._busy.add(connection)
        try:
            if self.is_closed:
                connection.close()
            await connection.ask(head, body)
        except BaseException:
            self.release(connection, keep=False)
            raise
        return connection

    async def _connect(self) -> Connection:
        loop, url = asyncio.get_running_loop(), self._url
        if isinstance(self._place, Path):
            return (await loop.create_unix_connection(Connection, str(self._place)))[1]
        is_secure = url.scheme == "https"
        async with asyncio.timeout(CONNECT_SECONDS):
            port = url.port or (443 if is_secure else 80)
            return (await loop.create_connection(Connection, url.hostname or "", port, ssl=is_secure or None))[1]
