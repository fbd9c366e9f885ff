"""Telling a hung server from a slow one. `/health` stays 200 in a hang, so this goes by token progress."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from warmslot.errors import RequestError
from warmslot.llamacpp.client import Client
from warmslot.llamacpp.process import Usage
from warmslot.llamacpp.supervisor import BUSY_CPU_SHARE, BUSY_PATIENCE, Server
from warmslot.platform.machine import Memory
from warmslot.tasks import Tasks, nap

HEALTH_SECONDS = 5
HELD_SECONDS = 4
"""With no prompt to evaluate, a server is held if it is silent for this much longer than its step should take."""
IDLE_CPU_SHARE = 0.01
MAX_RENDERING_SECONDS = 3600
"""Some templates take quadratic time in the messages, and so minutes. One can also loop for ever."""
SILENT_GROWTH = 0.15
"""The share of the machine's memory that a server may take with no token to show for it."""


@dataclass(frozen=True, slots=True)
class Workload:
    """What a server has been given to do."""

    allowance: float = 0
    """The seconds that its present step of work could honestly take."""

    step: float | None = None
    """The same, when no prompt is being evaluated. None while one is, as a batch's time is hard to foretell."""

    is_deserted: bool = False
    """Whether it still has a request whose client has left."""


class Watchdog:
    def __init__(self, server: Server, workload: Callable[[], Workload], *, max_memory: int | None) -> None:
        self._server = server
        self._workload = workload
        self._hang_seconds = server.hang_seconds
        self._max_memory = max_memory
        self._silent_growth = SILENT_GROWTH * Memory.inspect().limit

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
        mark = None
        silence = 0.0
        start = last = Usage()
        while True:
            seconds = await nap(min(1, self._hang_seconds / 4))
            silence += seconds
            process = self._server.process
            client = self._server.client
            usage = process.usage() if process and self._server.up else None
            if not usage:
                continue
            if self._server.is_unreachable:
                await self._server.confirm()
                continue
            if client.has_compute_error:
                self._server.replace("has had a compute error")
                continue
            client.has_deserted_rendering &= _is_computing(last, usage, seconds)
            last = usage
            has_work = client.open_calls or client.has_deserted_rendering
            if not has_work or mark != (process, client.progress):
                mark = process, client.progress
                silence = 0.0
                start = usage
            fault = self._memory_fault(start, usage) or await self._progress_fault(silence, start, usage)
            if fault and mark == (self._server.process, client.progress):
                self._server.replace(fault)

    def _memory_fault(self, start: Usage, now: Usage) -> str | None:
        if self._max_memory and now.memory > self._max_memory:
            return f"is using {now.memory >> 20} MB, which is above `max_memory`"
        if now.memory - start.memory > self._silent_growth:
            return f"has taken {(now.memory - start.memory) >> 20} MB more with no progress"
        return None

    async def _progress_fault(self, silence: float, start: Usage, now: Usage) -> str | None:
        client = self._server.client
        self._server.is_held = False
        if silence < min(HELD_SECONDS, self._hang_seconds):
            return None
        workload = self._workload()
        patience = max(workload.allowance, self._hang_seconds)
        rendering = _rendering_seconds(client)
        expected = patience if workload.step is None else HELD_SECONDS + workload.step
        self._server.is_held = silence > expected + rendering
        if _is_computing(start, now, silence):
            is_deserted = workload.is_deserted or (client.has_deserted_rendering and not client.open_calls)
            if is_deserted and workload.step is not None and silence > expected:
                return f"has worked for {silence:.0f} s with no progress, for a client that has left"
            patience = BUSY_PATIENCE * patience + rendering
        if silence > patience:
            return f"has made no progress for {silence:.0f} s"
        is_idle = now.cpu_seconds - start.cpu_seconds < IDLE_CPU_SHARE * silence
        health_seconds = min(HEALTH_SECONDS, self._hang_seconds)
        if is_idle and silence >= self._hang_seconds and not await client.answers_within(health_seconds):
            return "is frozen"
        return None


def _is_computing(start: Usage, now: Usage, seconds: float) -> bool:
    return now.cpu_seconds - start.cpu_seconds > BUSY_CPU_SHARE * seconds


def _rendering_seconds(client: Client) -> float:
    """A chat that has been rendered for us is rendered once more, before its first token."""
    return MAX_RENDERING_SECONDS if client.renderings else min(4 * client.slowest_rendering, MAX_RENDERING_SECONDS)
