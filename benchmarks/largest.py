"""Large requests: how long each holds the event loop, and how much memory it takes.

The loop is timed from inside Warmslot, in the CPU time of all its threads, since any of them may hold the GIL.
Other work on the machine does not count.
"""

import contextlib
import socket
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import orjson

from benchmarks.support import fake_server, serving
from benchmarks.tables import markdown
from warmslot.plugin import JSON
from warmslot.validation.text_size import MAX_HISTORY, MAX_REST

MB = 1024**2
CHAT = "/v1/chat/completions"
CONTEXT = 131_072
SENTENCE = 'The "river" runs past the mill, and the miller counts 12 sacks.\n'

STOPWATCH = """
import asyncio, time
from warmslot.plugin import Plugin, Route, hook

class Stopwatch(Plugin):
    longest, task = 0, None

    async def tick(self):
        while True:
            before = time.process_time()
            await asyncio.sleep(0.001)
            self.longest = max(self.longest, time.process_time() - before)

    async def toggle(self, call):
        if self.task:
            self.task.cancel()
        self.task = None if self.task else asyncio.create_task(self.tick())
        return {"seconds": self.longest}

    @hook
    def register_routes(self):
        return [Route("GET", "/stopwatch", self.toggle)]
"""


def _text(size: int, sentence: str = SENTENCE) -> str:
    return sentence * (size // len(orjson.dumps(sentence)))


def _chat(*contents: Any, **fields: Any) -> JSON:
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[at % 2], "content": one} for at, one in enumerate(contents)], **fields}


def _agent(calls: int, result: str = SENTENCE) -> JSON:
    body = _chat("Go on.")
    for at in range(calls):
        call = {"id": f"c{at}", "type": "function", "function": {"name": "read", "arguments": f'{{"line": {at}}}'}}
        body["messages"] += (
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": f"c{at}", "content": result},
        )
    return body


def _tools(count: int) -> JSON:
    schema = {
        "type": "object",
        "properties": {f"p{at}": {"type": "string", "description": "A path."} for at in range(8)},
    }
    tools = [{"type": "function", "function": {"name": f"t{at}", "parameters": schema}} for at in range(count)]
    return _chat("Hi", tools=tools)


