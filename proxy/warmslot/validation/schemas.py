"""Making JSON schemas safe for llama-server's grammar compiler.

All tools compile into one grammar, so one keyword that it can't take would fail, or unconstrain, them all.
"""

import functools
from collections.abc import Iterator
from typing import Any

import orjson

from warmslot.errors import RequestError
from warmslot.plugin import JSON
from warmslot.validation import patterns
from warmslot.validation.fields import invalid

MAX_CACHED_BYTES = 256 * 1024
MAX_EXACT_NUMBER = 2**53

_COUNTS = (("minItems", "maxItems"), ("minLength", "maxLength"))
_BOUNDS = (*_COUNTS, ("minimum", "maximum"))
_RANGES = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_CHOICES = ("anyOf", "oneOf", "allOf")
_NAMED = ("properties", "$defs", "definitions")


def compilable(schema: JSON, param: str, *, is_tool: bool = False) -> tuple[JSON, list[str]]:
    """The schema less what can't be enforced, which is described instead, and where each such keyword stood.

    A tool's schema is seldom the user's to mend, so a malformed keyword of one is treated the same way.
    """
    encoded = orjson.dumps(schema)
    changed, relaxed = (_cached if len(encoded) <= MAX_CACHED_BYTES else _compilable)(encoded, param, is_tool)
    return orjson.loads(changed) if changed else schema, relaxed


def _compilable(encoded: bytes, param: str, is_tool: bool) -> tuple[bytes | None, list[str]]:
    root = orjson.loads(encoded)
    relaxed = []
    proven: set[int] = set()
    for place, schema in _walk(root, param):
        for keyword, error in _malformed(schema, root, place, proven):
            if not is_tool:
                raise error
            relaxed.append(_describe(schema, keyword, place))
        _refuse_contradictions(schema, place)
        relaxed += [_describe(schema, keyword, place) for keyword in _unenforceable(schema)]
    changed = orjson.dumps(root)
    return changed if changed != encoded else None, relaxed


# An agent sends the same tools on every turn.
_cached = functools.lru_cache(maxsize=256)(_compilable)


def _walk(schema: JSON, place: str) -> Iterator[tuple[str, JSON]]:
    yield place, schema
    holders: list[tuple[Any, Any, str]] = []
    for keyword, value in schema.items():
        if keyword in _NAMED and isinstance(value, dict):
            holders += [(value, name, f"{place}.{keyword}.{name[:64]}") for name in value]
        elif keyword in (*_CHOICES, "items", "prefixItems") and isinstance(value, list):
            holders += [(value, index, f"{place}.{keyword}[{index}]") for index in range(len(value))]
        elif keyword == "items" or (keyword == "additionalProperties" and isinstance(value, dict)):
            holders.append((schema, keyword, f"{place}.{keyword}"))
    for holder, key, name in holders:
        if holder[key] is True:
            holder[key] = {}
        if isinstance(holder[key], dict):
            yield from _walk(holder[key], name)


def _describe(schema: JSON, keyword: str, place: str) -> str:
    hint = f"({keyword}: {schema.pop(keyword)})"
    schema["description"] = f"{schema.get('description') or ''} {hint}".lstrip()
    return f"{place}.{keyword}"


def _malformed(schema: JSON, root: JSON, place: str, proven: set[int]) -> Iterator[tuple[str, RequestError]]:
    for keyword in (keyword for pair in _BOUNDS for keyword in pair):
        value, is_count = schema.get(keyword, 0), keyword not in _RANGES
        if type(value) not in (int, float) or (value < 0 and is_count):
            yield keyword, invalid(f"{place}.{keyword}", "must be a number" + ", 0 or more" * is_count)
    for keyword in (*_CHOICES, "enum"):
        if schema.get(keyword) == []:
            yield keyword, invalid(f"{place}.{keyword}", "is empty, so nothing could match")
    if "$ref" in schema:
        try:
            _refuse_endless(schema, root, place, proven, ())
        except RequestError as error:
            yield "$ref", error


def _refuse_contradictions(schema: JSON, place: str) -> None:
    for least, most in _BOUNDS:
        if least in schema and most in schema and schema[least] > schema[most]:
            raise invalid(f"{place}.{least}", f"is above `{most}`, so nothing could match")


def _refuse_endless(schema: JSON, root: JSON, place: str, proven: set[int], session: tuple[int, ...]) -> None:
    """A schema may hold itself inside an object or an array, but may not simply be itself."""
    if id(schema) in proven:
        return
    if id(schema) in session or len(session) > patterns.MAX_DEPTH * 4:
        raise invalid(place, "refers to itself through `$ref`, with nothing in between")
    options = [option for keyword in _CHOICES if isinstance(schema.get(keyword), list) for option in schema[keyword]]
    if "$ref" in schema:
        options.append(_resolve(schema["$ref"], root, place))
    for option in options:
        if isinstance(option, dict):
            _refuse_endless(option, root, place, proven, (*session, id(schema)))
    proven.add(id(schema))


def _resolve(reference: Any, root: JSON, place: str) -> Any:
    target: Any = root
    try:
        start, *steps = reference.split("/")
        if start != "#":
            raise KeyError
        for step in steps:
            target = target[int(step) if isinstance(target, list) else step]
    except (AttributeError, LookupError, TypeError, ValueError):
        raise invalid(f"{place}.$ref", "must point into this schema, as in #/$defs/name") from None
    return target


def _unenforceable(schema: JSON) -> list[str]:
    keywords = [keyword for pair in _COUNTS for keyword in pair if schema.get(keyword, 0) > patterns.MAX_REPEAT]
    keywords += [k for k in _RANGES if isinstance(schema.get(k), int | float) and abs(schema[k]) > MAX_EXACT_NUMBER]
    if "pattern" in schema:
        if translated := isinstance(schema["pattern"], str) and patterns.translate(schema["pattern"]):
            schema["pattern"] = translated
        else:
            keywords.append("pattern")
    return keywords
