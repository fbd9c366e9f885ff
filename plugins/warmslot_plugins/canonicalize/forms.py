"""Putting messages and tools back in the form in which they were first seen.

Nothing is ever sorted: the slot holds the order that was first sent, whatever that was.
"""

import hashlib

import orjson

from warmslot.plugin import JSON, Message, Request, Storage, text_of


def of(message: Message) -> JSON:
    """What must be stored to spell an equivalent message as this one. Often that is nothing."""
    content = message.get("content")
    form: JSON = {}
    if _has_media(message):
        return form
    may_be_json = message["role"] == "tool" and text_of(message).lstrip().startswith(("{", "["))
    if message["role"] == "assistant" or may_be_json or not isinstance(content, str):
        form["content"] = content
    if calls := message.get("tool_calls"):
        form["arguments"] = [call["function"]["arguments"] for call in calls]
    return form


def restore(message: Message, form: JSON) -> None:
    if not _has_media(message):
        message["content"] = form["content"] if "content" in form else text_of(message)
    for call, arguments in zip(message.get("tool_calls") or (), form.get("arguments", ()), strict=False):
        call["function"]["arguments"] = arguments


def restore_tools(request: Request, storage: Storage) -> None:
    """The same tools, with the same schemas, get the order that they first had in this scope."""
    if not (tools := request.body.get("tools")):
        return
    unordered = sorted(orjson.dumps(tool, option=orjson.OPT_SORT_KEYS) for tool in tools)
    key = f"tools:{hashlib.sha256(b''.join(unordered)).hexdigest()}"
    if first_seen := storage.get(request.scope, key):
        request.body["tools"] = first_seen
    else:
        storage.put(request.scope, key, tools)


def _has_media(message: Message) -> bool:
    content = message.get("content")
    return isinstance(content, list) and any(part["type"] != "text" for part in content)