def _rows(size: int) -> str:
    return orjson.dumps([{"id": at, "price": 3.5, "name": "mill"} for at in range(size // 48)]).decode()


Shape = tuple[str, Callable[[int], JSON], tuple[int, int, int]]
"""A route, the body for a size, and three sizes: a usual one, ten times that, and the largest within the limits."""

SHAPES: dict[str, Shape] = {
    "One message, bytes": (CHAT, lambda n: _chat(_text(n)), (300_000, 3_000_000, 63 * MB)),
    "One message in Chinese, bytes": (
        CHAT,
        lambda n: _chat(_text(n, "河水流过磨坊。" * 9)),
        (300_000, 3_000_000, 63 * MB),
    ),
    "A tool result of JSON, bytes": (CHAT, lambda n: _agent(1, _rows(n)), (300_000, 3_000_000, 60 * MB)),
    "Messages": (CHAT, lambda n: _chat(*map(str, range(n))), (201, 2_001, 9_999)),
    "Messages, with `n: 64`": (CHAT, lambda n: _chat(*map(str, range(n)), n=64), (21, 201, 2_701)),
    "One message with `n: 64`, bytes": (CHAT, lambda n: _chat(_text(n), n=64), (10_000, 100_000, 1_000_000)),
    "Tool calls": (CHAT, _agent, (100, 1_000, 4_999)),
    "Tools": (CHAT, _tools, (50, 500, 1_000)),
    "Anthropic's messages": ("/v1/messages", lambda n: _chat(*map(str, range(n))), (201, 2_001, 9_999)),
    "Responses' items": (
        "/v1/responses",
        lambda n: {"input": _chat(*map(str, range(n)))["messages"]},
        (201, 2_001, 9_999),
    ),
    "Token ids": ("/completion", lambda n: {"prompt": [1000] * n}, (67_000, 670_000, 2**20 - 10)),
    "Token ids, beyond the limit": ("/completion", lambda n: {"prompt": [1000] * n}, (0, 0, 5_000_000)),
    "Inputs to embed": ("/v1/embeddings", lambda n: {"input": [_text(2000)] * n}, (100, 1_000, 2_048)),
}


def _turns(size: int, count: int = 9_999) -> JSON:
    return _chat(*(f"{at} {_text(size // count - 48)}" for at in range(count)))


def _described(size: int, count: int = 1_000) -> list[JSON]:
    return [{"name": f"t{at}", "description": _text(size // count - 128)} for at in range(count)]


def _functions(size: int) -> JSON:
    return _chat("Hi", tools=[{"type": "function", "function": one} for one in _described(size)])


def _data(kind: str, size: int) -> str:
    return f"data:{kind};base64,{'YSBi' * (size // 4)}"


def _as_input(body: JSON) -> JSON:
    return {"input": body["messages"]}


def _called(size: int) -> JSON:
    body = _agent(1)
    function = body["messages"][1]["tool_calls"][0]["function"]
    function["arguments"] = orjson.dumps({"text": "a b " * (size // 4)}).decode()
    return body


FULL: dict[str, tuple[str, Callable[[int], JSON]]] = {
    "Chat: an emoji in one message": (CHAT, lambda n: _chat(_text(n) + "🙂")),
    "Chat: 9,999 messages": (CHAT, _turns),
    "Chat: 1,000 tools": (CHAT, _functions),
    "Chat: `n: 64`": (CHAT, lambda n: _turns(n) | {"n": 64}),
    "Chat: a call's arguments": (CHAT, _called),
    "Chat: a picture": (CHAT, lambda n: _chat([{"type": "image_url", "image_url": {"url": _data("image/png", n)}}])),
    "Chat: a file": (CHAT, lambda n: _chat([{"type": "file", "file": {"file_data": _data("text/plain", n)}}])),
    "Chat: an unknown field": (CHAT, lambda n: _chat("Hi", unknown=_text(n))),
    "Chat: the longest text that is read": (CHAT, lambda n: _chat("河" * min(n, MAX_HISTORY - 100))),
    "Chat: the most tools that are read": (CHAT, lambda n: _functions(min(n, MAX_REST))),
    "Messages: one message": ("/v1/messages", lambda n: _chat(_text(n))),
    "Messages: 9,999 messages": ("/v1/messages", _turns),
    "Messages: 1,000 tools": ("/v1/messages", lambda n: _chat("Hi", tools=_described(n))),
    "Responses: one message": ("/v1/responses", lambda n: {"input": _text(n)}),
    "Responses: 9,999 messages": ("/v1/responses", lambda n: _as_input(_turns(n))),
    "Responses: 1,000 tools": (
        "/v1/responses",
        lambda n: {"input": "Hi", "tools": [{"type": "function", **one} for one in _described(n)]},
    ),
    "Ollama: one message": ("/api/chat", lambda n: _chat(_text(n), model="chat", stream=False)),
    "Ollama: 9,999 messages": ("/api/chat", lambda n: _turns(n) | {"model": "chat", "stream": False}),
    "Ollama: 1,000 tools": ("/api/chat", lambda n: _functions(n) | {"model": "chat", "stream": False}),
    "A raw prompt": ("/completion", lambda n: {"prompt": _text(n)}),
    "Counting tokens": ("/v1/messages/count_tokens", lambda n: _chat(_text(n))),
    "2,048 inputs to embed": ("/v1/embeddings", lambda n: {"input": [_text(n // 2048)] * 2048}),
    "Rendering": ("/apply-template", lambda n: _chat(_text(n))),
}
"""Further ways to fill a body to its limit."""


@contextlib.contextmanager
def _warmslot() -> Any:
    with tempfile.TemporaryDirectory(prefix="benchmark-") as scratch:
        folder = Path(scratch)
        (folder / "stopwatch.py").write_text(STOPWATCH)
        settings: dict[str, Any] = {
            "llama_server": fake_server.program(folder),
            "plugins": {"stopwatch": {"path": "stopwatch.py"}},
        }
        with serving.Warmslot(folder, {"slots": 4, "context": CONTEXT}, **settings) as warmslot:
            yield warmslot


def peak_megabytes(warmslot: Any) -> int:
    status = Path(f"/proc/{warmslot.process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) // 1024


def measure(path: str, make: Callable[[int], JSON], size: int) -> str:
    """Each request meets a new Warmslot that has had a small one, so its peak of memory is its own."""
    limit = {"max_output_tokens" if "responses" in path else "max_tokens": 1}
    body = orjson.dumps(make(size) | limit)
    with _warmslot() as warmslot:
        warmslot.call(path, make(101 if size > 101 else 1) | limit)
        warmslot.ok("/stopwatch")
        status, _ = warmslot.call(path, body)
        warmslot.settle()
        held = warmslot.ok("/stopwatch")["seconds"]
        refusal = "" if status == 200 else f" ({status})"
        return f"{size:,}: {1000 * held:.0f} ms, {peak_megabytes(warmslot)} MB{refusal}"


def stalled_uploads(count: int = 30, size: int = 30 * MB) -> str:
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size + 1}\r\n\r\n".encode()
    with _warmslot() as warmslot, contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(socket.create_connection(("127.0.0.1", warmslot.port))).sendall(head + b" " * size)
        status, _ = warmslot.call(CHAT, _chat("Hi", max_tokens=1))
        peak = peak_megabytes(warmslot)
        return f"{count} uploads of {size // MB} MB that stop short: {peak} MB. A chat beside them: {status}."


def crowd(count: int = 12, size: int = 63 * MB) -> str:
    body = orjson.dumps(_chat(_text(size), max_tokens=1))
    with _warmslot() as warmslot, ThreadPoolExecutor(count) as pool:
        statuses = sorted(pool.map(lambda _: warmslot.call(CHAT, body)[0], range(count)))
        return f"{count} bodies of {size // MB} MB at once: {peak_megabytes(warmslot)} MB. Statuses: {statuses}."


def report() -> str:
    rows = [
        [name, *(measure(path, make, size) if size else "" for size in sizes)]
        for name, (path, make, sizes) in SHAPES.items()
    ]
    table = markdown(["Size: longest hold, peak memory (status)", "Usual", "Ten times", "Largest"], rows)
    full = markdown(["Body", "Hold, memory"], [[name, measure(*shape, 63 * MB)] for name, shape in FULL.items()])
    return f"{table}\n\n{full}\n\n{stalled_uploads()}\n\n{crowd()}"
