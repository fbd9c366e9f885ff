"""Telling the client what was left out of its request, in `warmslot.ignored`."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from warmslot.plugin import JSON, Request

Options: TypeAlias = Mapping[str, tuple[object, ...]]
"""Paths such as `tools[].async`, each with the values, besides false and an empty array, that ask for nothing."""

MAX_IGNORED = 64


def report_ignored(origin: Request, what: str) -> None:
    ignored = origin.notes.setdefault("ignored", [])
    if what[:100] not in ignored and len(ignored) < MAX_IGNORED:
        ignored.append(what[:100])


def report_options(body: JSON, origin: Request, unserved: Options) -> None:
    for path, defaults in unserved.items():
        if any(value not in (None, False, [], *defaults) for value in _values_at(body, path)):
            report_ignored(origin, path)


def _values_at(body: JSON, path: str) -> list[Any]:
    values: list[Any] = [body]
    for step in path.split("."):
        key = step.removesuffix("[]")
        values = [value[key] for value in values if isinstance(value, dict) and key in value]
        if key != step:
            values = [member for value in values if isinstance(value, list) for member in value]
    return values
