"""Input items as the API gives them back: with an id, a status, and all that a client may leave out."""

from collections.abc import Iterable, Iterator
from typing import Any

from warmslot.api.dialects.translation import as_json
from warmslot.plugin import JSON, Message

INPUT_PREFIX = "in_"
_WITHOUT_STATUS = ("additional_tools", "compaction", "compaction_trigger", "reasoning")


def listed(items: Iterable[JSON], response_id: str) -> list[JSON]:
    """`items` have been checked."""
    stem = response_id.removeprefix("resp_")
    return [_in_full(item, f"{INPUT_PREFIX}{stem}_{index}") for index, item in enumerate(items)]


def is_reference(item: JSON) -> bool:
    return bool(item["type"] == "item_reference")


def items_of(messages: Iterable[Message]) -> Iterator[JSON]:
    """For a response of which only the chat messages were kept."""
    for message in messages:
        content = message["content"]
        if isinstance(content, list):
            content = list(map(_from_chat, content))
        if message["role"] == "tool":
            yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": content}
            continue
        if reasoning := message.get("reasoning_content"):
            yield {"type": "reasoning", "content": [{"type": "reasoning_text", "text": reasoning}]}
        if content or message["role"] != "assistant":
            yield {"role": message["role"], "content": content}
        for call in message.get("tool_calls", ()):
            yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def _from_chat(part: JSON) -> JSON:
    match part:
        case {"image_url": {"url": url}}:
            return {"type": "input_image", "image_url": url}
        case {"file": dict(file)}:
            return {"type": "input_file", **file}
    return part


def _in_full(given: JSON, identity: str) -> JSON:
    kind = "message" if "role" in given else "item_reference"
    item = {"type": kind, "id": identity} | {key: value for key, value in given.items() if value is not None}
    if item["type"] not in _WITHOUT_STATUS:
        item.setdefault("status", "completed")
    match item:
        case {"type": "message", "content": str(text)}:
            item["content"] = [_part({"type": "text", "text": text}, item["role"])]
        case {"type": "message", "content": list(parts)}:
            item["content"] = [_part(part, item["role"]) for part in parts]
        case {"type": "function_call"}:
            item["arguments"] = as_json(item.get("arguments", ""))
        case {"type": "function_call_output" | "custom_tool_call_output", "output": list(parts)}:
            item["output"] = [_part(part, "tool") for part in parts]
        case {"type": "reasoning"}:
            item.setdefault("summary", [])
        case {"type": "tool_search_call" | "tool_search_output"}:
            item.setdefault("execution", "client" if "call_id" in item else "server")
    return item


def _part(part: Any, role: str) -> Any:
    match part:
        case {"type": "text" | "input_text" | "output_text"} if role == "assistant":
            return {"annotations": [], "logprobs": [], **part, "type": "output_text"}
        case {"type": "text" | "input_text" | "output_text", "text": text}:
            return {"type": "input_text", "text": text}
        case {"type": "input_image"}:
            return {"detail": "auto", "image_url": None, **part}
    return part
