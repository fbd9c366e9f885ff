"""Keeping one llama-server running."""

import asyncio
import contextlib
import logging
import os
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path

from warmslot.errors import RequestError, SetupError
from warmslot.llamacpp.client import Client
from warmslot.llamacpp.log import ServerLog
from warmslot.llamacpp.process import Command, Process, Usage
from warmslot.plugin import JSON
from warmslot.tasks import nap

log = logging.getLogger(__name__)

FIRST_BACKOFF = 0.25
MAX_BACKOFF = 30.0
STEADY_SECONDS = 60
"""A server that ran for this long is restarted as promptly as the first time."""
BUSY_CPU_SHARE = 0.1
BUSY_PATIENCE = 20
"""A server that is computing gets this many times as long. Some requests make it spin for ever, so not more."""
CRASH_LINES = 8
LOADING_BYTES = 1024**2
REFUSAL_SECONDS = 2
"""On macOS a healthy server refuses connections too, for the moment in which its backlog is full."""


class Server:
    """A process on a private socket with a random key, started again whenever it ends.

    Each process has its own socket and client, so a call that was meant for one can't reach its successor.
    """

    client: Client
    socket: Path

    def __init__(
        self,
        name: str,
        command: Command,
        runtime: Path,
        hang_seconds: float = 30,
        *,
        start_process: Callable[[Command, ServerLog], Awaitable[Process]] = Process.start,
        connect: Callable[[Path, str], Client] = Client,
    ) -> None:
        self.name = name
        self.hang_seconds = hang_seconds
        self._command = command
        self._runtime = runtime
        self._start_process = start_process
        self._connect = connect
        self._supervision: asyncio.Task[None] | None = None
        self.process: Process | None = None
        self.log = ServerLog(command.log_file)
        self.props: JSON = {}
        self.up = False
        self.is_held = False
        """Whether it has been silent for longer than its work explains. The watchdog may still give it time."""
        self.restarts = 0
        self.restart_flags: list[str] = []
        """Added to the command at each later start."""
        self.has_other_files = False
        """Whether it has been started, or is about to be, from other files than at first."""
        self.failure: str | None = None
        """Why the latest restart failed."""
        self.crash: str | None = None
        """Why the last process that served has ended."""
        self.crash_lines: list[str] = []
        """The end of that one's log, which restarts that fail would soon push out."""
        self._fault: str | None = None
        self.on_change: Callable[[], None] = lambda: None

    @property
    def context(self) -> int:
        """Tokens that one slot can hold."""
        return int(self.props["default_generation_settings"]["n_ctx"])

    @property
    def build(self) -> str:
        """Of the running process. The program may be a script, behind which the binary changes unseen."""
        return str(self.props.get("build_info", ""))

    @property
    def is_unreachable(self) -> bool:
        refused = self.client.refused_since
        return not os.access(self.socket, os.F_OK) or bool(refused and time.monotonic() - refused > REFUSAL_SECONDS)

    @property
    def is_healthy(self) -> bool:
        return self.up and not (self.is_held or self.is_unreachable)

    @property
    def outage(self) -> str | None:
        """Why it can't serve now."""
        if self.is_healthy:
            return None
        if self.up:
            return "llama-server makes no progress" if self.is_held else "llama-server can't be reached"
        return self.crash or "llama-server is not running"

    async def start(self) -> None:
        await self._launch()
        self._supervision = asyncio.create_task(self._supervise())

    async def stop(self) -> None:
        if self._supervision:
            self._supervision.cancel()
            await asyncio.wait([self._supervision])
        self._become(up=False, failure=self.failure or "The model has been unloaded.")
        if self.process:
            await self._disconnect()  # A server that is generating ignores SIGTERM until its clients are gone.
            await self.process.stop()

    async def confirm(self) -> None:
        """After a lost connection, give the news of the server's end a moment to arrive, or bring that end about."""
        process = self.process
        client = self.client
        if not (process and self.up):
            return
        while client.refused_since and not (process.ended.done() or self.is_unreachable):
            await asyncio.wait([process.ended], timeout=REFUSAL_SECONDS / 10)
            await client.answers_within(REFUSAL_SECONDS)  # A connection that is taken clears `refused_since`.
        if not process.ended.done() and self.is_unreachable:
            self.replace("can't be reached")
        await asyncio.wait([process.ended], timeout=1)
        await asyncio.sleep(0)

    def replace(self, fault: str) -> None:
        if self.process:
            log.warning("%s: llama-server %s, and is being replaced.", self.name, fault)
            self._fault = f"llama-server {fault}, and was ended"
            self.process.kill()

    async def _launch(self) -> None:
        key = secrets.token_urlsafe(24)
        socket = self._runtime / f"{secrets.token_hex(4)}.sock"
        argv = [*self._command.argv, *self.restart_flags, "--host", str(socket)]
        env = {**self._command.env, "LLAMA_API_KEY": key}
        try:
            self._command.prepare()
            self.process = process = await self._start_process(replace(self._command, argv=argv, env=env), self.log)
        except OSError as error:
            cause = f"{error.strerror or error}: {error.filename or self._runtime}"
            raise SetupError(f"Model `{self.name}` did not start: {cause}") from None
        self.socket = socket
        self.client = self._connect(socket, key)
        answering = asyncio.create_task(self._until_answering())
        hanging = asyncio.create_task(self._until_start_hangs(process))
        try:
            await asyncio.wait([answering, hanging, process.ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            hanging.cancel()
        if answering.done():
            self.log.is_serving = True
            self._become(up=True)
            return
        cause = f"llama-server has made no progress for {hanging.result():.0f} s" if hanging.done() else process.cause
        await self._disconnect()
        await process.stop()
        raise SetupError(f"Model `{self.name}` did not start: {cause}")

    async def _until_answering(self) -> None:
        started = time.monotonic()
        while True:
            with contextlib.suppress(RequestError, TimeoutError):
                async with asyncio.timeout(5):
                    await self.client.get("/health")
                    self.props = await self.client.get("/props")
                    return
            await asyncio.sleep(min(0.02 + (time.monotonic() - started) / 50, 0.5))

    async def _until_start_hangs(self, process: Process) -> float:
        """Loading may honestly take many minutes, but then the server reads, or its memory or its log grows."""
        silence = 0.0
        mark = Usage()
        line = None
        while True:
            silence += await nap(self.hang_seconds / 4)
            usage = process.usage(is_starting=True) or mark
            last = next(reversed(self.log.lines), None)
            moved = max(abs(usage.resident - mark.resident), usage.read - mark.read)
            if last != line or moved > LOADING_BYTES:
                silence = 0.0
                mark = usage
                line = last
            is_busy = usage.cpu_seconds - mark.cpu_seconds > BUSY_CPU_SHARE * silence
            if silence > self.hang_seconds * (BUSY_PATIENCE if is_busy else 1):
                return silence

    async def _disconnect(self) -> None:
        await self.client.close()
        with contextlib.suppress(OSError):
            self.socket.unlink()

    async def _supervise(self) -> None:
        backoff = FIRST_BACKOFF
        while True:
            assert self.process
            started = time.monotonic()
            await asyncio.wait([self.process.ended])
            if time.monotonic() - started > STEADY_SECONDS:
                backoff = FIRST_BACKOFF
            if self.up:
                self.crash = self._fault or self.process.cause
                self.crash_lines = list(self.log.lines)[-CRASH_LINES:]
            self._fault = None
            self._become(up=False, failure=self.failure)
            await self._disconnect()
            log.warning("%s: %s\n  Starting it again in %g s.", self.name, self.process.cause, backoff)
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, MAX_BACKOFF)
            self.restarts += 1
            try:
                await self._launch()
            except SetupError as error:
                self._become(up=False, failure=str(error))

    def _become(self, *, up: bool, failure: str | None = None) -> None:
        self.up = up
        self.failure = failure
        self.is_held = False
        self.has_other_files |= self._command.has_other_files()
        self.on_change()
