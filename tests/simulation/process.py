"""What stands in for a server's process, and for the HTTP connections to it."""

import asyncio
import contextvars
import itertools
import math
from collections import deque
from pathlib import Path

import aiohttp
import orjson

from tests.simulation import template
from tests.simulation.server import Server
from warmslot.llamacpp.process import Usage

SCOPE = contextvars.ContextVar("scope", default=None)
"""On whose behalf a task's calls are made."""


class Process:
    """In place of `llamacpp.process.Process`."""

    cause = "it was killed"

    def __init__(self, world, argv):
        self._world, self._loop, flags = world, asyncio.get_running_loop(), dict(itertools.pairwise([*argv, ""]))
        self.pid, self.socket = len(world.processes), flags["--host"]
        self.server = Server(world, flags, self.crash)
        self.ended = self._loop.create_future()
        self.is_alive, self.is_frozen, self.is_spinning = True, False, False
        self.calls = {}
        self._cpu_seconds = 0
        self._measured_at = world.clock.now
        self._inference = asyncio.create_task(self.server.run())
        Path(self.socket).touch()

    def usage(self, **_):
        is_stalled = self.server.stalled_until > self._world.clock.now and not self.is_spinning
        if self.server.is_working and not is_stalled:
            self._cpu_seconds += self._world.clock.now - self._measured_at
        self._measured_at = self._world.clock.now
        return Usage(self._cpu_seconds) if self.is_alive else None

    def kill(self):
        is_healthy = self.is_alive and not self.server.stalled_until
        self._world.require(not is_healthy, "a healthy server is replaced")
        self.crash()

    async def stop(self):
        self.crash()
        await asyncio.shield(self.ended)

    def crash(self):
        """Its connections break, and its end is noticed, in either order."""
        if self.is_alive:
            self.is_alive, random = False, self._world.random
            self._inference.cancel()
            self._loop.call_later(random.uniform(0, 0.02), self.ended.set_result, None)
            for call in self.calls:
                self._loop.call_later(random.uniform(0, 0.02), call.break_off)

    def freeze(self):
        self.is_frozen, self.server.stalled_until = True, math.inf

    def receive(self, call):
        body, server = call.body, self.server
        if not self.is_alive or self.is_frozen:
            return
        if call.path in ("/health", "/props", "/v1/models"):
            sizes = {"default_generation_settings": {"n_ctx": server.context}, "total_slots": len(server.slots)}
            call.answer(sizes | {"build_info": server.kind.build})
        elif call.path == "/apply-template":
            call.answer({"prompt": template.render(body)})
        elif call.path == "/tokenize":
            pairs = [(int.from_bytes(piece.encode()), piece) for piece in template.pieces(body["content"])]
            call.answer({"tokens": [{"id": n, "piece": piece} if body.get("with_pieces") else n for n, piece in pairs]})
        elif "input_extra" in body:
            call.refuse(501 if call.path == "/rerank" else 400, "not this")
        else:
            server.submit(call)


class Session:
    """In place of `aiohttp.ClientSession`."""

    def __init__(self, world, socket):
        self._world, self.closed = world, False
        self._process = next(process for process in world.processes if process.socket == socket)

    def request(self, method, url, data, **_):
        path = url.removeprefix("http://localhost")
        return Call(self._world, self._process, path, orjson.loads(data.getvalue()) if data else {})

    async def close(self):
        self.closed = True


class Call:
    """A response to the client, and a connection to the server."""

    def __init__(self, world, process, path, body):
        self._world, self._process = world, process
        self.path, self.body, self.content = path, body, self
        self.scope = None if body.get("prompt") == "." else SCOPE.get()
        self.status = None
        self.is_closed = self.has_failed_write = self.was_read = False
        self._chunks = deque()
        self._news = asyncio.Event()

    async def __aenter__(self):
        world, process = self._world, self._process
        if not process.is_alive:
            await asyncio.sleep(0)
            raise aiohttp.ClientOSError
        process.calls[self] = None
        world.note(process.pid, self.path, self.body.get("id_slot", ""), self.scope or "", str(self.body)[-60:])
        world.check_beliefs()
        world.clock.announce("call")
        # Even a call that is closed at once arrives.
        asyncio.get_running_loop().call_later(world.random.expovariate(1000), process.receive, self)
        try:
            await self._next()
        except BaseException:
            self.close()
            raise
        return self

    async def __aexit__(self, *_):
        self.close()

    async def iter_any(self):
        while await self._next():
            yield self._chunks.popleft()
        self.was_read = True

    def at_eof(self):
        return self.was_read

    async def readany(self):
        if await self._next():
            return self._chunks.popleft()
        self.was_read = True
        return b""

    def close(self):
        self.is_closed = True
        self._process.calls.pop(self, None)

    def answer(self, body, status=200):
        self._write(orjson.dumps(body), status)
        self.end()

    def send(self, event):
        self._write(b"data: " + orjson.dumps(event) + b"\n\n")

    def refuse(self, status, message, **fields):
        error = {"error": {"code": status, "message": message, **fields}}
        self.send(error) if self.status else self.answer(error, status)

    def end(self):
        self._write(b"")

    def break_off(self):
        self._write(None)

    def _write(self, chunk, status=200):
        if chunk is not None and not self._process.is_alive:
            return
        self.status, self.has_failed_write = self.status or status, self.is_closed
        self._chunks.append(chunk)
        self._news.set()

    async def _next(self):
        if not self._chunks:
            self._news.clear()
            await self._news.wait()
        if self._chunks[0] is None:
            raise aiohttp.ServerDisconnectedError
        return self._chunks[0]
