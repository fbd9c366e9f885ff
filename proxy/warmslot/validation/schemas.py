"""Making JSON schemas safe for llama-server's grammar compiler, and getting the most out of it.

All tools compile into one grammar, so one keyword that it can't take would fail, or unconstrain, them all.
"""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import orjson

from warmslot.errors import RequestError
from warmslot.memo import memoized
from warmslot.plugin import JSON, Schema
from warmslot.validation import patterns
from warmslot.validation.composition import CHOICES, resolve, simplify, walk
from warmslot.validation.fields import invalid

MAX_REMEMBERED_BYTES = 16 * 1024**2
MAX_EXACT_NUMBER = 2**53
MAX_MULTIPLES = 128
MAX_SPELLED_OUT_BYTES = 4096

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_COUNTS = (("minItems", "maxItems"), ("minLength", "maxLength"))
_BOUNDS = (*_COUNTS, ("minimum", "maximum"))
_RANGES = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")


class Compilable(NamedTuple):
    encoded: bytes
    """The schema for the server."""

    taken_out: list[str]
    """The places of the keywords that it only describes."""

    size: int
    """What is kept to remember it."""


# An agent sends the same tools on every turn.
@memoized(MAX_REMEMBERED_BYTES, lambda one: one.size)
def compilable(given: Schema, *, is_tool: bool = False) -> Compilable:
    """A tool's schema is seldom the user's to mend, so unless it is strict, a malformed keyword is taken out too."""
    root = orjson.loads(given.encoded)
    is_lenient = is_tool and not given.is_strict
    relaxed = []
    proven: set[int] = set()
    for place, schema in walk(root, given.param):
        for keyword, error in _malformed(schema, root, place, proven):
            if not is_lenient:
                raise error
            relaxed.append(take_out(schema, keyword, place))
        _refuse_contradictions(schema, place)
        if not is_lenient:
            _refuse_unknown_types(schema, place)
        relaxed += [take_out(schema, keyword, place) for keyword in _unenforceable(schema)]
        _drop_impossible(schema)
    try:
        simplify(root, is_tool=is_tool)
        for _, schema in walk(root):
            _spell_out_required(schema)
            # A tool's schema is also its text in the prompt, which a long list would only clutter.
            if not is_lenient:
                _list_multiples(schema)
        changed = orjson.dumps(root)
    except (orjson.JSONEncodeError, RecursionError):
        raise invalid(given.param, "is nested too deeply once its parts are joined") from None
    return Compilable(changed, relaxed, len(given.encoded) + len(changed) + sum(map(len, relaxed)) + 256)


def take_out(schema: JSON, keyword: str, place: str) -> str:
    _describe(schema, keyword)
    del schema[keyword]
    return f"{place}.{keyword}"


def _describe(schema: JSON, keyword: str) -> None:
    schema["description"] = f"{schema.get('description') or ''} ({keyword}: {schema[keyword]})".lstrip()


def _malformed(schema: JSON, root: JSON, place: str, proven: set[int]) -> Iterator[tuple[str, RequestError]]:
    for keyword in (keyword for pair in _BOUNDS for keyword in pair):
        value = schema.get(keyword, 0)
        is_count = keyword not in _RANGES
        if not _is_number(value) or (value < 0 and is_count):
            problem = "must be a number, 0 or more" if is_count else "must be a number"
            yield keyword, invalid(f"{place}.{keyword}", problem)
    for keyword in (*CHOICES, "enum"):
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


def _refuse_unknown_types(schema: JSON, place: str) -> None:
    """The server would too, but beside tools it is not shown the schema."""
    kinds = schema.get("type", [])
    if not isinstance(kinds, list):
        kinds = [kinds]
    if any(kind not in _TYPES for kind in kinds):
        raise invalid(f"{place}.type", f"has an unrecognized type. The types are {', '.join(_TYPES)}")


