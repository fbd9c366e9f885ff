"""Telling a loop from text that is merely regular. No I/O, no clock, and bounded work for each token."""

import bisect
import itertools
import re
from collections import deque
from operator import itemgetter

ANSWER_TOKENS = 4000
"""A blank table or a matrix of zeros repeats exactly, so an answer may do so for this long."""
REASONING_TOKENS = 420
COUNTER_TOKENS = 920
PERIODS = 3.3
"""A refrain may be sung three times over."""

CHECK_EVERY = 16
COUNT_EVERY = 64
WINDOW_TOKENS = 16_000
"""How far back a loop is looked for. A period can be 1 / `PERIODS` of this."""
COUNTER_BYTES = 32 * 1024
NEEDLE = 256

_NUMBER = re.compile(rb"[0-9]+")
_HEXADECIMAL = re.compile(rb"\b0[xX][0-9A-Fa-f]+[uUlL]*")
_WORD = re.compile(rb"[A-Za-z\x80-\xff]{3}")
_FIGURE = re.compile(rb"[0-9][^0-9A-Za-z]")
_TABLE_OR_CODE = re.compile(rb"[|\t=;_\\]")


class LoopDetector:
    """Watches one run of text, such as a reply's answer, for an exact loop."""

    def __init__(self) -> None:
        self._text = bytearray()
        self._tokens = 0
        self._bytes = 0
        self._checks = deque([(0, 0)])
        """The tokens and bytes at each check. `_text` starts at the first."""

    def feed(self, piece: str, tokens: int = 1) -> str | None:
        """Take the text of some tokens. Returns the kind of loop, once there is one."""
        encoded = piece.encode()
        self._text += encoded
        self._bytes += len(encoded)
        self._tokens += tokens
        if self._tokens - self._checks[-1][0] < CHECK_EVERY:
            return None
        self._checks.append((self._tokens, self._bytes))
        while self._tokens - self._checks[1][0] >= WINDOW_TOKENS:
            _, start = self._checks.popleft()
            del self._text[: self._checks[0][1] - start]
        return self._find_loop()

    def _find_loop(self) -> str | None:
        return "repetition" if self._period_of(ANSWER_TOKENS) else None

    def _period_of(self, tokens: int) -> int | None:
        length = self._length_of(tokens)
        return _period(self._text, length) if length else None

    def _length_of(self, tokens: int) -> int:
        """The bytes of at least the last so many tokens. 0 until there have been that many."""
        place = bisect.bisect_right(self._checks, self._tokens - tokens, key=itemgetter(0))
        return self._bytes - self._checks[place - 1][1] if place else 0


class ReasoningDetector(LoopDetector):
    """Stricter, because cut reasoning is still followed by an answer."""

    _counted_at = 0

    def _find_loop(self) -> str | None:
        period = self._period_of(REASONING_TOKENS)
        if not period:
            return "counter" if self._counts() else None
        if _is_figures(bytes(self._text[-period:])):
            return super()._find_loop()
        return "repetition"

    def _counts(self) -> bool:
        """Whether the text repeats but for numbers that rise by fixed steps."""
        if self._tokens - self._counted_at < COUNT_EVERY:
            return False
        self._counted_at = self._tokens
        written = self._length_of(COUNTER_TOKENS)
        if not written:
            return False
        text = bytes(self._text[-COUNTER_BYTES:]).rstrip(b"0123456789")
        masked = _NUMBER.sub(b"0", text)
        length = len(_NUMBER.sub(b"0", text[-written:]))
        period = _period(masked, length) if length else None
        if not period:
            return False
        unit = masked[-period:]
        per_period = unit.count(b"0")
        if not per_period or not _WORD.search(unit * 2) or _TABLE_OR_CODE.search(unit):
            return False
        count = masked[-max(length, int(PERIODS * period)) :].count(b"0")
        numbers = [int(number[:18]) for number in _NUMBER.findall(text)[-count:]]
        columns = (numbers[start::per_period] for start in range(per_period))
        steps = [{after - before for before, after in itertools.pairwise(column)} for column in columns]
        return all(len(step) == 1 for step in steps) and any(min(step) > 0 for step in steps)


def _is_figures(unit: bytes) -> bool:
    # The unit may start inside a number, so it is read from the first separator on.
    separator = re.search(rb"[^0-9A-Za-z]", unit)
    start = separator.end() if separator else 0
    text = _HEXADECIMAL.sub(b"0", (unit[start:] + unit[:start]) * 3)
    return bool(_FIGURE.search(text)) and not _WORD.search(text)


def _period(text: bytes | bytearray, length: int) -> int | None:
    """The period with which the text's end repeats, for at least `length` bytes and `PERIODS` times."""
    needle = text[-min(NEEDLE, max(length // 2, 1)) :]
    end = len(text) - 1
    # A long period can hold the needle more than once.
    for _ in range(4):
        found = text.rfind(needle, 0, end)
        if found < 0:
            return None
        period = len(text) - len(needle) - found
        span = max(length, int(PERIODS * period))
        if span <= len(text) and text.endswith(text[-span:-period]):
            return period
        end = found + len(needle) - 1
    return None
