"""Keeping requests' text out of records and tracebacks, unless `log_prompts` is set."""

import re
import traceback
from dataclasses import replace
from typing import Any

from warmslot.plugin import Record

LEFT_OUT = "..."

_OWN_WORDS = ("stopped", "reasoning_stopped", "route", "ignored", "withheld", "not_stored")
"""Notes whose values are Warmslot's own words, or the names of an API's fields."""
_FIELD = r"(?:messages|input|system|content|tools|tool_calls|function|parameters|arguments|response_format|body)\b"
_PLACE = re.compile(rf"{_FIELD}(?:\[\d+\]|\.{_FIELD})*")


def without_text(record: Record) -> Record:
    """A note to the client may quote its schema or its reply. Counts, and places such as `messages[2]`, stay."""
    notes = {name: note if name in _OWN_WORDS else _outline(note) for name, note in record.notes.items()}
    return replace(record, notes=notes, miss=record.miss and record.miss.unquoted())


def _outline(note: Any) -> Any:
    if isinstance(note, dict):
        return {name: _outline(value) for name, value in note.items()}
    if isinstance(note, list | tuple):
        return [_outline(item) for item in note]
    if not isinstance(note, str):
        return note
    place = _PLACE.match(note)
    return note if place and place.end() == len(note) else (place[0] if place else "") + LEFT_OUT


def traceback_without_text(error: BaseException) -> str:
    """Where each error of a chain was raised, and its type. A message may quote whatever was being worked on."""
    parts = []
    link: traceback.TracebackException | None = traceback.TracebackException.from_exception(error)
    while link:
        kind = next(iter(link.format_exception_only())).partition(":")[0].strip()
        parts.append("".join(["Traceback (most recent call last):\n", *link.stack.format(), kind]))
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return "\nwhich led to\n".join(reversed(parts)) + " (set `log_prompts: true` to see its message)"
