"""Validates texts against JSON Schemas, each within the seconds of CPU that the first argument gives.

It runs as a process of its own, as a pattern or a nest of `anyOf` can take any amount of time and memory.
A question is two lines of JSON: the schema, and the text as a string. The answer is one line: the violations,
each a path in the schema and a message, or null if time ran out.
"""

import datetime
import functools
import itertools
import json
import sys
from collections.abc import Hashable, Iterator
from fractions import Fraction
from typing import Any, NoReturn

import jsonschema
import referencing
import regex
from jsonschema import ValidationError

from warmslot.platform.processes import OutOfTime, cpu_limit

MAX_VIOLATIONS = 8
MAX_MESSAGE = 400

_FORMATS = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])


def main(seconds: float) -> None:
    while schema := sys.stdin.buffer.readline():
        text = json.loads(sys.stdin.buffer.readline())
        try:
            with cpu_limit(seconds):
                found = violations(schema, text)
        except OutOfTime:
            found = None
        print(json.dumps(found), flush=True)


def violations(schema: bytes, text: str) -> list[tuple[str, str]]:
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        return [("", f"it is not JSON: {error}")]
    try:
        errors = itertools.islice(_validator(schema).iter_errors(value), MAX_VIOLATIONS)
        return [_described(jsonschema.exceptions.best_match([error])) for error in errors]
    except Exception as error:
        # A malformed schema can make the library raise anything.
        return [("", _shortened(f"it can't be checked against this schema: {error!r}"))]


def _validator(encoded: bytes) -> Any:
    schema = json.loads(encoded)
    draft = jsonschema.validators.validator_for(schema, default=_likely_draft(encoded))
    # On a `$ref` to a root that names its draft, the library would go back to its own keywords.
    schema.pop("$schema", None)
    # An empty registry, unlike the default one, fetches nothing.
    return _extended(draft)(schema, registry=referencing.Registry(), format_checker=_FORMATS)


def _likely_draft(encoded: bytes) -> Any:
    """Two keywords have changed their form, which dates a schema that names no draft."""
    if regex.search(rb'"exclusiveM(in|ax)imum":(true|false)', encoded):
        return jsonschema.Draft4Validator
    return jsonschema.Draft201909Validator if b'"items":[' in encoded else jsonschema.Draft202012Validator


@functools.cache
def _extended(draft: Any) -> Any:
    keywords = {"pattern": _pattern, "multipleOf": _multiple_of, "uniqueItems": _unique_items}
    return jsonschema.validators.extend(draft, keywords)  # type: ignore[no-untyped-call]


def _pattern(_validator: Any, pattern: str, value: Any, _schema: Any) -> Iterator[ValidationError]:
    r"""Zod and pydantic allow `\p{L}` and `(?<name>`, which `re` does not read."""
    if isinstance(value, str) and not regex.search(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _multiple_of(validator: Any, step: float, value: Any, _schema: Any) -> Iterator[ValidationError]:
    """In decimals. The library divides floats, and finds that 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _unique_items(_validator: Any, is_wanted: bool, value: Any, _schema: Any) -> Iterator[ValidationError]:
    """By hashing. The library compares each object with every other, and runs out of time at a thousand."""
    if is_wanted and isinstance(value, list) and len(set(map(_hashable, value))) < len(value):
        yield ValidationError(f"{value!r} has items that repeat")


def _hashable(value: Any) -> Hashable:
    """Equal where JSON Schema's values are: 1 is 1.0, and is not `true`."""
    if isinstance(value, dict):
        return frozenset((key, _hashable(member)) for key, member in value.items())
    if isinstance(value, list):
        return "array", tuple(map(_hashable, value))
    return isinstance(value, bool), value


@_FORMATS.checks("date-time", raises=ValueError)
def _is_date_time(value: object) -> bool:
    return not isinstance(value, str) or bool(datetime.datetime.fromisoformat(value))


def _described(error: ValidationError) -> tuple[str, str]:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in error.absolute_schema_path)
    return _shortened("".join(steps)), _shortened(f"at {error.json_path}, {error.message}")


def _shortened(text: str) -> str:
    """The library quotes the value first, however long it is, and gives the cause last."""
    if len(text) > MAX_MESSAGE:
        text = f"{text[: MAX_MESSAGE // 2]} ... {text[-MAX_MESSAGE // 2 :]}"
    return text.encode(errors="replace").decode()


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it holds {name}")


if __name__ == "__main__":
    main(float(sys.argv[1]))
