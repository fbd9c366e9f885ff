"""The formats in which models write calls, read strictly: nothing that is unfinished is a call.

Calls must end the text. Those in tags may follow prose. Bare or fenced JSON must be the whole reply, since
after prose it is as likely to be an example.
"""

import itertools
import json
import re
import secrets
from typing import Any, TypeAlias

from warmslot.plugin import JSON

Tools: TypeAlias = dict[str, JSON]
"""Each tool's schema, by its name."""
Call: TypeAlias = tuple[str, str]
"""A name, and arguments as JSON."""

MAX_STARTS = 64
"""Places in one text from which calls are looked for."""

_WRAPPERS = ("tool_call", "tool_calls", "toolcall", "tool_use", "tool", "tools", "function_call", "function_calls")
_TAGS = (*(f"<{name}>" for name in _WRAPPERS), "<function=", "<invoke name=", "[TOOL_CALLS]", "<|python_tag|>")
_NAME_KEYS = ("name", "tool", "tool_name", "function")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_LABEL_KEYS = ("type", "id")
_OBJECTS = [f'{{"{key}"' for key in (*_NAME_KEYS, *_ARGUMENT_KEYS, *_LABEL_KEYS, "tool_calls")]
_FENCES = ("```json", "```xml", "```tool_call", "```")
_REPLY_STARTS = [
    (fence + start).replace(" ", "")
    for fence in ("", *_FENCES)
    for start in (*_TAGS, *_OBJECTS, *(f"[{one}" for one in _OBJECTS))
]
_PEEK = 200

# Models often leave a string's line breaks unescaped.
_DECODER = json.JSONDecoder(strict=False)
_BRACKET = re.compile(r"[<\[]")
_TAG = re.compile("|".join(map(re.escape, _TAGS)))
_PADDING = re.compile(rf"(?:[\s,;]|</?(?:{'|'.join(_WRAPPERS)})>|\[TOOL_CALLS\]|<\|python_tag\|>|{'|'.join(_FENCES)})*")
_FUNCTION = re.compile(r'<(function|invoke)(?:=| name=)"?([^<>"\s]+)"?>\s*')
_PARAMETER = re.compile(r'<parameter(?:=| name=)"?([^<>"]+)"?>\n?(.*?)\n?</parameter>\s*', re.DOTALL)


def possible_start(text: str, *, is_reply_start: bool) -> int:
    """Where calls may begin, if more is to follow. The text's length if nowhere."""
    if is_reply_start:
        solid = "".join(text.lstrip()[:_PEEK].split())
        if any(solid.startswith(start) or start.startswith(solid) for start in _REPLY_STARTS):
            return 0
    for place in (bracket.start() for bracket in _BRACKET.finditer(text)):
        if any(tag.startswith(text[place : place + len(tag)]) for tag in _TAGS):
            return place
    return len(text)


def final_calls(text: str, tools: Tools, *, is_reply_start: bool) -> tuple[str, list[Call]]:
    """The calls that the text ends with, and the prose before them."""
    tags = (tag.start() for tag in _TAG.finditer(text))
    for start in itertools.islice(itertools.chain([0] if is_reply_start else [], tags), MAX_STARTS):
        try:
            if start and not _is_prose(text[:start]):
                break
            return text[:start], _calls(text, start, tools)
        except (ValueError, RecursionError):
            continue
    return text, []


def piece(index: int, name: str, arguments: str) -> JSON:
    """A whole call, for a `Delta`."""
    function = {"name": name, "arguments": arguments}
    return {"index": index, "id": secrets.token_hex(16), "type": "function", "function": function}


def _is_prose(text: str) -> bool:
    """A call that follows a broken one may be quoted in its arguments, or depend on it."""
    return not re.search(r'<function=|<invoke name=|\{\s*"name"', text)


def _calls(text: str, place: int, tools: Tools) -> list[Call]:
    """Raises `ValueError` unless the rest of the text is nothing but whole calls of these tools."""
    calls: list[tuple[str, Any]] = []
    while (place := _past_padding(text, place)) < len(text):
        if opening := _FUNCTION.match(text, place):
            arguments, place = _tagged_arguments(text, opening, tools.get(opening[2], {}))
            calls.append((opening[2], arguments))
        else:
            value, place = _DECODER.raw_decode(text, place)
            calls += _calls_in_json(value, tools)
    if not all(name in tools and isinstance(arguments, dict) for name, arguments in calls):
        raise ValueError("not a call of an offered tool")
    # Encoding refuses half a surrogate pair, which no client could be sent.
    return [(name, json.dumps(given, ensure_ascii=False, allow_nan=False).encode().decode()) for name, given in calls]


def _past_padding(text: str, place: int) -> int:
    padding = _PADDING.match(text, place)
    return padding.end() if padding else place


def _calls_in_json(value: Any, tools: Tools) -> list[tuple[str, Any]]:
    match value:
        case [*items] | {"tool_calls": [*items]}:
            return [call for item in items for call in _calls_in_json(item, tools)]
        case {"function": dict(function)}:
            return _calls_in_json(function, tools)
        case dict():
            fields = {key: field for key, field in value.items() if key not in _LABEL_KEYS}
            name = next((fields.pop(key) for key in _NAME_KEYS if key in fields), None)
            arguments = next((fields.pop(key) for key in _ARGUMENT_KEYS if key in fields), None)
            # Other fields show a tool's definition, or data that happens to have a name.
            if isinstance(name, str) and not fields and (arguments is not None or not _needs_arguments(name, tools)):
                return [(name, _DECODER.decode(arguments) if isinstance(arguments, str) else arguments or {})]
    raise ValueError("not a call")


def _needs_arguments(name: str, tools: Tools) -> bool:
    return bool(tools.get(name, {}).get("required"))


def _tagged_arguments(text: str, opening: re.Match[str], schema: JSON) -> tuple[Any, int]:
    arguments: JSON = {}
    place = opening.end()
    closing = f"</{opening[1]}>"
    if text.startswith("{", place):
        arguments, place = _DECODER.raw_decode(text, place)
    else:
        while parameter := _PARAMETER.match(text, place):
            arguments[parameter[1]] = typed(parameter[2], parameter[1], schema)
            place = parameter.end()
    end = text.index(closing, place)
    if text[place:end].strip():
        raise ValueError("not a parameter")
    return arguments, end + len(closing)


def typed(text: str, name: str, schema: JSON) -> Any:
    """Tags quote nothing, so only the schema tells the string `1` from the number."""
    match schema:
        case {"properties": {**properties}} if not _takes_string(properties.get(name, {"type": "string"})):
            try:
                return _DECODER.decode(text.lower() if text in ("True", "False") else text)
            except ValueError:
                pass
    return text


def _takes_string(schema: Any) -> bool:
    match schema:
        case {"type": [*kinds]}:
            return "string" in kinds
        case {"anyOf": [*choices]} | {"oneOf": [*choices]}:
            return any(map(_takes_string, choices))
        case {"enum": [*values]}:
            return any(isinstance(value, str) for value in values)
    return isinstance(schema, dict) and schema.get("type") == "string"
