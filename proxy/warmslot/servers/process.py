"""One run of a server process, and its log."""

import asyncio
import contextlib
import os
import re
import signal
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from warmslot.servers.lifeline import guarded

TERM_SECONDS = 3
MAX_LINE = 400

_PREFIX = re.compile(r"^[\d.]+ (?=[A-Z] )")
_TROUBLE = re.compile(r"^E |error|failed|couldn't|out of memory|GGML_ASSERT|what\(\)", re.IGNORECASE)
# The server quotes prompts where they part, as text and as token ids, and replies that it can't parse.
_QUOTES_PROMPT = re.compile(r"\| (old|new): |\|[\d ]+$|Failed to parse input")


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    env: Mapping[str, str]
    cwd: Path


class Process:
    def __init__(self, process: asyncio.subprocess.Process, log: deque[str]) -> None:
        self._process = process
        self._log = log
        self._trouble: deque[str] = deque(maxlen=6)
        self._last_lines: deque[str] = deque(maxlen=3)
        self.ended = asyncio.create_task(self._read_log())

    @classmethod
    async def start(cls, command: Command, log: deque[str]) -> "Process":
        # A session of its own keeps the terminal's Ctrl-C from the server, which must outlast the drain.
        process = await asyncio.create_subprocess_exec(
            *guarded(command.argv),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            env=command.env,
            cwd=command.cwd,
            start_new_session=True,
        )
        return cls(process, log)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def cause(self) -> str:
        """Why the process ended, in the words of its log."""
        code = self._process.returncode or 0
        how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        lines = self._trouble or (self._last_lines if code >= 0 else ())
        return "\n  ".join([f"llama-server {how}" + (":" if lines else ""), *lines])

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    async def stop(self) -> None:
        self._signal(signal.SIGTERM)
        await asyncio.wait([self.ended], timeout=TERM_SECONDS)
        self.kill()
        await asyncio.shield(self.ended)

    def _signal(self, number: int) -> None:
        if not self.ended.done():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)

    async def _read_log(self) -> None:
        assert self._process.stdout
        assert self._process.stdin
        unfinished = b""
        in_quote = False
        try:
            while chunk := await self._process.stdout.read(65536):
                *lines, unfinished = (unfinished[:MAX_LINE] + chunk).split(b"\n")
                for raw in lines:
                    line, prefixed = _PREFIX.subn("", raw[:MAX_LINE].decode(errors="replace").rstrip())
                    if prefixed or "GGML_ASSERT" in line:
                        in_quote = bool(_QUOTES_PROMPT.search(line))
                    if line and not in_quote:
                        self._note(line)
            if unfinished:
                self._note(unfinished[:MAX_LINE].decode(errors="replace"))
        finally:
            self._process.stdin.close()
        await self._process.wait()

    def _note(self, line: str) -> None:
        self._log.append(line)
        self._last_lines.append(line)
        if _TROUBLE.search(line) and not line.startswith(("I ", " ")):
            self._trouble.append(line.removeprefix("E "))
