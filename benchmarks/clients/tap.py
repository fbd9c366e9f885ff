"""A relay between a client and an endpoint, which notes what each request reused."""

import contextlib
import http.client
import http.server
import json
import threading
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Exchange:
    path: str
    request: str
    status: int
    request_id: str | None
    prompt_tokens: int
    cached_tokens: int


class Tap(http.server.ThreadingHTTPServer):
    def __init__(self, target_port: int) -> None:
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target_port = target_port
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.exchanges: list[Exchange] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        threading.Thread(target=self.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            self.shutdown()
            self.server_close()


class _Relay(http.server.BaseHTTPRequestHandler):
    server: Tap

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.target_port)) as connection:
            connection.request(self.command, self.path, body, dict(self.headers))
            response = connection.getresponse()
            answer = response.read()
        if body:
            identity = response.getheader("X-Request-Id")
            self.server.exchanges.append(Exchange(self.path, body.decode(), response.status, identity, *counts(answer)))
        with contextlib.suppress(ConnectionError):
            self.send_response(response.status)
            self.send_header("Content-Type", response.getheader("Content-Type", ""))
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

    do_GET = do_POST  # noqa: N815

    def log_message(self, format: str, *args: object) -> None:  # noqa: A002
        pass


def counts(answer: bytes) -> tuple[int, int]:
    """The prompt's tokens and those reused, from a chat, a message or a response, whole or streamed."""
    events = [line[6:] for line in answer.split(b"\n") if line.startswith(b"data: {")] or [answer]
    for event in map(json.loads, reversed(events)):
        if timings := event.get("timings"):
            return timings["cache_n"] + timings["prompt_n"], timings["cache_n"]
        usage = (event.get("response") or event.get("message") or event).get("usage") or {}
        if "input_tokens_details" in usage:
            return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
        if "cache_read_input_tokens" in usage:
            return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]
    return 0, 0