def _refuse_endless(schema: JSON, root: JSON, place: str, proven: set[int], trail: tuple[int, ...]) -> None:
    """A schema may hold itself inside an object or an array, but may not simply be itself."""
    if id(schema) in proven:
        return
    if id(schema) in trail or len(trail) > patterns.MAX_DEPTH * 4:
        raise invalid(place, "refers to itself through `$ref`, with nothing in between")
    options = [option for keyword in CHOICES if isinstance(schema.get(keyword), list) for option in schema[keyword]]
    if "$ref" in schema:
        target = resolve(schema["$ref"], root)
        if not isinstance(target, dict | bool):
            raise invalid(f"{place}.$ref", "must point into this schema, as in #/$defs/name")
        options.append(target)
    for option in options:
        if isinstance(option, dict):
            _refuse_endless(option, root, place, proven, (*trail, id(schema)))
    proven.add(id(schema))


def _unenforceable(schema: JSON) -> list[str]:
    keywords = [keyword for pair in _COUNTS for keyword in pair if schema.get(keyword, 0) > patterns.MAX_REPEAT]
    keywords += [key for key in _RANGES if _is_number(schema.get(key)) and abs(schema[key]) > MAX_EXACT_NUMBER]
    if "pattern" not in schema:
        return keywords
    translated = patterns.translate(schema["pattern"]) if isinstance(schema["pattern"], str) else None
    if not translated:
        return [*keywords, "pattern"]
    if patterns.BACKSLASH in translated and translated != schema["pattern"]:
        _describe(schema, "pattern")  # A translation that spells out JSON's escapes is no longer fit to read.
    schema["pattern"] = translated
    return keywords


def _drop_impossible(schema: JSON) -> None:
    """The compiler refuses the schema `false`, and reads `{"not": {}}` as any value."""
    nothing: tuple[object, ...] = (False, {"not": {}})
    properties = schema.get("properties")
    if isinstance(properties, dict):
        schema["properties"] = {name: member for name, member in properties.items() if member not in nothing}
    choices = schema.get("anyOf")
    if isinstance(choices, list):
        schema["anyOf"] = [choice for choice in choices if choice not in nothing] or choices
    if schema.get("items") is False:
        del schema["items"]
        if "prefixItems" not in schema:
            schema |= {"items": {}, "maxItems": 0}
    elif "items" in schema and isinstance(schema.get("prefixItems"), list):
        # It would hold the first items to `items` too.
        schema["items"] = {"anyOf": [*schema.pop("prefixItems"), schema["items"]]}


def _spell_out_required(schema: JSON) -> None:
    """The compiler requires only names that are in `properties`. Zod's records have none there."""
    match schema:
        case {"required": list(names), "additionalProperties": dict(value)} if "properties" not in schema:
            if len(names) * len(orjson.dumps(value)) <= MAX_SPELLED_OUT_BYTES and "required" not in value:
                schema["properties"] = dict.fromkeys(map(str, names), value)
                if schema.get("propertyNames") in ({"enum": names}, {"type": "string", "enum": names}):
                    schema["additionalProperties"] = False


def _list_multiples(schema: JSON) -> None:
    """A grammar can't divide, but it can list the few multiples in a range."""
    step = schema.get("multipleOf")
    least = schema.get("minimum", schema.get("exclusiveMinimum"))
    most = schema.get("maximum", schema.get("exclusiveMaximum"))
    kind = schema.get("type")
    if "enum" in schema or kind not in ("integer", "number") or not all(map(_is_number, (step, least, most))):
        return
    step, least, most = (Fraction(str(number)) for number in (step, least, most))
    if step <= 0 or (most - least) / step > MAX_MULTIPLES:
        return
    multiples = [step * factor for factor in range(math.ceil(least / step), math.floor(most / step) + 1)]
    values = [int(one) if one.denominator == 1 else float(one) for one in multiples]
    excluded = [schema[key] for key in ("exclusiveMinimum", "exclusiveMaximum") if _is_number(schema.get(key))]
    if values := [one for one in values if one not in excluded and (kind == "number" or isinstance(one, int))]:
        schema["enum"] = values


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)
