"""Reading a JSON body's fields by type, and bounding its depth."""

import itertools
from collections.abc import Iterator
from typing import Any, TypeVar, overload

import orjson

from warmslot.errors import RequestError
from warmslot.plugin import JSON

T = TypeVar("T")

MAX_DEPTH = 128
_NAMES = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "an array",
    dict: "an object",
}


def levels(value: Any) -> Iterator[list[Any]]:
    """The arrays and objects of a JSON value, one level of nesting at a time."""
    members = [value]
    while level := [member for member in members if type(member) in (dict, list)]:
        yield level
        members = list(itertools.chain.from_iterable(one.values() if type(one) is dict else one for one in level))


def is_too_deep(value: Any) -> bool:
    return any(depth > MAX_DEPTH for depth, _ in enumerate(levels(value), start=1))


def holds_deep_json(text: str) -> bool:
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return False
    try:
        return is_too_deep(orjson.loads(text))
    except orjson.JSONDecodeError as error:
        return "depth" in error.msg


def invalid(param: str, problem: str) -> RequestError:
    return RequestError(f"`{param}` {problem}.", code="invalid_value", param=param)


def expect(value: Any, kind: type[T], param: str) -> T:
    if type(value) is kind:
        return value
    if kind is int and isinstance(value, float) and value.is_integer():
        value = int(value)
    fits = isinstance(value, int | float) if kind is float else isinstance(value, kind)
    if not fits or (isinstance(value, bool) and kind is not bool):
        raise invalid(param, "is required" if value is None else f"must be {_NAMES[kind]}")
    return value  # type: ignore[no-any-return]


@overload
def optional(holder: JSON, name: str, kind: type[T], *, within: str = "") -> T | None: ...
@overload
def optional(holder: JSON, name: str, kind: type[T], default: T, *, within: str = "") -> T: ...
def optional(holder: JSON, name: str, kind: type[T], default: T | None = None, *, within: str = "") -> T | None:
    """A field that may be absent or null."""
    value = holder.get(name)
    return default if value is None else expect(value, kind, f"{within}.{name}" if within else name)


def objects(value: Any, param: str, limit: int) -> list[tuple[str, JSON]]:
    """The members of an array of objects, each with its name for messages."""
    if len(items := expect(value, list, param)) > limit:
        raise invalid(param, f"has {len(items)} items, and the limit is {limit}")
    return [(name := f"{param}[{index}]", expect(item, dict, name)) for index, item in enumerate(items)]
