"""HTTP calls to one llama-server."""

import asyncio
import contextlib
import io
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import aiohttp
import orjson

from warmslot.errors import RequestError
from warmslot.llamacpp.errors import (
    ComputeError,
    ServerLostError,
    UnparsableReplyError,
    UnreachableError,
    UpstreamError,
)
from warmslot.llamacpp.views import Progress, SlotView
from warmslot.platform import sockets
from warmslot.plugin import JSON
from warmslot.tasks import Interrupter, give_way

Headers: TypeAlias = Mapping[str, str] | None
Listener: TypeAlias = Callable[[JSON], bool]

MAX_ANSWER_BYTES = 512 * 1024**2
MAX_EVENT_BYTES = 64 * 1024**2
CONNECT_SECONDS = 10
REUSE_SECONDS = 2
"""llama-server closes an idle connection after 5 s."""
_WITHOUT_INFERENCE = ("/apply-template", "/tokenize", "/detokenize")


def _open_session(place: Path | str, key: str | None) -> aiohttp.ClientSession:
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if key:
        headers["Authorization"] = f"Bearer {key}"
    return aiohttp.ClientSession(
        connector=_connector(place),
        headers=headers,
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


class EventParser:
    """Takes an event stream in any pieces, and gives back each event's data. llama-server puts that on one line."""

    def __init__(self) -> None:
        self._unfinished = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        *lines, rest = chunk.split(b"\n")
        if lines and self._unfinished:
            lines[0] = bytes(self._unfinished) + lines[0]
            self._unfinished.clear()
        self._unfinished += rest
        if len(self._unfinished) > MAX_EVENT_BYTES:
            raise ValueError(f"an event is longer than {MAX_EVENT_BYTES} bytes")
        return [line[5:].strip() for line in lines if line.startswith(b"data:")]


class Client:
    def __init__(
        self,
        place: Path | str,
        key: str | None,
        open_session: Callable[[Path | str, str | None], aiohttp.ClientSession] = _open_session,
    ) -> None:
        """`place` is a Unix socket, or a URL."""
        self._url = place if isinstance(place, str) else "http://localhost"
        self._session = open_session(place, key)
        self._calls = Interrupter()
        self.progress = 0
        """Rises whenever the server's inference loop shows that it has moved on."""
        self.renderings = 0
        """Open calls that run no inference: the server renders or tokenizes on a thread of their own."""
        self.has_deserted_rendering = False
        """Whether such a call was closed early. The server goes on with it, unseen but for its CPU time."""
        self.has_compute_error = False
        self.prefills: set[object] = set()
        """Open streams whose prompt the server is evaluating."""
        self.slowest_rendering = 0.0
        """In seconds."""
        self.refused_since: float | None = None
        """When the server began to refuse connections, if it has taken none since."""

    @property
    def open_calls(self) -> int:
        return len(self._calls)

    async def close(self) -> None:
        """Open calls and later ones raise `ServerLostError`."""
        self._calls.interrupt(lambda: ServerLostError("it has ended"))
        await self._session.close()

    async def get(self, path: str, headers: Headers = None) -> Any:
        async with self._request(path, None, headers) as response:
            return await self._json(response)

    async def text(self, path: str) -> str:
        async with self._request(path, None, None) as response:
            with self._blaming_server():
                return (await _read(response)).decode()

    async def post(self, path: str, body: JSON, headers: Headers = None) -> Any:
        is_rendering = path.startswith(_WITHOUT_INFERENCE)
        started = time.monotonic()
        self.renderings += is_rendering
        try:
            async with self._request(path, body, headers) as response:
                answer = await self._json(response)
        except asyncio.CancelledError:
            self.has_deserted_rendering |= is_rendering
            raise
        finally:
            self.renderings -= is_rendering
        if is_rendering:
            self.slowest_rendering = max(self.slowest_rendering, time.monotonic() - started)
        self.progress += not is_rendering or not self.open_calls
        return answer

    async def stream(self, path: str, body: JSON, listener: Listener, headers: Headers = None) -> None:
        """Give each event to `listener` until it returns True. That closes the connection, which cancels the work."""
        parser = EventParser()
        async with self._request(path, body, headers) as response:
            # The server promises keep-alive, yet closes after every stream.
            with contextlib.closing(response), contextlib.ExitStack() as stack:
                stack.callback(self.prefills.discard, response)
                while not response.content.at_eof():
                    with self._blaming_server():
                        events = parser.feed(await response.content.readany())
                    for data in events:
                        self.progress += 1
                        if data == b"[DONE]":
                            return
                        event = _event(data)
                        self._note_prefill(response, event)
                        if listener(event):
                            return

    async def answers_within(self, seconds: float) -> bool:
        with contextlib.suppress(RequestError, TimeoutError):
            async with asyncio.timeout(seconds):
                await self.get("/health")
                return True
        return False

    async def slots(self) -> list[SlotView]:
        try:
            return list(map(SlotView.of, await self.get("/slots")))
        except (LookupError, TypeError, AttributeError):
            raise UpstreamError("`/slots` has an unknown form", status=500) from None

    async def overwrite(self, slot: int | None, **fields: object) -> None:
        """Leave one token in a slot. Unlike erasing, this works with a projector, and drops checkpoints."""
        named = {} if slot is None else {"id_slot": slot}
        with contextlib.suppress(UnparsableReplyError):  # The token that it samples may be half a character.
            await self.post("/completion", {"prompt": ".", "n_predict": 1, "cache_prompt": False, **named, **fields})

    async def erase(self, slot: int) -> None:
        """It waits for a slot that is busy."""
        try:
            await self.post(f"/slots/{slot}?action=erase", {})
        except UpstreamError as error:
            if error.status != 501:
                raise
            await self.overwrite(slot)  # Build 9222 can't erase with a projector. There, this waits too.

    def _note_prefill(self, stream: object, event: JSON) -> None:
        progress = Progress.of(event.get("prompt_progress"))
        if progress and not progress.is_done:
            self.prefills.add(stream)
        else:
            self.prefills.discard(stream)

    @contextlib.asynccontextmanager
    async def _request(self, path: str, body: JSON | None, headers: Headers) -> AsyncIterator[aiohttp.ClientResponse]:
        await give_way()
        if self._session.closed:
            raise ServerLostError("it has ended")
        method = "GET" if body is None else "POST"
        data = None if body is None else io.BytesIO(orjson.dumps(body))
        async with self._calls.scope(), contextlib.AsyncExitStack() as stack:
            stack.push(self._note_error)
            with self._blaming_server():
                call = self._session.request(
                    method, self._url + path, data=data, headers=headers, allow_redirects=False
                )
                response = await stack.enter_async_context(call)
                self.refused_since = None
                if response.status != 200:
                    raise _refusal(response.status, await _read(response))
            yield response

    def _note_error(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.has_compute_error |= isinstance(error, ComputeError)

    async def _json(self, response: aiohttp.ClientResponse) -> Any:
        with self._blaming_server():
            return orjson.loads(await _read(response))

    @contextlib.contextmanager
    def _blaming_server(self) -> Iterator[None]:
        """Only for transport and parsing: a lost server counts against the request, so our errors must stay ours."""
        try:
            yield
        except aiohttp.ClientConnectorError as error:
            if isinstance(error.os_error, ConnectionRefusedError | FileNotFoundError):
                self.refused_since = self.refused_since or time.monotonic()
            raise UnreachableError(type(error).__name__) from error
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise ServerLostError(type(error).__name__) from error


def _connector(place: Path | str) -> aiohttp.BaseConnector:
    """Each idle connection keeps one of llama-server's few threads waiting, so only TLS is worth keeping one for."""
    if isinstance(place, Path):
        return sockets.connector(place)
    if place.startswith("https:"):
        return aiohttp.TCPConnector(limit=0, keepalive_timeout=REUSE_SECONDS)
    return aiohttp.TCPConnector(limit=0, force_close=True)


async def _read(response: aiohttp.ClientResponse) -> bytearray:
    answer = bytearray()
    async for chunk in response.content.iter_any():
        answer += chunk
        if len(answer) > MAX_ANSWER_BYTES:
            raise ValueError("the answer is too long")
    await give_way()
    return answer


def _event(data: bytes) -> JSON:
    try:
        event = orjson.loads(data)
    except ValueError as error:
        raise ServerLostError(type(error).__name__) from error
    if not isinstance(event, dict):
        raise ServerLostError("an event is not an object")
    if "error" in event:
        raise UpstreamError.of(500, event["error"])
    return event


def _refusal(status: int, answer: bytearray) -> UpstreamError:
    try:
        return UpstreamError.of(status, orjson.loads(answer)["error"])
    except (ValueError, KeyError, TypeError):
        return UpstreamError.of(status, answer[:200].decode(errors="replace"))
