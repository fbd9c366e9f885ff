"""llama-server's own chat page."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web

from warmslot.api.call import HttpCall
from warmslot.api.routes.page import PAGE_HEADERS, example_for
from warmslot.api.streaming import MAX_UNREAD_SECONDS
from warmslot.errors import RequestError
from warmslot.llamacpp.errors import ServerLostError
from warmslot.llamacpp.flags import UserFlags
from warmslot.models.deployment import Deployment
from warmslot.platform import sockets
from warmslot.plugin import Rights, Route
from warmslot.slots.backend import LocalBackend

_NAME = r"[A-Za-z0-9_-][A-Za-z0-9_.-]*"
_FILE = rf"(?:_app/(?:{_NAME}/)*)?{_NAME}\.(?:html|js|css|json|webmanifest|ico|png|svg|woff2|wasm)"
_SENT = ("Accept-Encoding", "If-None-Match")
_RETURNED = ("Content-Type", "Content-Encoding", "ETag", "Cross-Origin-Embedder-Policy", "Cross-Origin-Opener-Policy")
CHUNK_BYTES = 64 * 1024


async def _home(call: HttpCall) -> web.StreamResponse:
    """Where there is no chat page, a plain one stands in. Ollama's clients send a HEAD to see that we are up."""
    from warmslot.observability import page

    reason = ""
    if call.http.method == "GET":
        _require_page(call)
        try:
            return await _file(call)
        except RequestError as error:
            if "json" in call.http.headers.get("Accept", ""):
                raise
            reason = "This build of llama-server has no chat page." if error.status == 404 else error.message
    text = page.render_home(reason, example_for(call, needs_key=not call.caller.admin))
    return web.Response(text=text, content_type="text/html", headers=PAGE_HEADERS)


async def _file(call: HttpCall) -> web.StreamResponse:
    _require_page(call)
    http = call.http
    headers = {"Accept-Encoding": "identity"} | {name: http.headers[name] for name in _SENT if name in http.headers}
    path = "/" + call.params.get("page_file", "").removesuffix("index.html")
    async with _fetched(_any_local(call), path, headers) as file:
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


def _require_page(call: HttpCall) -> None:
    models = [one for one in call.engine.deployments.values() if not one.config.is_remote]
    if models and not any(map(_shows_page, models)):
        raise RequestError("There is no chat page, as --no-ui turns it off.", status=404)


def _shows_page(deployment: Deployment) -> bool:
    return UserFlags.parse(deployment.config.args).shows_page


def _any_local(call: HttpCall) -> LocalBackend:
    """No server is started for the page: looking changes nothing."""
    call.engine.find(None)
    for deployment in call.engine.deployments.values():
        if deployment.local and not deployment.outage and _shows_page(deployment):
            return deployment.local
    message = "llama-server's chat page needs a server on this machine, and none is running."
    raise RequestError(message, status=503, code="not_loaded")


@contextlib.asynccontextmanager
async def _fetched(backend: LocalBackend, path: str, headers: dict[str, str]) -> AsyncIterator[aiohttp.ClientResponse]:
    """Asked for without the server's key, so that only what it serves to anyone can come back."""
    server = await backend.slots.live_server()
    connector = sockets.connector(server.socket)
    async with aiohttp.ClientSession(connector=connector, auto_decompress=False) as session:
        try:
            response = await session.get(f"http://localhost{path}", headers=headers, allow_redirects=False)
        except (aiohttp.ClientError, OSError) as error:
            raise ServerLostError(type(error).__name__) from error
        async with response:
            yield response


ROUTES = [Route("GET", "/", _home, Rights.PAGE), Route("GET", f"/{{page_file:{_FILE}}}", _file, Rights.PAGE)]
