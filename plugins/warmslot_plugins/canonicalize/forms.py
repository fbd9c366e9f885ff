"""Putting messages and tools back in the form in which they were first seen.

Nothing is ever sorted: the slot holds the order that was first sent, whatever that was.
"""

import hashlib
import itertools
from typing import Any

import orjson

from warmslot.plugin import IN_HISTORY, JSON, Message, Request, Storage, has_media, listed_tools, text_of


def of(message: Message) -> JSON:
    """What must be stored to spell an equivalent message as this one. Often that is nothing."""
    content = message.get("content")
    form: JSON = {}
    if has_media(message):
        return form
    if message["role"] == "assistant" or not isinstance(content, str):
        form["content"] = content
    calls = message.get("tool_calls")
    if calls:
        form["arguments"] = [call["function"]["arguments"] for call in calls]
        form["ids"] = [call.get("id") for call in calls]
    return form


def restore(history: list[Message], index: int, form: JSON, *, with_ids: bool) -> None:
    """`with_ids` is for ids that the server made up, or that are known to be this conversation's."""
    message = history[index]
    if not has_media(message):
        message["content"] = form["content"] if "content" in form else text_of(message)
    calls = message.get("tool_calls") or ()
    for call, arguments in zip(calls, form.get("arguments", ()), strict=False):
        call["function"]["arguments"] = arguments
    # Some templates show ids. The results must follow their calls.
    first_ids = dict(zip((call.get("id") for call in calls), form.get("ids", ()), strict=False))
    if with_ids and calls and len(first_ids) == len(calls) and all(first_ids.values()):
        for call in calls:
            call["id"] = first_ids[call.get("id")]
        for result in itertools.takewhile(lambda later: later["role"] == "tool", history[index + 1 :]):
            answers = result.get("tool_call_id")
            if answers in first_ids:
                result["tool_call_id"] = first_ids[answers]


def restore_tools(request: Request, storage: Storage, last_turn: JSON | None) -> str | None:
    """The same tools, with the same schemas, get the order that they first had. Returns the key that holds that.

    The order of a schema's properties is the order in which the model writes them, so it has meaning. A new chat
    gets the order that it sends, and a chat under way keeps that of its `last_turn`.
    """
    tools = listed_tools(request.body)
    if not tools:
        return None
    found = [tool for tool in request.body["tools"] if IN_HISTORY in tool]
    unordered = sorted(orjson.dumps(tool, option=orjson.OPT_SORT_KEYS) for tool in tools)
    key = f"tools:{hashlib.sha256(b''.join(unordered)).hexdigest()}"
    # A turn that names no key was stored when each set of tools had only one order.
    kept = last_turn and last_turn.get("tools", key)
    first_seen = storage.get(request.scope, kept) if kept and kept.startswith(key) else None
    if first_seen:
        request.body["tools"] = first_seen + found
        return str(kept)

    first_seen = storage.get(request.scope, key)
    if first_seen and _order_of(tools) != _order_of(first_seen):
        key = f"{key}:{_order_of(tools)}"
        first_seen = storage.get(request.scope, key)
    if first_seen:
        request.body["tools"] = first_seen + found
    else:
        storage.put(request.scope, key, tools)
    return key


def _order_of(tools: list[JSON]) -> str:
    """A digest in which the order of properties counts, and that of tools and of other keys does not."""
    spelled = sorted(orjson.dumps(_with_order(tool), option=orjson.OPT_SORT_KEYS) for tool in tools)
    return hashlib.sha256(b"".join(spelled)).hexdigest()[:32]


def _with_order(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_order, value))
    if not isinstance(value, dict):
        return value
    properties = value.get("properties")
    members = {key: _with_order(member) for key, member in value.items()}
    return [members, list(properties) if isinstance(properties, dict) else None]
