"""HTTP calls to one llama-server."""

import contextlib
from collections.abc import AsyncGenerator, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeAlias

import aiohttp
import orjson

from warmslot.errors import RequestError
from warmslot.plugin import JSON
from warmslot.servers.sse import EventParser

Headers: TypeAlias = Mapping[str, str] | None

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
    def __init__(self, connector: aiohttp.BaseConnector, url: str, key: str | None) -> None:
        self.open_calls = 0
        self.progress = 0
        """Rises whenever the server's inference loop shows that it has moved on."""
        self._url = url.rstrip("/")
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._session = aiohttp.ClientSession(
            connector=connector,
            headers=headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=10),
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
        )

    @classmethod
    def on_socket(cls, socket: Path, key: str) -> Self:
        # The server promises keep-alive, yet closes after every stream: no connection is used twice.
        return cls(aiohttp.UnixConnector(str(socket), force_close=True, limit=0), "http://localhost", key)

    @classmethod
    def at_url(cls, url: str, key: str | None, *, keep_alive: bool = False) -> Self:
        return cls(aiohttp.TCPConnector(force_close=not keep_alive, limit=0), url, key)

    async def close(self) -> None:
        await self._session.close()

    async def get(self, path: str, headers: Headers = None) -> Any:
        return await self._whole("GET", path, None, headers)

    async def post(self, path: str, body: JSON, headers: Headers = None) -> Any:
        answer = await self._whole("POST", path, orjson.dumps(body), headers)
        self.progress += not path.startswith(_WITHOUT_INFERENCE) or not self.open_calls
        return answer

    async def stream(self, path: str, body: JSON, headers: Headers = None) -> AsyncGenerator[JSON, None]:
        """The server's events. Closing the iterator closes the connection, which cancels the work."""
        parser = EventParser()
        with self._watching():
            async with self._request("POST", path, orjson.dumps(body), headers) as response:
                if response.status != 200:
                    raise _refusal(response.status, await response.read())
                while chunk := await response.content.readany():
                    self.progress += chunk.strip() != b":"  # Newer builds send that from another thread.
                    for data in parser.feed(chunk):
                        if data == b"[DONE]":
                            return
                        event = orjson.loads(data)
                        if "error" in event:
                            raise RefusalError(500, event["error"])
                        yield event

    async def _whole(self, method: str, path: str, data: bytes | None, headers: Headers) -> Any:
        with self._watching():
            async with self._request(method, path, data, headers) as response:
                answer = await response.read()
            if response.status != 200:
                raise _refusal(response.status, answer)
            return orjson.loads(answer)

    def _request(
        self, method: str, path: str, data: bytes | None, headers: Headers
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return self._session.request(method, self._url + path, data=data, headers=headers, allow_redirects=False)

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        if self._session.closed:
            raise ServerLostError("it is shutting down")
        self.open_calls += 1
        try:
            yield
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise ServerLostError(type(error).__name__) from error
        finally:
            self.open_calls -= 1


def _refusal(status: int, answer: bytes) -> RefusalError:
    try:
        return RefusalError(status, orjson.loads(answer)["error"])
    except (ValueError, KeyError, TypeError):
        return RefusalError(status, answer[:200].decode(errors="replace"))
