"""Telling a hung server from a slow one. `/health` stays 200 in a hang, so this goes by token progress."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

import psutil

from warmslot.errors import RequestError
from warmslot.llamacpp.process import Usage
from warmslot.llamacpp.supervisor import BUSY_CPU_SHARE, BUSY_PATIENCE, Server

log = logging.getLogger(__name__)

HEALTH_SECONDS = 5
IDLE_CPU_SHARE = 0.01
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
        mark, since, start = None, 0.0, Usage()
        while True:
            await asyncio.sleep(min(1, self._hang_seconds / 4))
            process, client = self._server.process, self._server.client
            if not (self._server.up and process and (usage := process.usage())):
                continue
            if not client.open_calls or mark != (process, client.progress):
                mark, since, start = (process, client.progress), time.monotonic(), usage
            fault = await self._fault(time.monotonic() - since, start, usage)
            if fault and mark == (self._server.process, client.progress):
                log.warning("%s: llama-server %s, and is being replaced.", self._server.name, fault)
                process.kill()

    async def _fault(self, silence: float, start: Usage, now: Usage) -> str | None:
        if self._max_memory and now.memory > self._max_memory:
            return f"is using {now.memory >> 20} MB, which is above `max_memory`"
        if now.memory - start.memory > self._silent_growth:
            return f"has taken {(now.memory - start.memory) >> 20} MB more with no progress"
        if silence < self._hang_seconds:
            return None
        cpu_share = (now.cpu_seconds - start.cpu_seconds) / silence
        patience = BUSY_PATIENCE if cpu_share > BUSY_CPU_SHARE else 1
        if silence > patience * max(self._allowance(), self._hang_seconds):
            return f"has made no progress for {silence:.0f} s"
        return "is frozen" if cpu_share < IDLE_CPU_SHARE and not await self._answers() else None

    async def _answers(self) -> bool:
        with contextlib.suppress(TimeoutError, RequestError):
            async with asyncio.timeout(min(HEALTH_SECONDS, self._hang_seconds)):
                await self._server.client.get("/health")
                return True
        return False
