"""HTTP calls to one llama-server."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import orjson

from warmslot.llamacpp.connections import Connection, Connections, Sink
from warmslot.llamacpp.errors import ServerLostError, UpstreamError
from warmslot.llamacpp.sse import EventParser
from warmslot.llamacpp.views import SlotView
from warmslot.plugin import JSON

Headers: TypeAlias = Mapping[str, str] | None
Listener: TypeAlias = Callable[[JSON], bool]

MAX_ANSWER_BYTES = 512 * 1024**2
_WITHOUT_INFERENCE = ("/apply-template", "/tokenize", "/detokenize")


class Client:
    def __init__(self, place: Path | str, key: str | None) -> None:
        """`place` is a Unix socket, or a URL."""
        self.open_calls = 0
        self.progress = 0
        """Rises whenever the server's inference loop shows that it has moved on."""
        self._connections = Connections(place, key)

    def close(self) -> None:
        self._connections.close()

    async def get(self, path: str, headers: Headers = None) -> Any:
        return _parsed(await self._call("GET", path, b"", headers))

    async def slots(self) -> list[SlotView]:
        try:
            return list(map(SlotView.of, await self.get("/slots")))
        except (LookupError, TypeError, AttributeError):
            raise UpstreamError("`/slots` has an unknown form", status=500) from None

    async def overwrite(self, slot: int | None, **fields: object) -> None:
        """Leave one token in a slot. Unlike erasing, this works with a projector, and drops checkpoints."""
        pin = {} if slot is None else {"id_slot": slot}
        await self.post("/completion", {"prompt": ".", "n_predict": 1, "cache_prompt": False, **pin, **fields})

    async def post(self, path: str, body: JSON, headers: Headers = None) -> Any:
        answer = _parsed(await self._call("POST", path, orjson.dumps(body), headers))
        self.progress += not path.startswith(_WITHOUT_INFERENCE) or not self.open_calls
        return answer

    async def stream(self, path: str, body: JSON, listener: Listener, headers: Headers = None) -> None:
        """Give each event to `listener` until it returns True. That closes the connection, which cancels the work."""
        feed = EventParser().feed

        def sink(chunk: bytes) -> bool:
            for data in feed(chunk):
                self.progress += 1
                if data == b"[DONE]":
                    return True
                event = orjson.loads(data)
                if "error" in event:
                    raise UpstreamError.of(500, event["error"])
                if listener(event):
                    return True
            return False

        await self._call("POST", path, orjson.dumps(body), headers, sink)

    async def _call(self, method: str, path: str, data: bytes, headers: Headers, sink: Sink | None = None) -> bytes:
        if self._connections.is_closed:
            raise ServerLostError("it is shutting down")
        self.open_calls += 1
        try:
            connection = await self._connections.ask(method, path, data, headers)
            try:
                return await _read(connection, sink)
            finally:
                # The server promises keep-alive, yet closes after every stream.
                self._connections.release(connection, keep=connection.status == 200 and not sink)
        except (OSError, ValueError) as error:
            raise ServerLostError(type(error).__name__) from error
        finally:
            self.open_calls -= 1


def _parsed(answer: bytes) -> Any:
    try:
        return orjson.loads(answer)
    except orjson.JSONDecodeError as error:
        raise ServerLostError(type(error).__name__) from error


async def _read(connection: Connection, sink: Sink | None) -> bytes:
    if sink and connection.status == 200:
        await connection.pour(sink)
        return b""
    pieces: list[bytes] = []
    size = 0

    def collect(piece: bytes) -> bool:
        nonlocal size
        pieces.append(piece)
        if (size := size + len(piece)) > MAX_ANSWER_BYTES:
            raise ValueError("the answer is too long")
        return False

    await connection.pour(collect)
    if connection.status != 200:
        raise _refusal(connection.status, b"".join(pieces))
    return b"".join(pieces)


def _refusal(status: int, answer: bytes) -> UpstreamError:
    try:
        return UpstreamError.of(status, orjson.loads(answer)["error"])
    except (ValueError, KeyError, TypeError):
        return UpstreamError.of(status, answer[:200].decode(errors="replace"))
