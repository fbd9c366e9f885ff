"""Telling the client what was left out of its request, in `warmslot.ignored`."""

from collections.abc import Mapping

from warmslot.plugin import JSON, Request

MAX_IGNORED = 64


def report_ignored(origin: Request, what: str) -> None:
    ignored = origin.notes.setdefault("ignored", [])
    if what[:100] not in ignored and len(ignored) < MAX_IGNORED:
        ignored.append(what[:100])


def report_options(body: JSON, origin: Request, unserved: Mapping[str, tuple[object, ...]]) -> None:
    """`unserved` gives each option the values, besides false and an empty array, that ask for nothing."""
    for name, defaults in unserved.items():
        if body.get(name) not in (None, False, [], *defaults):
            report_ignored(origin, name)
