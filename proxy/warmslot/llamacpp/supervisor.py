"""Keeping one llama-server running."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from warmslot.errors import RequestError, SetupError
from warmslot.llamacpp.client import Client
from warmslot.llamacpp.log import ServerLog
from warmslot.llamacpp.process import Command, Process
from warmslot.plugin import JSON

log = logging.getLogger(__name__)

FIRST_BACKOFF = 0.25
MAX_BACKOFF = 30.0
STEADY_SECONDS = 60
"""A server that ran for this long is restarted as promptly as the first time."""


class Server:
    """A process on a private socket with a random key, started again whenever it ends."""

    def __init__(self, name: str, command: Command, runtime: Path) -> None:
        key = secrets.token_urlsafe(24)
        self.name = name
        self.socket = runtime / f"{secrets.token_hex(4)}.sock"
        self._command = replace(
            command,
            argv=[*command.argv, "--host", str(self.socket)],
            env={**command.env, "LLAMA_API_KEY": key},
        )
        self._supervision: asyncio.Task[None] | None = None
        self.client = Client(self.socket, key)
        self.process: Process | None = None
        self.log = ServerLog(command.log_file)
        self.props: JSON = {}
        self.up = False
        self.restarts = 0
        self.failure: str | None = None
        """Why the latest restart failed."""
        self.on_change: Callable[[], None] = lambda: None

    @property
    def context(self) -> int:
        """Tokens that one slot can hold."""
        return int(self.props["default_generation_settings"]["n_ctx"])

    @property
    def build(self) -> str:
        """Of the running process. The program may be a script, behind which the binary changes unseen."""
        return str(self.props.get("build_info", ""))

    async def start(self) -> None:
        await self._launch()
        self._supervision = asyncio.create_task(self._supervise())

    async def stop(self) -> None:
        if self._supervision:
            self._supervision.cancel()
            await asyncio.wait([self._supervision])
        self.up = False
        # A server that is generating ignores SIGTERM until its clients are gone.
        self.client.close()
        if self.process:
            await self.process.stop()
        self.socket.unlink(missing_ok=True)

    async def confirm(self) -> None:
        """After a lost connection, give the news of the server's end a moment to arrive."""
        if self.process and self.up:
            await asyncio.wait([self.process.ended], timeout=1)
            await asyncio.sleep(0)

    async def _launch(self) -> None:
        self.socket.unlink(missing_ok=True)
        self.process = process = await Process.start(self._command, self.log)
        while not process.ended.done():
            try:
                async with asyncio.timeout(5):
                    await self.client.get("/health")
                    self.props = await self.client.get("/props")
            except (RequestError, TimeoutError):
                await asyncio.wait([process.ended], timeout=0.02)
            else:
                self._become(up=True)
                return
        raise SetupError(f"Model `{self.name}` did not start: {process.cause}")

    async def _supervise(self) -> None:
        backoff = FIRST_BACKOFF
        while True:
            assert self.process
            started = time.monotonic()
            await asyncio.wait([self.process.ended])
            if time.monotonic() - started > STEADY_SECONDS:
                backoff = FIRST_BACKOFF
            self._become(up=False, failure=self.failure)
            log.warning("%s: %s\n  Starting it again in %g s.", self.name, self.process.cause, backoff)
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, MAX_BACKOFF)
            self.restarts += 1
            try:
                await self._launch()
            except (SetupError, OSError) as error:
                self._become(up=False, failure=str(error))

    def _become(self, *, up: bool, failure: str | None = None) -> None:
        self.up, self.failure = up, failure
        self.on_change()
