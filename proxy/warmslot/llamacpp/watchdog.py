"""Telling a hung server from a slow one. `/health` stays 200 in a hang, so this goes by token progress."""

import asyncio
import contextlib
import time
from collections.abc import Callable

import psutil

from warmslot.errors import RequestError
from warmslot.llamacpp.client import Client
from warmslot.llamacpp.process import Usage
from warmslot.llamacpp.supervisor import BUSY_CPU_SHARE, BUSY_PATIENCE, Server
from warmslot.tasks import Tasks

HEALTH_SECONDS = 5
IDLE_CPU_SHARE = 0.01
MAX_RENDERING_SECONDS = 3600
"""Some templates take quadratic time in the messages, and so minutes. One can also loop for ever."""
SILENT_GROWTH = 0.15
"""The share of the machine's memory that a server may take with no token to show for it."""


class Watchdog:
    """`allowance` gives the seconds that the server's present step of work could honestly take."""

    def __init__(self, server: Server, allowance: Callable[[], float], *, max_memory: int | None) -> None:
        self._server = server
        self._allowance = allowance
        self._hang_seconds = server.hang_seconds
        self._max_memory = max_memory
        self._silent_growth = SILENT_GROWTH * psutil.virtual_memory().total

    async def run(self) -> None:
        tasks = Tasks()
        tasks.spawn(self._call_while_idle())
        try:
            await self._watch()
        finally:
            await tasks.cancel()

    async def _call_while_idle(self) -> None:
        """Only a server with an open call is judged, and one may freeze or stop listening between requests."""
        while True:
            await asyncio.sleep(self._hang_seconds)
            if self._server.up and not self._server.client.open_calls:
                try:
                    await self._server.client.get("/health")
                except RequestError:
                    await self._server.confirm()

    async def _watch(self) -> None:
        mark, since, start = None, 0.0, Usage()
        while True:
            await asyncio.sleep(min(1, self._hang_seconds / 4))
            process, client = self._server.process, self._server.client
            if not (self._server.up and process and (usage := process.usage())):
                continue
            if self._server.is_unreachable:
                await self._server.confirm()
                continue
            if not client.open_calls or mark != (process, client.progress):
                mark, since, start = (process, client.progress), time.monotonic(), usage
            fault = await self._fault(time.monotonic() - since, start, usage)
            if fault and mark == (self._server.process, client.progress):
                self._server.replace(fault)

    async def _fault(self, silence: float, start: Usage, now: Usage) -> str | None:
        if self._max_memory and now.memory > self._max_memory:
            return f"is using {now.memory >> 20} MB, which is above `max_memory`"
        if now.memory - start.memory > self._silent_growth:
            return f"has taken {(now.memory - start.memory) >> 20} MB more with no progress"
        if silence < self._hang_seconds:
            return None
        cpu_share = (now.cpu_seconds - start.cpu_seconds) / silence
        patience = max(self._allowance(), self._hang_seconds)
        if cpu_share > BUSY_CPU_SHARE:
            patience = BUSY_PATIENCE * patience + _rendering_seconds(self._server.client)
        if silence > patience:
            return f"has made no progress for {silence:.0f} s"
        return "is frozen" if cpu_share < IDLE_CPU_SHARE and not await self._answers() else None

    async def _answers(self) -> bool:
        with contextlib.suppress(TimeoutError, RequestError):
            async with asyncio.timeout(min(HEALTH_SECONDS, self._hang_seconds)):
                await self._server.client.get("/health")
                return True
        return False


def _rendering_seconds(client: Client) -> float:
    """A chat that has been rendered for us is rendered once more, before its first token."""
    return MAX_RENDERING_SECONDS if client.renderings else min(4 * client.slowest_rendering, MAX_RENDERING_SECONDS)
