"""When two spellings of a message mean the same."""

import hashlib
import json
from decimal import Decimal
from typing import Any

import orjson

from warmslot.plugin.messages import JSON, Message, text_of
from warmslot.plugin.parts import Picture

# Parsing can't be interrupted, and its cost goes by the number of values. Larger arguments are compared as text.
MAX_PARSED_CHARS = 1024**2
MAX_PARSED_VALUES = 20_000


def digest(value: Any) -> str:
    """A key for a JSON value that ignores the order of object keys."""
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]


def meaning(message: Message, call_numbers: dict[str, int]) -> list[Any]:
    """What a message says, less its reasoning and whatever clients respell.

    A tool result is text that the model reads, JSON or not, so `3.10` is not `3.1` there.
    Call ids count only for which result they tie to which call: `call_numbers` carries that along a history.
    """
    role = message["role"]
    content = message.get("content")
    said: Any = text_of(message)
    if isinstance(content, list) and any(part.get("type") != "text" for part in content):
        said = {"parts": [[part.get("type"), _value_of(part)] for part in content]}
    elif role == "assistant":
        said = said.strip()

    calls: list[Any] = []
    for call in message.get("tool_calls") or ():
        call_numbers[call.get("id") or ""] = len(calls)
        arguments = call["function"].get("arguments") or "{}"
        spelled = arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()
        calls.append([call["function"]["name"], _parsed(spelled)])
    answers = message.get("tool_call_id")
    return [role, said, calls, call_numbers.get(answers or "", answers), message.get("name") or None]


def _value_of(part: JSON) -> Any:
    value = part.get(part.get("type", ""))
    url = value.get("url") if isinstance(value, dict) else None
    return {"picture": url.digest} if isinstance(url, Picture) else value


def _parsed(text: str) -> Any:
    """A JSON object or array in one spelling. Any other text stays as it is."""
    if len(text) > MAX_PARSED_CHARS or text.count(",") > MAX_PARSED_VALUES or not text.lstrip().startswith(("{", "[")):
        return text
    try:
        # As floats, long numbers would be equal that are not.
        value = json.loads(text, parse_int=Decimal, parse_float=Decimal, object_pairs_hook=_unique)
        return {"json": json.dumps(value, sort_keys=True, separators=(",", ":"), default=_spell_number)}
    except (ValueError, ArithmeticError, RecursionError):
        return text


def _spell_number(number: Decimal) -> dict[str, Any]:
    sign, digits, exponent = number.as_tuple()
    kept = "".join(map(str, digits)).rstrip("0")
    assert isinstance(exponent, int)
    return {"": f"{sign}:{kept}e{exponent + len(digits) - len(kept)}" if kept else "0"}


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # Keys are marked, so that no object can pass for a number.
    members = {f".{key}": value for key, value in pairs}
    if len(members) < len(pairs):
        raise ValueError("the order of repeated keys matters")
    return members
