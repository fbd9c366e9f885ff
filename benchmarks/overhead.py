"""The proxy's own CPU time and memory, in front of a fake server that answers at once."""

import asyncio
import contextlib
import itertools
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import aiohttp
import orjson
import psutil

from benchmarks.support import fake_server, serving
from benchmarks.tables import markdown
from warmslot.bench.prose import paragraphs
from warmslot.plugin import JSON

CHAT = "/v1/chat/completions"
CONTEXT = 2**21
ROUNDS = 5
CHUNKS, CHUNK_PAUSE = 300, 0.003
SIZES = {"10 KB": (10_000, 100), "300 KB": (300_000, 30)}
"""Bytes, and requests to a round."""
_PROSE = " ".join(paragraphs())


class Meter:
    """One proxy, called on kept connections."""

    def __init__(self, endpoint: serving.Endpoint, runner: asyncio.Runner) -> None:
        self.endpoint = endpoint
        self.runner = runner
        self._process = psutil.Process(endpoint.process.pid)
        self._serial = itertools.count()
        self.session = runner.run(self._open())

    async def _open(self) -> aiohttp.ClientSession:
        headers = {"Content-Type": "application/json"}
        return aiohttp.ClientSession(self.endpoint.url, headers=headers, connector=aiohttp.TCPConnector(limit=0))

    @property
    def megabytes(self) -> float:
        return self._process.memory_info().rss / 1e6

    def history(self, size: int) -> list[JSON]:
        """Grown turn by turn, so that Warmslot knows every reply in it. A turn is about 2 KB."""
        messages: list[JSON] = []
        for turn in range(max(size // 2000, 1)):
            start = turn * 1777 % (len(_PROSE) - 2000)
            messages.append({"role": "user", "content": f"{size} {_PROSE[start : start + min(size - 500, 1850)]}"})
            answer = orjson.loads(self.runner.run(self.post({"messages": messages, "max_tokens": 16})))
            messages.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})
        return messages

    def request_seconds(self, history: list[JSON], count: int) -> float:
        """Short turns on top of the history. Every tenth branches from it anew, so that the size stays."""

        async def ask() -> None:
            messages: list[JSON] = []
            for number in range(count):
                question = {"role": "user", "content": f"Q{next(self._serial)}"}
                messages = [*(messages if number % 10 else history), question]
                answer = orjson.loads(await self.post({"messages": messages, "max_tokens": 1}))
                messages.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})

        return self._cpu(lambda: self.runner.run(ask())) / count

    def chunk_seconds(self) -> float:
        """Four streams at once. What the requests themselves cost is included."""

        async def stream() -> None:
            answers = await asyncio.gather(*(self.post(self.slow_stream(CHUNKS, CHUNK_PAUSE)) for _ in range(4)))
            assert all(answer.count(b"data: ") >= CHUNKS for answer in answers), answers[0][-300:]

        return self._cpu(lambda: self.runner.run(stream())) / (4 * CHUNKS)

    def slow_stream(self, chunks: int, pause: float) -> JSON:
        messages = [{"role": "user", "content": f"{next(self._serial)} Go on"}]
        return {"messages": messages, "stream": True, "max_tokens": chunks, "fake_pause": pause}

    async def post(self, body: JSON) -> bytes:
        async with self.session.post(CHAT, data=orjson.dumps(body | {"model": "chat"})) as response:
            answer = await response.read()
        assert response.status == 200, answer
        return answer

    def _cpu(self, work: Callable[[], None]) -> float:
        before = self._cpu_seconds()
        work()
        time.sleep(0.05)  # For what goes on after a reply.
        return self._cpu_seconds() - before

    def _cpu_seconds(self) -> float:
        # Unlike the usual counters, these are not rounded to 10 ms.
        threads = list(Path(f"/proc/{self._process.pid}/task").glob("*/schedstat"))
        return sum(int(path.read_text().split()[0]) for path in threads) / 1e9 or sum(self._process.cpu_times()[:2])


@contextlib.contextmanager
def metered(cache: JSON | None = None, plugins: JSON | None = None, **model: int) -> Iterator[Meter]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="benchmark-")))
        keys = {"slots": 4, "context": CONTEXT} | model
        server = fake_server.program(folder)
        endpoint = serving.Warmslot(folder, keys, llama_server=server, cache=cache, plugins=plugins or {})
        runner = stack.enter_context(asyncio.Runner())
        meter = Meter(stack.enter_context(endpoint), runner)
        stack.callback(lambda: runner.run(meter.session.close()))
        yield meter


def _by_turns(*measures: Callable[[], float]) -> list[float]:
    """The median of each, measured in turn so that the machine's moods fall on all alike."""
    rounds = [[measure() for measure in measures] for _ in range(ROUNDS)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def cpu_report() -> str:
    with metered() as meter:
        turns = {f"A warm turn of {label}": (meter.history(size), count) for label, (size, count) in SIZES.items()}
        measures = {label: partial(meter.request_seconds, *turn) for label, turn in turns.items()}
        figures = _by_turns(*measures.values(), meter.chunk_seconds)
    rows = [
        [name, f"{1000 * seconds:.2f}"] for name, seconds in zip([*measures, "A streamed chunk"], figures, strict=True)
    ]
    return markdown(["Proxy CPU", "ms"], rows)


def memory_report(streams: int = 1000, requests: int = 100_000) -> str:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    with metered(slots=streams // 4, replicas=4, context=4096) as meter:
        rows = [[f"With {streams:,} open streams", f"{meter.runner.run(_with_streams(meter, streams)):.0f}"]]
    # Each snapshot has an entry in memory, so the store is small. Once the recent turns' 32 MB are full too, after
    # about 70,000 requests, only a leak would still grow.
    with metered(cache={"memory": "256KB", "disk": "256KB"}) as meter:
        history = meter.history(1000)
        for fifth in range(1, 6):
            meter.request_seconds(history, requests // 5)
            rows.append([f"After {fifth * requests // 5:,} requests", f"{meter.megabytes:.0f}"])
    return markdown(["Resident memory", "MB"], rows)


async def _with_streams(meter: Meter, count: int) -> float:
    async def open_stream() -> aiohttp.ClientResponse:
        response = await meter.session.post(CHAT, data=orjson.dumps(meter.slow_stream(400, 0.5)))
        while b'"content":" ' not in (line := await response.content.readline()):
            assert line, "a stream ended early"
        return response

    responses = await asyncio.gather(*(open_stream() for _ in range(count)))
    await asyncio.sleep(3)
    assert meter.endpoint.ok("/admin/status")["models"]["chat"]["in_flight"] == count
    megabytes = meter.megabytes
    for response in responses:
        response.close()
    return megabytes
