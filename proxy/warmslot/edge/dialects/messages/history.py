"""Anthropic's messages and content blocks, as chat messages."""

from typing import Any

import orjson

from warmslot.edge.body import expect, invalid, objects, optional
from warmslot.edge.dialects.ignored import report_ignored
from warmslot.edge.dialects.translation import (
    as_content,
    function_call,
    image_part,
    text_field,
    text_part,
)
from warmslot.edge.validation import MAX_MESSAGES, MAX_PARTS
from warmslot.plugin import JSON, Message, Request


def translate_history(system: Any, messages: Any, origin: Request) -> list[Message]:
    history: list[Message] = []
    if system:
        history.append({"role": "system", "content": as_content(_parts(system, "system", origin))})
    if not (given := objects(messages, "messages", MAX_MESSAGES)):
        raise invalid("messages", "is empty")
    for name, message in given:
        role = message.get("role")
        content = message.get("content")
        blocks = [] if content is None and role == "system" else _blocks(content, f"{name}.content")
        if role == "assistant":
            if not history or history[-1]["role"] != role:
                history.append({"role": role, "content": ""})
            _add_reply(history[-1], blocks, origin)
        elif role in ("user", "system"):
            history += _questions(role, blocks, origin)
        else:
            raise invalid(f"{name}.role", 'must be "user", "assistant" or "system"')
    return history


def _blocks(content: Any, param: str) -> list[tuple[str, JSON]]:
    if isinstance(content, str):
        return [(param, text_part(content))]
    if not isinstance(content, list):
        raise invalid(param, "must be a string or an array of content blocks")
    blocks = objects(content, param, MAX_PARTS)
    for name, block in blocks:
        text_field(block, "type", name)
    return blocks


def _add_reply(reply: Message, blocks: list[tuple[str, JSON]], origin: Request) -> None:
    for name, block in blocks:
        match block["type"]:
            case "text":
                reply["content"] += text_field(block, "text", name)
            case "compaction" if summary := optional(block, "content", str, within=name):
                reply["content"] += summary
            case "thinking":
                reply["reasoning_content"] = reply.get("reasoning_content", "") + text_field(block, "thinking", name)
            case "tool_use":
                arguments = orjson.dumps(optional(block, "input", dict, {}, within=name)).decode()
                call = function_call(text_field(block, "id", name), text_field(block, "name", name), arguments)
                reply.setdefault("tool_calls", []).append(call)
            case kind:
                report_ignored(origin, f"block {kind}")


def _questions(role: str, blocks: list[tuple[str, JSON]], origin: Request) -> list[Message]:
    """Results come first, because a template wants them straight after their calls."""
    results = [_result(block, name, origin) for name, block in blocks if block["type"] == "tool_result"]
    parts = [
        part for name, block in blocks if block["type"] != "tool_result" for part in _parts_of(block, name, origin)
    ]
    # A user's turn stays even if nothing is left of it, because many templates want the roles to alternate.
    is_kept = parts or (role == "user" and not results)
    return [*results, {"role": role, "content": as_content(parts)}] if is_kept else results


def _result(block: JSON, name: str, origin: Request) -> Message:
    parts = _parts(block.get("content") or "", f"{name}.content", origin)
    if optional(block, "is_error", bool, within=name) or block.get("status") == "failed":
        parts.insert(0, text_part("[The tool failed]"))
    return {"role": "tool", "tool_call_id": text_field(block, "tool_use_id", name), "content": as_content(parts)}


def _parts(content: Any, param: str, origin: Request) -> list[JSON]:
    return [part for name, block in _blocks(content, param) for part in _parts_of(block, name, origin)]


def _parts_of(block: JSON, name: str, origin: Request) -> list[JSON]:
    match block.get("type"):
        case "text":
            return [text_part(text_field(block, "text", name))]
        case "image":
            return [image_part(_image_url(expect(block.get("source"), dict, f"{name}.source"), f"{name}.source"))]
        case "document":
            source = expect(block.get("source"), dict, f"{name}.source")
            return _headings(block, name, "title", "context") + _document(source, f"{name}.source", origin)
        case "search_result":
            return _headings(block, name, "title", "source") + _parts(block.get("content"), f"{name}.content", origin)
        case "compaction" if summary := optional(block, "content", str, within=name):
            return [text_part(summary)]
        case "tool_reference":
            return [text_part(text_field(block, "tool_name", name))]
    report_ignored(origin, f"block {block['type']}")
    return []


def _headings(block: JSON, name: str, *fields: str) -> list[JSON]:
    return [text_part(text) for field in fields if (text := optional(block, field, str, within=name))]


def _image_url(source: JSON, name: str) -> str:
    if source.get("type") == "base64":
        return f"data:{text_field(source, 'media_type', name)};base64,{text_field(source, 'data', name)}"
    if source.get("type") == "url":
        return text_field(source, "url", name)
    raise invalid(f"{name}.type", 'must be "base64" or "url": Warmslot keeps no files')


def _document(source: JSON, name: str, origin: Request) -> list[JSON]:
    if source.get("type") == "text":
        return [text_part(text_field(source, "data", name))]
    if source.get("type") == "content":
        return _parts(source.get("content"), f"{name}.content", origin)
    raise invalid(f"{name}.type", 'must be "text" or "content": llama-server reads no PDF or file')
