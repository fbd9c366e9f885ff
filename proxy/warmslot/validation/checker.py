"""Validating a reply against the client's schema, in a child process."""

import asyncio
import contextlib
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import orjson

from warmslot.platform import processes
from warmslot.plugin import Schema

QUICK_SECONDS = 0.05
MAX_SECONDS = 1.0
MAX_MEMORY = 512 * 1024**2

_PROGRAM = Path(__file__).with_name("checker_process.py")


@dataclass(frozen=True, slots=True)
class Violation:
    place: str
    """Where the broken rule stands in the request."""

    message: str
    """It quotes the reply, so it is only for the model and the client."""

    is_strict: bool


class _Checker:
    """A process, and the thread that talks to it. The process ends when ours does, as its input then closes."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._thread = ThreadPoolExecutor(1, "checker")
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if not self._process:
            self._thread.submit(self._running)

    async def ask(self, schema: bytes, text: str) -> list[list[str]] | None:
        """None if it ran out of time."""
        return await asyncio.wrap_future(self._thread.submit(self._exchange, schema, text))

    def _running(self) -> subprocess.Popen[bytes]:
        if not self._process or self._process.poll() is not None:
            self._process = processes.start_python(str(_PROGRAM), str(self._seconds))
            processes.limit_memory(self._process.pid, MAX_MEMORY)
        return self._process

    def _exchange(self, schema: bytes, text: str) -> list[list[str]] | None:
        process = self._running()
        assert process.stdin
        assert process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(b"%b\n%b\n" % (schema, orjson.dumps(text)))
            process.stdin.flush()
        if answer := process.stdout.readline():
            return orjson.loads(answer)  # type: ignore[no-any-return]
        process.communicate()
        return None


# A check that proves slow moves to a queue of its own, so that it holds up no ordinary one.
_quick = _Checker(QUICK_SECONDS)
_slow = _Checker(MAX_SECONDS)


def start() -> None:
    """Have the process import its libraries while the model writes."""
    _quick.start()


async def violations(schema: Schema, text: str) -> list[Violation]:
    """A text that can't be shown to be valid counts as broken."""
    found = await _quick.ask(schema.encoded, text)
    if found is None:
        found = await _slow.ask(schema.encoded, text)
    if found is None:
        found = [["", f"it could not be checked against this schema in {MAX_SECONDS:g} s"]]
    return [Violation(schema.param + path, message, schema.is_strict) for path, message in found]
