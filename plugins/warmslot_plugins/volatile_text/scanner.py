"""Finding the values that the settings describe."""

import re
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

import regex
from cachetools import LRUCache
from xxhash import xxh3_128_digest

from warmslot_plugins.volatile_text.clocks import CLOCK

MAX_VALUES = 64
"""A text with more is data, such as a log, and is left as it is."""
TEXT_SECONDS = 0.25
"""A pattern can take time without limit. One that needs more than this for a text leaves it as it is."""
MAX_CACHED_SPANS = 100_000

Kind: TypeAlias = Literal["block", "pattern", "clock"]


class Span(NamedTuple):
    start: int
    end: int
    kind: Kind


class Scanner:
    """Call it from a thread: unlike `re`, `regex` has a timeout, and lets the event loop run while it searches."""

    def __init__(self, *, clocks: bool, patterns: Sequence[re.Pattern[str]], tags: Sequence[str]) -> None:
        # A block can't hold its own opening tag, so that unclosed tags cost one pass and not one each.
        blocks = [rf"(?s)<{tag}(?: [^<>]*)?>(?:[^<]++|<(?!{tag}[ >]))*?</{tag}>" for tag in map(re.escape, tags)]
        sources: dict[Kind, list[str]] = {
            "block": blocks,
            "pattern": [pattern.pattern for pattern in patterns],
            "clock": [CLOCK.pattern] if clocks else [],
        }
        self._patterns = [(kind, regex.compile(source)) for kind, some in sources.items() for source in some]
        # Each turn brings the whole history again, and a text that timed out once must not match by luck later.
        self._found = LRUCache[tuple[bytes, bool], list[Span] | None](MAX_CACHED_SPANS, lambda one: 1 + len(one or ()))
        self._lock = threading.Lock()

    def scan(self, text: str, *, clocks: bool, deadline: float) -> list[Span] | None:
        """In order. Of two that overlap, the one whose pattern comes first. None if the text is beyond a limit."""
        patterns = [(kind, pattern) for kind, pattern in self._patterns if clocks or kind != "clock"]
        if not patterns:
            return []
        key = xxh3_128_digest(text.encode()), clocks
        with self._lock:
            if key in self._found or time.monotonic() > deadline:
                return self._found.get(key)
        found = _apart(
            Span(*match.span(), kind)
            for kind, pattern in patterns
            for match in pattern.finditer(text, concurrent=True, timeout=TEXT_SECONDS)
            if match.end() > match.start()
        )
        with self._lock:
            self._found[key] = found
        return found


def _apart(spans: Iterator[Span]) -> list[Span] | None:
    kept: list[Span] = []
    try:
        for span in spans:
            if all(span.end <= other.start or other.end <= span.start for other in kept):
                kept.append(span)
            if len(kept) > MAX_VALUES:
                return None
    except TimeoutError:
        return None
    return sorted(kept)
