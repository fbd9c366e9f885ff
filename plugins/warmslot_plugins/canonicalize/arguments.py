"""Values in a call's arguments that a template may not show as they are. Written as a string, each is shown whole."""

import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import NamedTuple

import orjson

from warmslot.plugin import JSON

_PIECE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]|-?\d+(?:\.\d+)?(?:[eE][-+]?\d{1,4})?', re.DOTALL)
_MAX_DIGITS = 4000


class Value(NamedTuple):
    """A number, an array or an object, in the text of the arguments."""

    start: int
    text: str

    depth: int
    """1 for an argument itself."""

    @property
    def is_number(self) -> bool:
        return self.text[0] not in "[{"


class Kind(NamedTuple):
    sample: str

    sign: str
    """What a prompt has if it shows the sample."""

    includes: Callable[[Value], bool]


def _is_nested(value: Value) -> bool:
    return not value.is_number


def _exceeds_64_bits(value: Value) -> bool:
    number = value.text
    if not value.is_number or len(number) < 18:
        return False
    if len(number) > _MAX_DIGITS:
        return True
    if number.lstrip("-").isdigit():
        return not -(2**63) <= int(number) < 2**63
    # Programs often write a double with 17 digits where fewer would do.
    return len(Decimal(number).as_tuple().digits) > 17 and Decimal(number) != Decimal(repr(float(number)))


def _exceeds_six_decimals(value: Value) -> bool:
    """A template that writes each argument by itself may round it. It writes nested values as JSON."""
    return value.is_number and value.depth == 1 and round(float(value.text), 6) != float(value.text)


NESTED = Kind('[{"y": "Qz9z"}]', "Qz9z", _is_nested)
NUMBERS = (
    Kind("9223372036854775809", "9223372036854775809", _exceeds_64_bits),
    Kind("0.123456789", "0.123456789", _exceeds_six_decimals),
)
_ODD_NUMBER = re.compile(r"[0-9](?:[0-9.]{17}|\.[0-9]{7}|[eE]-)")


def kinds_in(call: JSON) -> tuple[Kind, ...]:
    """Those that it may have, by a quick look."""
    arguments = _text_of(call)
    nested = (NESTED,) if "[" in arguments or arguments.count("{") > 1 else ()
    return nested + NUMBERS if _ODD_NUMBER.search(arguments) else nested


def quoted(call: JSON, kind: Kind) -> JSON:
    arguments = _text_of(call)
    pieces = []
    copied = 0
    for value in filter(kind.includes, _values(arguments)):
        pieces += [arguments[copied : value.start], orjson.dumps(value.text).decode()]
        copied = value.start + len(value.text)
    if not pieces:
        return call
    return call | {"function": call["function"] | {"arguments": "".join([*pieces, arguments[copied:]])}}


def _text_of(call: JSON) -> str:
    arguments = call["function"]["arguments"]
    return arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()


def _values(arguments: str) -> Iterator[Value]:
    """Every number, and the arguments that are arrays or objects."""
    starts: list[int] = []
    for piece in _PIECE.finditer(arguments):
        first = piece[0][0]
        if first in "[{":
            starts.append(piece.start())
        elif first in "]}":
            if len(starts) == 2:
                yield Value(starts[1], arguments[starts[1] : piece.end()], 1)
            del starts[-1:]
        elif first != '"':
            yield Value(piece.start(), piece[0], len(starts))
