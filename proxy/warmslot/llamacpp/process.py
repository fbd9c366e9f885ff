"""One run of a server process."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from warmslot.llamacpp.log import ServerLog
from warmslot.platform import processes

TERM_SECONDS = 3


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    env: Mapping[str, str]
    cwd: Path
    log_file: Path | None = None

    prepare: Callable[[], None] = lambda: None
    """Called before each start. It may raise OSError."""

    has_other_files: Callable[[], bool] = lambda: False
    """Whether a file that it loads has changed since the command was made."""


@dataclass(frozen=True, slots=True)
class Usage:
    cpu_seconds: float = 0

    memory: int = 0
    """Without the pages of the model's file, which come and go as the system likes. Only Linux tells them apart."""

    resident: int = 0

    read: int = 0
    """Bytes, counted only during a start."""


class Process:
    def __init__(self, process: asyncio.subprocess.Process, log: ServerLog) -> None:
        self._process = process
        self._log = log
        log.begin()
        self.ended = asyncio.create_task(self._read_log())

    @classmethod
    async def start(cls, command: Command, log: ServerLog) -> "Process":
        process = await processes.start_guarded(
            command.argv,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            env=command.env,
            cwd=command.cwd,
        )
        return cls(process, log)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def cause(self) -> str:
        """Why the process ended, in the words of its log."""
        code = self._process.returncode or 0
        signal = processes.ending_signal(code)
        if signal:
            how = f"was ended by {signal}"
            lines = self._log.trouble
        else:
            how = f"exited with status {code}"
            lines = self._log.trouble or self._log.last_lines
        return "\n  ".join([f"llama-server {how}" + (":" if lines else ""), *lines])

    def usage(self, *, is_starting: bool = False) -> Usage | None:
        """None once it has ended."""
        with contextlib.suppress(psutil.Error):
            family = self._find_family() if is_starting else self._family
            members = [one for one in family if one.is_running()]
            times = [one.cpu_times() for one in members]
            memories = [one.memory_info() for one in members]
            return Usage(
                cpu_seconds=sum(one.user + one.system for one in times),
                memory=sum(map(processes.private_bytes, memories)),
                resident=sum(one.rss for one in memories),
                read=sum(map(processes.bytes_read, members)) if is_starting else 0,
            )
        return None

    def kill(self) -> None:
        self._end(force=True)

    async def stop(self) -> None:
        self._end(force=False)
        await asyncio.wait([self.ended], timeout=TERM_SECONDS)
        self.kill()
        await asyncio.shield(self.ended)

    @functools.cached_property
    def _family(self) -> list[psutil.Process]:
        """Finding children reads every process, so for a running server it is done once."""
        return self._find_family()

    def _find_family(self) -> list[psutil.Process]:
        """The server may be the child of a script."""
        parent = psutil.Process(self.pid)
        return [parent, *parent.children(recursive=True)]

    def _end(self, *, force: bool) -> None:
        if not self.ended.done():
            processes.end_group(self.pid, force=force)

    async def _read_log(self) -> None:
        assert self._process.stdout
        assert self._process.stdin
        try:
            while chunk := await self._process.stdout.read(65536):
                self._log.feed(chunk)
            self._log.end()
        finally:
            self._process.stdin.close()
        await self._process.wait()
