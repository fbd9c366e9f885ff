"""Running a call's requests, and writing their replies, whole or as a stream."""

import asyncio
import functools
import logging
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

import orjson
from aiohttp import HttpVersion11, web

from warmslot.api.dialects.base import Dialect
from warmslot.api.stops import Answerer, answer_until
from warmslot.errors import RequestError
from warmslot.pipeline.generation import Emit
from warmslot.plugin import JSON, Delta, Reply, Request

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 5.0
MAX_UNREAD_BYTES = 8 * 1024**2
MAX_UNREAD_SECONDS = 120
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


def json_response(body: Any, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


def error_response(error: RequestError, form: Callable[[RequestError], JSON]) -> web.Response:
    response = json_response(form(error), error.status)
    if error.retry_after:
        response.headers["Retry-After"] = str(error.retry_after)
    return response


def as_request_error(error: BaseException) -> RequestError:
    if isinstance(error, RequestError):
        return error
    log.error("A request failed unexpectedly", exc_info=error)
    return RequestError("Warmslot failed unexpectedly. The log has the details.", status=500, code="internal_error")


async def answer(http: web.Request, dialect: Dialect, answerer: Answerer) -> web.StreamResponse:
    if dialect.streaming:
        return await _Stream(http, dialect, answerer).run()
    replies = await _all(_reply(dialect, answerer, request, None) for request in dialect.requests)
    return json_response(dialect.whole(replies))


def _reply(dialect: Dialect, answerer: Answerer, request: Request, emit: Emit | None) -> Coroutine[Any, Any, Reply]:
    return answer_until(dialect.stops, answerer, request, emit) if dialect.stops else answerer(request, emit)


async def _all(choices: Iterable[Coroutine[Any, Any, Reply]]) -> list[Reply]:
    """The first failure ends the other choices."""
    first, *others = choices
    if not others:
        return [await first]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(choice) for choice in (first, *others)]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


class _Stream:
    """Generation never waits for the reader, so a slow one holds no slot.

    The status is sent once the server has accepted the request, or the client has waited for a while: most
    errors then keep their own status.
    """

    def __init__(self, http: web.Request, dialect: Dialect, answerer: Answerer) -> None:
        self._http = http
        self._dialect = dialect
        self._answerer = answerer
        self._unsent = bytearray()
        """What comes before the headers have gone."""
        self._outlet: asyncio.Transport | None = None
        self._is_chunked = http.version >= HttpVersion11
        self._opened = asyncio.Event()
        self._has_begun = self._has_ended = False
        self._quiet = True
        self._unread_ticks = 0
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._tick)

    async def run(self) -> web.StreamResponse:
        response = web.StreamResponse(headers=_STREAM_HEADERS)
        work = asyncio.create_task(self._generate())
        work.add_done_callback(lambda _: self._opened.set())
        try:
            await self._opened.wait()
            if not self._has_begun:
                await work
            await response.prepare(self._http)
            # Events go straight to the socket. Through aiohttp's writer, each would wake another task.
            self._outlet = self._http.transport
            self._send(bytes(self._unsent))
            await asyncio.wait([work])
            if error := work.exception():
                self._send(self._dialect.failure(as_request_error(error)))
            await response.write_eof()
        except ConnectionError:
            pass
        finally:
            self._timer.cancel()
            if not work.cancel() and not work.cancelled():
                work.exception()
        return response

    async def _generate(self) -> None:
        try:
            replies = await _all(self._choice(index) for index in range(len(self._dialect.requests)))
        finally:
            self._has_ended = True
        self._send(self._dialect.end(replies))

    async def _choice(self, index: int) -> Reply:
        emit = functools.partial(self._emit, index)
        reply = await _reply(self._dialect, self._answerer, self._dialect.requests[index], emit)
        self._open()
        self._send(self._dialect.end_choice(index, reply))
        return reply

    def _emit(self, index: int, delta: Delta) -> None:
        if not self._has_begun:
            self._open()
        self._send(self._dialect.delta(index, delta))

    def _open(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._opened.set()
            self._send(self._dialect.start())

    def _send(self, data: bytes) -> None:
        outlet = self._outlet
        if not outlet:
            self._unsent += data
        elif data and not outlet.is_closing():
            self._quiet = False
            outlet.write(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)
            if outlet.get_write_buffer_size() > MAX_UNREAD_BYTES:
                outlet.abort()

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._tick)
        outlet = self._outlet
        is_unread = outlet and not outlet.is_closing() and outlet.get_write_buffer_size()
        self._unread_ticks = self._unread_ticks + 1 if is_unread else 0
        if outlet and self._unread_ticks * KEEP_ALIVE_SECONDS > MAX_UNREAD_SECONDS:
            outlet.abort()
        elif self._quiet and not is_unread and not self._has_ended:
            self._open()
            self._send(self._dialect.keep_alive())
        self._quiet = True
