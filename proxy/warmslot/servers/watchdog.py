"""Telling a hung server from a slow one. `/health` stays 200 in a hang, so this goes by token progress."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from warmslot.errors import RequestError
from warmslot.servers.supervisor import Server

log = logging.getLogger(__name__)

HEALTH_SECONDS = 5
IDLE_CPU_SHARE = 0.01
SILENT_GROWTH = 0.15
"""The share of the machine's memory that a server may take with no token to show for it."""


@dataclass(frozen=True, slots=True)
class _Usage:
    cpu_seconds: float
    memory: int


class Watchdog:
    """`allowance` gives the seconds that the server's present step of work could honestly take."""

    def __init__(
        self, server: Server, allowance: Callable[[], float], *, hang_seconds: float, max_memory: int | None
    ) -> None:
        self._server = server
        self._allowance = allowance
        self._hang_seconds = hang_seconds
        self._max_memory = max_memory
        self._silent_growth = SILENT_GROWTH * psutil.virtual_memory().total

    async def run(self) -> None:
        client = self._server.client
        mark, since, start = None, 0.0, _Usage(0, 0)
        while True:
            await asyncio.sleep(min(1, self._hang_seconds / 4))
            process = self._server.process
            if not (self._server.up and process and (usage := _usage(process.pid))):
                continue
            if not client.open_calls or mark != (process, client.progress):
                mark, since, start = (process, client.progress), time.monotonic(), usage
            fault = await self._fault(time.monotonic() - since, start, usage)
            if fault and mark == (self._server.process, client.progress):
                log.warning("%s: llama-server %s, and is being replaced.", self._server.name, fault)
                process.kill()

    async def _fault(self, silence: float, start: _Usage, now: _Usage) -> str | None:
        if self._max_memory and now.memory > self._max_memory:
            return f"is using {now.memory >> 20} MB, which is above `max_memory`"
        if now.memory - start.memory > self._silent_growth:
            return f"has taken {(now.memory - start.memory) >> 20} MB more with no progress"
        if silence < self._hang_seconds:
            return None
        if silence > self._allowance():
            return f"has made no progress for {silence:.0f} s"
        is_idle = now.cpu_seconds - start.cpu_seconds < IDLE_CPU_SHARE * silence
        return "is frozen" if is_idle and not await self._answers() else None

    async def _answers(self) -> bool:
        with contextlib.suppress(TimeoutError, RequestError):
            async with asyncio.timeout(min(HEALTH_SECONDS, self._hang_seconds)):
                await self._server.client.get("/health")
                return True
        return False


def _usage(pid: int) -> _Usage | None:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        cpu, memory = process.cpu_times(), process.memory_info()
        # Pages of the model's file come and go as the system likes. Only Linux says which those are.
        return _Usage(cpu.user + cpu.system, memory.rss - memory.shared if psutil.LINUX else 0)
    return None
