"""A server's log: all of it until the server gets requests, and from then on only what is known to quote none."""

import contextlib
import re
from collections import deque
from pathlib import Path

import orjson

from warmslot.llamacpp.safe_lines import last_words, safe_part

LINES = 500
START_LINES = 10_000
"""Some builds log a whole load for each trial of `--fit`."""
MAX_LINE = 400
MAX_RAW_LINE = 16 * 1024
LEFT_OUT = "(left out, as it may quote a request)"

_TIME = re.compile(r"^[\d.]+ (?=[A-Z] )")
_TROUBLE = re.compile(r"^E |error|failed|couldn't|out of memory|GGML_ASSERT|what\(\)", re.IGNORECASE)


class ServerLog:
    """It outlasts the server's processes. `copy` is a file that gets the same lines."""

    def __init__(self, copy: Path | None = None) -> None:
        self.lines: deque[str] = deque(maxlen=LINES)
        self._copy = copy
        self.begin()

    def begin(self) -> None:
        """A new process is about to write."""
        self.start_lines: deque[str] = deque(maxlen=START_LINES)
        self.trouble: deque[str] = deque(maxlen=6)
        self.last_lines: deque[str] = deque(maxlen=3)
        self.is_serving = False
        """It must be set before the server gets its first request."""
        self._unfinished = b""
        self._last_words: deque[str] = deque(maxlen=4)

    def feed(self, chunk: bytes) -> None:
        *whole, rest = (self._unfinished + chunk).split(b"\n")
        self._unfinished = rest[:MAX_RAW_LINE]
        lines = [line[:MAX_LINE] for raw in whole for line in _lines_of(raw) if line and not line.startswith("D ")]
        kept = list(filter(None, map(self._screened, lines))) if self.is_serving else lines
        self._keep(kept)
        if not self.is_serving:
            self.start_lines += lines
        for line in kept:
            if _TROUBLE.search(line) and not line.startswith(("I ", " ")) and LEFT_OUT not in line:
                self.trouble.append(line.removeprefix("E "))

    def end(self) -> None:
        """The process has closed its log."""
        self.feed(b"\n")
        self._keep(list(self._last_words))
        self.trouble += (line.removeprefix("E ") for line in self._last_words)

    def _screened(self, line: str) -> str | None:
        safe = safe_part(line)
        words = None if line.startswith("I ") else last_words(line)
        if words:
            self._last_words.append(words)
        elif safe and not line.startswith("E "):
            self._last_words.clear()  # The server has gone on.
        if not safe and line.startswith(("W ", "E ")):
            return f"{line[0]} {LEFT_OUT}"
        return safe

    def _keep(self, lines: list[str]) -> None:
        self.lines += lines
        self.last_lines += lines
        if self._copy and lines:
            with contextlib.suppress(OSError), self._copy.open("a", encoding="utf-8") as file:
                print(*lines, sep="\n", file=file)


def _lines_of(raw: bytes) -> list[str]:
    """Without their time. An entry of `--log-jsonl` gets the plain form, unless it was too long to be read whole."""
    if not raw.startswith(b'{"type":'):
        return [_TIME.sub("", raw[:MAX_LINE].decode(errors="replace").rstrip())]
    try:
        entry = orjson.loads(raw)
        return f"{entry['level'][0].upper()} {entry['msg']}".rstrip().splitlines()
    except (ValueError, LookupError, TypeError):
        return []
