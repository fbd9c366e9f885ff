"""Telling a loop from text that is merely regular. No I/O, no clock, and bounded work for each token."""

import itertools
import re
from collections import deque

BLANK_TOKENS = 300
REPEAT_TOKENS = 420
COUNTER_TOKENS = 920
NUMBER_TOKENS = 4000
"""A matrix can be all zeros, so numbers with nothing but punctuation between get this much longer."""
PERIODS = 3.3
"""A refrain may be sung three times over."""

CHECK_EVERY = 16
COUNT_EVERY = 64
WINDOW = 32 * 1024
"""Bytes looked back over. A period can be 1 / `PERIODS` of this."""
NEEDLE = 256

_NUMBER = re.compile(rb"[0-9]+")
_HEXADECIMAL = re.compile(rb"\b0[xX][0-9A-Fa-f]+[uUlL]*")
_WORD = re.compile(rb"[A-Za-z\x80-\xff]{3}")
_FIGURE = re.compile(rb"[0-9][^0-9A-Za-z]")
_TABLE_OR_CODE = re.compile(rb"[|\t=;_\\]")


class LoopDetector:
    """Watches one run of text, such as a reply's content."""

    def __init__(self) -> None:
        self._text = bytearray()
        self._written = 0
        self._checkpoints: deque[int] = deque(maxlen=NUMBER_TOKENS // CHECK_EVERY + 1)
        self._tokens = 0
        self._blank_tokens = 0

    def feed(self, piece: str) -> str | None:
        """Take one token's text. Returns the kind of loop, once there is one."""
        self._text += piece.encode()
        self._tokens += 1
        self._blank_tokens = self._blank_tokens + 1 if piece.isspace() else 0
        if self._blank_tokens >= BLANK_TOKENS:
            return "whitespace"
        if self._tokens % CHECK_EVERY:
            return None
        self._checkpoints.append(self._written + len(self._text))
        if (excess := len(self._text) - WINDOW) > 0:
            del self._text[:excess]
            self._written += excess
        return "repetition" if self._repeats() else "counter" if self._counts() else None

    def _length_of(self, tokens: int) -> int | None:
        """The bytes that the last so many tokens made, if there have been that many."""
        steps = tokens // CHECK_EVERY
        if len(self._checkpoints) <= steps:
            return None
        return min(self._checkpoints[-1] - self._checkpoints[-1 - steps], WINDOW)

    def _repeats(self) -> bool:
        length = self._length_of(REPEAT_TOKENS)
        if not length or not (period := _period(self._text, length)):
            return False
        if _is_figures(bytes(self._text[-period:])):
            length = self._length_of(NUMBER_TOKENS)
            return bool(length and _period(self._text, length))
        return True

    def _counts(self) -> bool:
        if self._tokens % COUNT_EVERY or not (length := self._length_of(COUNTER_TOKENS)):
            return False
        text = bytes(self._text).rstrip(b"0123456789")
        masked, length = _NUMBER.sub(b"0", text), len(_NUMBER.sub(b"0", text[-length:]))
        if not (length and (period := _period(masked, length))):
            return False
        unit = masked[-period:]
        if not _WORD.search(unit * 2) or _TABLE_OR_CODE.search(unit) or not (per_period := unit.count(b"0")):
            return False
        count = masked[-max(length, int(PERIODS * period)) :].count(b"0")
        numbers = [int(number[:18]) for number in _NUMBER.findall(text)[-count:]]
        columns = (numbers[start::per_period] for start in range(per_period))
        steps = [{after - before for before, after in itertools.pairwise(column)} for column in columns]
        return all(len(step) == 1 for step in steps) and any(min(step) > 0 for step in steps)


def _is_figures(unit: bytes) -> bool:
    # The unit may start inside a number, so it is read from the first separator on.
    start = separator.end() if (separator := re.search(rb"[^0-9A-Za-z]", unit)) else 0
    text = _HEXADECIMAL.sub(b"0", (unit[start:] + unit[:start]) * 3)
    return bool(_FIGURE.search(text)) and not _WORD.search(text)


def _period(text: bytes | bytearray, length: int) -> int | None:
    """The period with which the text's end repeats, for at least `length` bytes and `PERIODS` times."""
    needle = text[-min(NEEDLE, max(length // 2, 1)) :]
    end = len(text) - 1
    # A long period can hold the needle more than once.
    for _ in range(4):
        if (found := text.rfind(needle, 0, end)) < 0:
            return None
        period = len(text) - len(needle) - found
        span = max(length, int(PERIODS * period))
        if span <= len(text) and text.endswith(text[-span:-period]):
            return period
        end = found + len(needle) - 1
    return None
