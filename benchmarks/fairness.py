"""Two keys on one busy server: how long a short request waits behind a batch, and how work follows the weights."""

import asyncio
import contextlib
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import aiohttp

from benchmarks.support import models, serving, talk
from benchmarks.tables import markdown

SLOTS, CONTEXT, QUEUED = 4, 1024, 200
WEIGHTS = {"ann": 2, "bob": 1}
# Neither the number of requests nor their prompts alone would give the right ratio.
SIZES = {"ann": (10, 4), "bob": (30, 2)}
"""Words asked, and tokens generated."""
OPEN, COUNTED = 16, 200


class Clients:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self.sent: list[asyncio.Task[None]] = []
        self.ended: list[tuple[str, int]] = []
        """Each request's key, and its evaluated and generated tokens."""

    async def ask(self, key: str, words: int, generated: int, seed: object) -> None:
        body = {"messages": [talk.user(talk.prose(f"{key} {seed}", words))], **talk.ENDLESS, "max_tokens": generated}
        async with self._session.post("/v1/chat/completions", json=body, headers={"x-api-key": key}) as response:
            timings = (await response.json())["timings"]
        self.ended.append((key, timings["prompt_n"] + timings["predicted_n"]))

    def queue(self, key: str) -> None:
        self.sent.append(asyncio.create_task(self.ask(key, *SIZES[key], len(self.sent))))

    async def until_ended(self, count: int) -> None:
        while len(self.ended) < count:
            done, _ = await asyncio.wait([one for one in self.sent if not one.done()], return_when="FIRST_COMPLETED")
            await asyncio.gather(*done)


@contextlib.asynccontextmanager
async def _clients(url: str) -> AsyncIterator[Clients]:
    connector, timeout = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout(total=1800)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout, raise_for_status=True) as session:
        clients = Clients(session)
        try:
            yield clients
        finally:
            for task in clients.sent:
                task.cancel()
            await asyncio.gather(*clients.sent, return_exceptions=True)


async def behind_a_batch(url: str) -> list[str]:
    """The batch's requests that end between sending a short one and its only token, and the seconds."""
    async with _clients(url) as clients:
        for _ in range(QUEUED + 3 * SLOTS):
            clients.queue("ann")
        await clients.until_ended(2 * SLOTS)
        before, started = len(clients.ended), time.perf_counter()
        await clients.ask("bob", 5, 1, "short")
        return [str(len(clients.ended) - 1 - before), f"{time.perf_counter() - started:.1f}"]


async def by_weight(url: str) -> list[str]:
    """Each key keeps `OPEN` requests running or waiting."""
    async with _clients(url) as clients:
        for key in [*WEIGHTS] * OPEN:
            clients.queue(key)
        for index in range(COUNTED):
            await clients.until_ended(index + 1)
            clients.queue(clients.ended[index][0])
        work: Counter[str] = Counter()
        for key, tokens in clients.ended[:COUNTED]:
            work[key] += tokens
        return [f"{work['ann'] / work['bob']:.2f}"]


def report(threads: int = 1) -> str:
    model, args = models.full_model(), ["--threads", str(threads)]
    keys = [{"key": name, "name": name, "weight": weight} for name, weight in WEIGHTS.items()]
    settings = {"model": model, "slots": SLOTS, "context": CONTEXT, "args": args}
    contenders: dict[str, Callable[[Path], serving.Endpoint]] = {
        "Warmslot": lambda folder: serving.Warmslot(folder, settings, api_keys=keys),
        "Bare": lambda folder: serving.Bare(folder, model, "-np", SLOTS, "-c", SLOTS * CONTEXT, *args),
    }
    rows = []
    for name, start in contenders.items():
        rows.append(row := [name])
        for measure in (behind_a_batch, by_weight):
            with tempfile.TemporaryDirectory(prefix="benchmark-") as scratch, start(Path(scratch)) as endpoint:
                row += asyncio.run(measure(endpoint.url))
    return markdown([f"{SLOTS} slots", f"Waited for, of {QUEUED} queued", "Seconds", "Work at weights 2:1"], rows)
