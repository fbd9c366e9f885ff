"""Running a call's requests, and writing their replies, whole or as a stream."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeAlias

from aiohttp import web

from warmslot.api.call import HttpCall
from warmslot.api.dialects.base import BuiltInDialect
from warmslot.api.responses import as_request_error
from warmslot.pipeline.context import Endpoint
from warmslot.pipeline.generation import Emit
from warmslot.plugin import Delta, Dialect, Reply, Request
from warmslot.tasks import Interrupter

Answer: TypeAlias = Callable[[Request, Emit | None], Coroutine[Any, Any, Reply]]

KEEP_ALIVE_SECONDS = 5.0
MAX_UNREAD_BYTES = 8 * 1024**2
MAX_UNREAD_SECONDS = 120
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def generate(call: HttpCall, dialect: Dialect) -> Any:
    async def answer(request: Request, emit: Emit | None) -> Reply:
        return await call.engine.answer(request, Endpoint.INFILL if dialect.infill else None, emit, dialect.stops)

    body = await dialect.read(call)
    direct = await dialect.answer_directly(body, call)
    if direct is not None:
        return direct
    requests = await call.requests_in(dialect, body)
    if dialect.streaming:
        return await Stream(dialect, answer).send(call.http)
    if dialect.answers_in_json:
        call.promise_json()
    replies = await _all(answer(request, None) for request in requests)
    if isinstance(dialect, BuiltInDialect) and any(reply.logprobs for reply in replies):
        return await asyncio.to_thread(dialect.whole, replies)  # It may have to parse megabytes of them.
    return dialect.whole(replies)


async def _all(choices: Iterable[Coroutine[Any, Any, Reply]]) -> list[Reply]:
    """The first failure ends the other choices."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(choice) for choice in choices]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


class Stream:
    """Generation fills a bounded buffer and never waits for the reader, so a slow reader holds no slot.

    The status is sent once the server has accepted the request, or the client has waited for a while: most
    errors then keep their own status.
    """

    def __init__(self, dialect: Dialect, answer: Answer) -> None:
        self._dialect = dialect
        self._answer = answer
        self._unsent = bytearray()
        self._changed = asyncio.Event()
        self._writing = Interrupter()
        self._has_begun = False

    async def send(self, http: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": self._dialect.content_type, **STREAM_HEADERS})
        work = asyncio.create_task(self._generate())
        work.add_done_callback(lambda _: self._changed.set())
        try:
            await self._wait(work)
            if not self._has_begun:
                await work
            async with self._writing.scope():
                await response.prepare(http)
                while self._unsent or not work.done():
                    data = self._unsent
                    self._unsent = bytearray()
                    async with asyncio.timeout(MAX_UNREAD_SECONDS):
                        await response.write(data)
                    await self._wait(work)
                await response.write_eof()
        except (ConnectionError, TimeoutError):
            if http.transport:
                http.transport.abort()
        finally:
            work.cancel()
        return response

    async def _wait(self, work: asyncio.Task[None]) -> None:
        """Until there is something to write, which after a quiet while is a keep-alive."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                if not work.done():
                    await self._changed.wait()
                self._changed.clear()
                return
        self._begin()
        self._put(self._dialect.keep_alive())

    async def _generate(self) -> None:
        try:
            replies = await _all(map(self._choice, range(len(self._dialect.requests))))
            self._put(self._dialect.end(replies))
        except Exception as error:
            if not self._has_begun:
                raise
            self._put(self._dialect.failure(as_request_error(error)))

    async def _choice(self, index: int) -> Reply:
        reply = await self._answer(self._dialect.requests[index], functools.partial(self._emit, index))
        self._begin()
        self._put(self._dialect.end_choice(index, reply))
        return reply

    def _emit(self, index: int, delta: Delta) -> None:
        self._begin()
        self._put(self._dialect.delta(index, delta))

    def _begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._changed.set()
            self._put(self._dialect.start())

    def _put(self, data: bytes) -> None:
        if self._unsent and len(self._unsent) + len(data) > MAX_UNREAD_BYTES:
            self._writing.interrupt(ConnectionResetError)
        if data:
            self._unsent += data
            self._changed.set()
