"""HTTP calls to one llama-server."""

import contextlib
from collections.abc import AsyncGenerator, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import orjson

from warmslot.errors import RequestError
from warmslot.plugin import JSON
from warmslot.servers.connections import Connection, Connections
from warmslot.servers.sse import EventParser

Headers: TypeAlias = Mapping[str, str] | None

MAX_ANSWER_BYTES = 512 * 1024**2
_WITHOUT_INFERENCE = ("/apply-template", "/tokenize", "/detokenize")


class ServerLostError(RequestError):
    """The server can't be reached, or broke off its answer."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"llama-server stopped answering: {cause}", status=502, code="server_lost")


class RefusalError(RequestError):
    """The server answered with an error."""

    def __init__(self, status: int, error: Any) -> None:
        details = dict(error) if isinstance(error, dict) else {"message": error}
        code, kind = details.pop("code", None), details.pop("type", None)
        super().__init__(
            str(details.pop("message", None) or f"llama-server answered with status {status}"),
            status=code if isinstance(code, int) and 400 <= code < 600 else status,
            code=code if isinstance(code, str) else kind,
            param=details.pop("param", None),
            details=details,
        )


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
        return await self._whole("GET", path, b"", headers)

    async def post(self, path: str, body: JSON, headers: Headers = None) -> Any:
        answer = await self._whole("POST", path, orjson.dumps(body), headers)
        self.progress += not path.startswith(_WITHOUT_INFERENCE) or not self.open_calls
        return answer

    async def stream(self, path: str, body: JSON, headers: Headers = None) -> AsyncGenerator[JSON, None]:
        """The server's events. Closing the iterator closes the connection, which cancels the work."""
        parser = EventParser()
        with self._watching():
            connection = await self._connections.ask("POST", path, orjson.dumps(body), headers)
            try:
                if connection.status != 200:
                    raise _refusal(connection.status, await _all_of(connection))
                while chunk := await connection.read():
                    self.progress += chunk.strip() != b":"  # Newer builds send that from another thread.
                    for data in parser.feed(chunk):
                        if data == b"[DONE]":
                            return
                        event = orjson.loads(data)
                        if "error" in event:
                            raise RefusalError(500, event["error"])
                        yield event
            finally:
                # The server promises keep-alive, yet closes after every stream.
                self._connections.release(connection, keep=False)

    async def _whole(self, method: str, path: str, data: bytes, headers: Headers) -> Any:
        with self._watching():
            connection = await self._connections.ask(method, path, data, headers)
            try:
                answer = await _all_of(connection)
            finally:
                self._connections.release(connection, keep=connection.status == 200)
            if connection.status != 200:
                raise _refusal(connection.status, answer)
            return orjson.loads(answer)

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        if self._connections.is_closed:
            raise ServerLostError("it is shutting down")
        self.open_calls += 1
        try:
            yield
        except (OSError, ValueError) as error:
            raise ServerLostError(type(error).__name__) from error
        finally:
            self.open_calls -= 1


async def _all_of(connection: Connection) -> bytes:
    pieces, size = [], 0
    while piece := await connection.read():
        pieces.append(piece)
        if (size := size + len(piece)) > MAX_ANSWER_BYTES:
            raise ValueError("the answer is too long")
    return b"".join(pieces)


def _refusal(status: int, answer: bytes) -> RefusalError:
    try:
        return RefusalError(status, orjson.loads(answer)["error"])
    except (ValueError, KeyError, TypeError):
        return RefusalError(status, answer[:200].decode(errors="replace"))
