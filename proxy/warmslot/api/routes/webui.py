"""llama-server's own chat page."""

import asyncio

import aiohttp
from aiohttp import web

from warmslot.api.routes.props import page_file
from warmslot.api.streaming import MAX_UNREAD_SECONDS
from warmslot.backends.local.backend import LocalBackend
from warmslot.engine.core import Engine
from warmslot.errors import RequestError

_NAME = r"[A-Za-z0-9_-][A-Za-z0-9_.-]*"
_FILE = rf"(?:_app/(?:{_NAME}/)*)?{_NAME}\.(?:html|js|css|json|webmanifest|ico|png|svg|woff2|wasm)"
_SENT = ("Accept-Encoding", "If-None-Match")
_RETURNED = ("Content-Type", "Content-Encoding", "ETag", "Cross-Origin-Embedder-Policy", "Cross-Origin-Opener-Policy")
CHUNK_BYTES = 64 * 1024

ROUTES = ("/", "/{page_file}")
"""As aiohttp names them."""


class ChatPage:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.routes = [web.get("/", self._file), web.get(f"/{{page_file:{_FILE}}}", self._file)]

    async def _file(self, http: web.Request) -> web.StreamResponse:
        headers = {"Accept-Encoding": "identity"} | {name: http.headers[name] for name in _SENT if name in http.headers}
        path = "/" + http.match_info.get("page_file", "").removesuffix("index.html")
        async with page_file(await self._runner(), path, headers) as file:
            if file.status in (401, 404):
                message = f"Not Found: {http.path[:100]}. This llama-server has no such file of a chat page."
                raise RequestError(message, status=404)
            kept = {name: file.headers[name] for name in _RETURNED if name in file.headers}
            response = web.StreamResponse(status=file.status, headers=kept | {"Cache-Control": "no-cache"})
            response.content_length = file.content_length
            try:
                async with asyncio.timeout(MAX_UNREAD_SECONDS):
                    await response.prepare(http)
                    while http.method == "GET" and (chunk := await file.content.read(CHUNK_BYTES)):
                        await response.write(chunk)
            except (OSError, aiohttp.ClientError):
                if http.transport:
                    http.transport.abort()
            return response

    async def _runner(self) -> LocalBackend:
        """Any server has the page. A request that lacks a needed key may neither start one nor join a queue."""
        engine = self._engine
        engine.find(None)
        if runner := next((one.runner for one in engine.deployments.values() if one.runner), None):
            return runner
        if not engine.setup.config.api_keys:
            async with engine.using(None) as backend:
                if isinstance(backend, LocalBackend):
                    return backend
        message = "The chat page comes from a llama-server on this machine, and none is running."
        raise RequestError(message, status=503, code="not_loaded")
