"""Numbers in a call's arguments that the server may not show as they are. In quotes, each keeps its digits."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple

import orjson

from warmslot.plugin import JSON

_PIECE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]|-?\d+(?:\.\d+)?(?:[eE][-+]?\d{1,4})?', re.DOTALL)
_MAX_DIGITS = 4000


class Kind(NamedTuple):
    sample: str

    hint: re.Pattern[str]
    """Arguments that have such a number match this, which is quicker to find."""

    includes: Callable[[str, int], bool]
    """Is given a number, and how deep it is nested."""


def _exceeds_64_bits(number: str, _depth: int) -> bool:
    if len(number) > _MAX_DIGITS:
        return True
    if number.lstrip("-").isdigit():
        return not -(2**63) <= int(number) < 2**63
    # Programs often write a double with 17 digits where fewer would do.
    return len(Decimal(number).as_tuple().digits) > 17 and Decimal(number) != Decimal(repr(float(number)))


def _exceeds_six_decimals(number: str, depth: int) -> bool:
    """A template that writes each argument by itself may round it. It writes nested values as JSON."""
    return depth == 1 and round(float(number), 6) != float(number)


KINDS = (
    Kind("9223372036854775809", re.compile(r"\d[\d.]{17}"), _exceeds_64_bits),
    Kind("0.123456789", re.compile(r"\.\d{7}|\d[eE]-"), _exceeds_six_decimals),
)


def quoted(call: JSON, kind: Kind) -> JSON:
    given = call["function"]["arguments"]
    arguments = given if isinstance(given, str) else orjson.dumps(given).decode()
    if not kind.hint.search(arguments):
        return call
    depth = 0

    def quote(piece: re.Match[str]) -> str:
        nonlocal depth
        text = piece[0]
        if text in "[{":
            depth += 1
        elif text in "]}":
            depth -= 1
        elif text[0] != '"' and kind.includes(text, depth):
            return f'"{text}"'
        return text

    changed = _PIECE.sub(quote, arguments)
    return call if changed == arguments else call | {"function": call["function"] | {"arguments": changed}}
