"""Keeping requests' text out of records and tracebacks, unless `log_prompts` is set."""

import errno
import os
import re
import traceback
from dataclasses import replace
from typing import Any

from warmslot.errors import OwnWordsError
from warmslot.plugin import Record

LEFT_OUT = "..."

_OWN_WORDS = ("stopped", "reasoning_stopped", "route", "ignored", "withheld", "not_stored")
"""Notes whose values are Warmslot's own words, or the names of an API's fields."""
_OWN_ERRORS = {
    *("invalid_api_key", "admin_required", "monitor_only", "host_not_allowed", "origin_not_allowed", "forgotten"),
    *("rate_limit_exceeded", "concurrency_limit_exceeded", "token_limit_exceeded", "too_many_people", "queue_full"),
    *("body_too_large", "body_timeout", "invalid_body", "invalid_json", "too_many_values", "context_length_exceeded"),
    *("model_not_found", "not_supported", "tools_not_supported", "no_vision", "not_loaded", "remote_model"),
    *("loading", "shutting_down", "overloaded", "out_of_memory", "storage_failed", "internal_error", "client_left"),
    *("model_unavailable", "server_lost", "request_crashes_server"),
}
"""Codes whose messages hold only Warmslot's own words, numbers and a model's name."""
_FIELD = r"(?:messages|input|system|content|tools|tool_calls|role|function|parameters|arguments|response_format|body)\b"
_PLACE = re.compile(rf"{_FIELD}(?:\[\d+\]|\.{_FIELD})*")
_FAULT = re.compile(r"`(?P<place>[^`]+)` (?P<problem>must be .*|[\w ,.]*(?:'t\b[\w ,.]*)*(?:: the limit is \d+)?\.?)")
"""The message of a field that is not valid, as far as the first sign that could open a quotation."""


def is_of_refused_key(record: Record) -> bool:
    return record.notes.keys() == {"route", "key", "from"} and record.status in (401, 403)


def without_text(record: Record) -> Record:
    """A note to the client may quote its schema or its reply. Counts, and places such as `messages[2]`, stay."""
    kept = record.notes if is_of_refused_key(record) else _OWN_WORDS
    notes = {name: note if name in kept else _outline(note) for name, note in record.notes.items()}
    return replace(record, notes=notes, message=_unquoted_message(record), miss=record.miss and record.miss.unquoted())


def _unquoted_message(record: Record) -> str | None:
    """What a server or a plugin has worded may hold anything."""
    message = record.message
    if not message or record.error in _OWN_ERRORS:
        return message
    fault = _FAULT.match(message) if record.error == "invalid_value" else None
    if not fault:
        return LEFT_OUT
    place = fault["place"] if fault["place"].isidentifier() else _outline(fault["place"])
    return f"`{place}` {fault['problem']}" + LEFT_OUT * (fault.end() < len(message))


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
    chain = [error]
    while (earlier := _earlier(chain[0])) and earlier not in chain:
        chain.insert(0, earlier)
    return "\nwhich led to\n".join(map(_one_without_text, chain))


def _earlier(error: BaseException) -> BaseException | None:
    return error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _one_without_text(error: BaseException) -> str:
    frames = "".join(traceback.format_tb(error.__traceback__))
    kind = f"Traceback (most recent call last):\n{frames}{type(error).__name__}"
    if isinstance(error, OwnWordsError):
        return f"{kind}: {error}"
    if isinstance(error, OSError) and error.errno and error.errno in errno.errorcode:
        kind += f": {os.strerror(error.errno)}"
    return f"{kind} (set `log_prompts: true` to see its message)"
