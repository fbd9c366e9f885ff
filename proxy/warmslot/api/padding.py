"""Keeping a client, and any proxy in between, waiting for an answer that is not streamed.

nginx gives up after 60 quiet seconds, and Node's `fetch` after 300. JSON may start with spaces, so those are sent
meanwhile. That fixes the status at 200, so they start late. `102 Processing` would not, but nginx and Python's
clients take it for the answer.
"""

import asyncio
import contextlib

from aiohttp import web

FIRST_SECONDS = 50.0
EVERY_SECONDS = 10.0


class Padding:
    def __init__(self, http: web.Request) -> None:
        self._http = http
        self._timer: asyncio.TimerHandle | None = None
        self._task: asyncio.Task[web.StreamResponse] | None = None
        self._is_over = asyncio.Event()

    def allow(self) -> None:
        self._timer = self._timer or asyncio.get_running_loop().call_later(FIRST_SECONDS, self._begin)

    def stop(self) -> None:
        self._is_over.set()
        if self._timer:
            self._timer.cancel()

    async def finish(self, whole: web.StreamResponse) -> web.StreamResponse:
        """After `stop`. An error that has lost its status breaks off, or SDKs would take it for a reply."""
        if not self._task:
            return whole
        response = await self._task
        assert isinstance(whole, web.Response)
        assert isinstance(whole.body, bytes)
        with contextlib.suppress(ConnectionError):
            await response.write(whole.body)
        if whole.status != 200 and self._http.transport:
            self._http.transport.close()
        return response

    def _begin(self) -> None:
        self._task = asyncio.create_task(self._pad())

    async def _pad(self) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "application/json", "X-Accel-Buffering": "no"})
        with contextlib.suppress(ConnectionError):
            await response.prepare(self._http)
            while not self._is_over.is_set():
                await response.write(b" ")
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._is_over.wait(), EVERY_SECONDS)
        return response
