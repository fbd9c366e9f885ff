"""A long list of JSON objects, kept as text. A reply's log probabilities take a fifth of the memory that way."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import orjson

from warmslot.plugin import JSON


class JsonList(Sequence[JSON]):
    """An object is parsed each time that it is read, so a change to it is not kept."""

    def __init__(self, *parts: Iterable[JSON]) -> None:
        self._texts: list[bytes] = []
        for part in parts:
            self.extend(part)

    def __len__(self) -> int:
        return len(self._texts)

    def __iter__(self) -> Iterator[JSON]:
        return map(orjson.loads, self._texts)

    @overload
    def __getitem__(self, index: int) -> JSON: ...
    @overload
    def __getitem__(self, index: slice) -> list[JSON]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return list(map(orjson.loads, self._texts[index]))
        return orjson.loads(self._texts[index])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | JsonList) and list(self) == list(other)

    def append(self, member: JSON) -> None:
        self._texts.append(dumps_to_keep(member))

    def extend(self, members: Iterable[JSON]) -> None:
        if isinstance(members, JsonList):
            self._texts += members._texts
            return
        for member in members:
            self.append(member)

    def fragments(self) -> list[orjson.Fragment]:
        return list(map(orjson.Fragment, self._texts))


def dumps(value: object) -> bytes:
    """`orjson.dumps`, for a value that may hold a `JsonList`."""
    return orjson.dumps(value, default=JsonList.fragments)


def dumps_to_keep(value: object) -> bytes:
    """The bytes that orjson returns hold on to a buffer of 4 KB or more, and a copy does not."""
    return bytes(memoryview(orjson.dumps(value)))
