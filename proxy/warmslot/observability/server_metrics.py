"""The `llamacpp:` series of servers that run with `--metrics`, for dashboards that were made for a bare one."""

import asyncio
import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import orjson

from warmslot.errors import RequestError
from warmslot.llamacpp.supervisor import Server

SCRAPE_SECONDS = 3
"""A server answers only between batches."""
_LINE = re.compile(r"(?P<comment># \w+ )?(?P<name>llamacpp:\w+)(?:\{(?P<labels>.*)\})? (?P<value>.*)")
_QUEUE = "llamacpp:requests_deferred"


@dataclass(frozen=True)
class Scrape:
    text: str
    labels: dict[str, str]

    waiting: int
    """Requests wait in Warmslot, so the server's own queue is always empty."""


async def scraped(server: Server) -> str:
    with contextlib.suppress(RequestError, TimeoutError):
        async with asyncio.timeout(SCRAPE_SECONDS):
            return await server.client.text("/metrics")
    return ""


def merged(scrapes: Iterable[Scrape]) -> bytes:
    """Prometheus wants each series described once, with its samples together. Its parser would rename some."""
    series: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for scrape in scrapes:
        ours = [f"{name}={orjson.dumps(value).decode()}" for name, value in scrape.labels.items()]
        for line in filter(None, map(_LINE.fullmatch, scrape.text.splitlines())):
            name = line["name"]
            labels = ",".join(filter(None, [*ours, line["labels"]]))
            value = scrape.waiting if name == _QUEUE else line["value"]
            sample = f"{name}{{{labels}}} {value}" if labels else f"{name} {value}"
            series[name][line[0] if line["comment"] else sample] = None
    return "".join(f"{line}\n" for lines in series.values() for line in lines).encode()
