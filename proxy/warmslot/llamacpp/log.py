"""A server's log, less every entry that could quote a prompt or a reply."""

import contextlib
import re
from collections import deque
from pathlib import Path

import orjson

LINES = 500
MAX_LINE = 400
MAX_RAW_LINE = 16 * 1024

_PREFIX = re.compile(r"^[\d.]+ (?=[A-Z] )")
_TROUBLE = re.compile(r"^E |error|failed|couldn't|out of memory|GGML_ASSERT|what\(\)", re.IGNORECASE)
_QUOTES = re.compile(
    r"^D "  # Debug entries hold whole requests.
    r"|\| (old|new): |\|[\d ]+$"  # Where two prompts part, as text and as token ids.
    r"|Failed to parse input|unparsed \S+ output|got exception|Tool call mismatch"
    r"|downloading image"
)
_QUOTES_GRAMMAR = "error parsing grammar"
"""This entry has no prefix, and goes on to print the grammar."""


class ServerLog:
    """It outlasts the server's processes. `copy` is a file that gets the same lines."""

    def __init__(self, copy: Path | None = None) -> None:
        self.lines: deque[str] = deque(maxlen=LINES)
        self._copy = copy
        self.begin()

    def begin(self) -> None:
        """A new process is about to write."""
        self.trouble: deque[str] = deque(maxlen=6)
        self.last_lines: deque[str] = deque(maxlen=3)
        self._unfinished = b""
        self._is_quoting = False

    def feed(self, chunk: bytes) -> None:
        *lines, rest = (self._unfinished + chunk).split(b"\n")
        self._unfinished = rest[:MAX_RAW_LINE]
        kept = [line[:MAX_LINE] for raw in lines for line in self._safe_lines(raw)]
        self.lines += kept
        self.last_lines += kept
        self.trouble += (
            line.removeprefix("E ") for line in kept if _TROUBLE.search(line) and not line.startswith(("I ", " "))
        )
        if self._copy and kept:
            with contextlib.suppress(OSError), self._copy.open("a", encoding="utf-8") as file:
                print(*kept, sep="\n", file=file)

    def _safe_lines(self, raw: bytes) -> list[str]:
        """An entry starts with its time and level, and may go on over further lines."""
        if raw.startswith(b'{"type":'):
            entry = _from_json(raw)
            return [] if _QUOTES.search(entry.partition("\n")[0]) else entry.splitlines()
        line, starts_entry = _PREFIX.subn("", raw[:MAX_LINE].decode(errors="replace").rstrip())
        if starts_entry or "GGML_ASSERT" in line:
            self._is_quoting = bool(_QUOTES.search(line))
        self._is_quoting |= _QUOTES_GRAMMAR in line
        return [line] if line and not self._is_quoting else []


def _from_json(raw: bytes) -> str:
    """An entry of `--log-jsonl`, in the plain form. Empty if it was too long to be read whole."""
    try:
        entry = orjson.loads(raw)
        return f"{entry['level'][0].upper()} {entry['msg']}".rstrip()
    except (ValueError, LookupError, TypeError):
        return ""
