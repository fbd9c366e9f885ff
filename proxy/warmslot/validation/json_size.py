"""How large and how deep a JSON value is."""

import itertools
from collections.abc import Iterator
from typing import Any

import orjson

from warmslot.errors import RequestError

MAX_DEPTH = 128
MAX_NAMES = 2**14
"""In one object. The server's parser compares each name with all before it."""
MAX_VALUES = 2**20
MAX_LARGE_VALUES = 2**18
"""Strings, names, arrays and objects, which each cost several times what a number does."""
VALUE_BYTES = 32
"""About what a parsed number takes beyond its text, and a quarter of what a large value does."""

_NOT_MARKS = bytes(set(range(256)) - set(b'",[{'))


class JsonSize:
    """Counts a text's values as it arrives, since each will take time and memory to parse."""

    def __init__(self) -> None:
        self.values = 1
        """An empty array or object counts twice."""
        self.large_values = 0
        self._is_in_string = False
        self._escape = b""

    def add(self, piece: bytes) -> int:
        """Returns about how many more bytes the parsed form will take than the text."""
        text = self._escape + piece
        if b"\\" in text:
            text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if text.endswith(b"\\") else b""
        if self._is_in_string and b'"' not in text:
            return 0
        parts = text.translate(None, _NOT_MARKS).split(b'"')
        outside = b"".join(parts[self._is_in_string :: 2])
        strings = (len(parts) - self._is_in_string) // 2
        self._is_in_string ^= len(parts) % 2 == 0
        large = strings + len(outside) - outside.count(b",")
        self.values += len(outside)
        self.large_values += large
        if self.values > MAX_VALUES:
            raise _too_many(f"{MAX_VALUES} values")
        if self.large_values > MAX_LARGE_VALUES:
            raise _too_many(f"{MAX_LARGE_VALUES} strings, names, arrays and objects")
        return VALUE_BYTES * (len(outside) + 3 * large)


def _too_many(what: str) -> RequestError:
    return RequestError(f"The body is too long: it holds more than {what}.", code="too_many_values")


def levels(value: Any) -> Iterator[list[Any]]:
    """The arrays and objects of a JSON value, one level of nesting at a time."""
    members = [value]
    while level := [member for member in members if type(member) in (dict, list)]:
        yield level
        members = list(itertools.chain.from_iterable(one.values() if type(one) is dict else one for one in level))


def is_too_deep(value: Any) -> bool:
    return any(depth > MAX_DEPTH for depth, _ in enumerate(levels(value), start=1))


def is_too_wide(value: Any) -> bool:
    return any(type(one) is dict and len(one) > MAX_NAMES for level in levels(value) for one in level)


def holds_deep_json(text: str) -> bool:
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return False
    try:
        return is_too_deep(orjson.loads(text))
    except orjson.JSONDecodeError as error:
        return "depth" in error.msg


def characters_in(value: Any) -> int:
    """Of all its strings and names. Any other value, such as a token id, counts as one."""
    if isinstance(value, dict):
        return sum(map(len, value)) + sum(map(characters_in, value.values()))
    if isinstance(value, list):
        return sum(map(characters_in, value))
    return len(value) if isinstance(value, str) else 1
