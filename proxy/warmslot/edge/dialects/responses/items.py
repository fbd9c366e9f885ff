"""The Responses API's input items, as chat messages."""

import base64
from typing import Any

from warmslot.edge.body import expect, invalid, objects, optional
from warmslot.edge.dialects.custom_tools import custom_arguments
from warmslot.edge.dialects.ignored import report_ignored
from warmslot.edge.dialects.responses.store import ResponseStore
from warmslot.edge.dialects.responses.tools import Toolbox, flat_name
from warmslot.edge.dialects.translation import (
    as_content,
    audio_part,
    function_call,
    image_part,
    text_field,
    text_part,
)
from warmslot.edge.validation import MAX_MESSAGES, MAX_PARTS
from warmslot.plugin import JSON, Message, Request

MAX_ITEMS = 3 * MAX_MESSAGES
MAX_REFERENCES = 1_000
_TEXTS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}


class History:
    """One reply comes as several items: its reasoning, its text, and each call."""

    def __init__(self, toolbox: Toolbox, store: ResponseStore, origin: Request) -> None:
        self.messages: list[Message] = []
        self._toolbox = toolbox
        self._store = store
        self._origin = origin
        self._references = 0

    def add_all(self, items: Any) -> None:
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        elif not isinstance(items, list):
            raise invalid("input", "must be a string or an array of items")
        for name, item in objects(items, "input", MAX_ITEMS):
            is_reference = item.get("type") in (None, "item_reference") and "id" in item and "role" not in item
            self._add(self._referred(item, name) if is_reference else item, name)

    def _referred(self, reference: JSON, name: str) -> JSON:
        self._references += 1
        if self._references > MAX_REFERENCES:
            raise invalid("input", f"has more than {MAX_REFERENCES} item references")
        return self._store.item(text_field(reference, "id", name), f"{name}.id")

    def _add(self, item: JSON, name: str) -> None:
        match kind := optional(item, "type", str, "message", within=name):
            case "message":
                self._add_message(item, name)
            case "reasoning":
                self._add_reasoning(item, name)
            case "function_call":
                self._add_call(item, name, text_field(item, "arguments", name) or "{}")
            case "custom_tool_call":
                self._add_call(item, name, custom_arguments(text_field(item, "input", name)))
            case "function_call_output" | "custom_tool_call_output":
                result = {"role": "tool", "tool_call_id": optional(item, "call_id", str, within=name)}
                self.messages.append(
                    {**result, "content": _content(item.get("output"), f"{name}.output", self._origin)}
                )
            case "additional_tools":
                self._toolbox.add(item.get("tools"), f"{name}.tools")
            case _:
                report_ignored(self._origin, f"item {kind}")

    def _add_message(self, item: JSON, name: str) -> None:
        role, content = item.get("role"), _content(item.get("content"), f"{name}.content", self._origin)
        if role not in ("user", "assistant", "system", "developer"):
            raise invalid(f"{name}.role", 'must be "user", "assistant", "system" or "developer"')
        last = self._last_reply()
        if role == "assistant" and last and not last["content"]:
            last["content"] = content
        elif role == "assistant" and last and last.get("tool_calls") and isinstance(content, str):
            last["content"] += content if isinstance(last["content"], str) else [text_part(content)]
        else:
            self.messages.append({"role": role, "content": content})

    def _add_reasoning(self, item: JSON, name: str) -> None:
        field = "content" if item.get("content") else "summary"
        parts = objects(item.get(field) or [], f"{name}.{field}", MAX_PARTS)
        if not (text := "\n".join(text_field(part, "text", part_name) for part_name, part in parts)):
            if item.get("encrypted_content"):
                report_ignored(self._origin, "encrypted reasoning")
            return
        last = self._last_reply()
        reply = last if last and (last.get("tool_calls") or not last["content"]) else self._new_reply()
        reply["reasoning_content"] = reply.get("reasoning_content", "") + text

    def _add_call(self, item: JSON, name: str, arguments: str) -> None:
        call = function_call(text_field(item, "call_id", name), flat_name(item, name), arguments)
        (self._last_reply() or self._new_reply()).setdefault("tool_calls", []).append(call)

    def _last_reply(self) -> Message | None:
        return self.messages[-1] if self.messages and self.messages[-1]["role"] == "assistant" else None

    def _new_reply(self) -> Message:
        self.messages.append({"role": "assistant", "content": ""})
        return self.messages[-1]


def _content(content: Any, param: str, origin: Request) -> str | list[JSON]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise invalid(param, "must be a string or an array of parts")
    return as_content([one for name, part in objects(content, param, MAX_PARTS) if (one := _part(part, name, origin))])


def _part(part: JSON, name: str, origin: Request) -> JSON | None:
    kind = expect(part.get("type"), str, f"{name}.type")
    if kind in _TEXTS:
        return text_part(text_field(part, _TEXTS[kind], name))
    if kind in ("input_image", "input_audio") and part.get("file_id"):
        raise invalid(f"{name}.file_id", "can't be used, as Warmslot keeps no files. Send a URL")
    if kind == "input_image":
        url = part.get("image_url")
        return image_part(expect(url.get("url") if isinstance(url, dict) else url, str, f"{name}.image_url"))
    if kind == "input_audio":
        source = optional(part, kind, dict, within=name)
        return audio_part(text_field(part, "audio_url", name)) if source is None else {"type": kind, kind: source}
    if kind == "input_file":
        return text_part(_file_text(part, name))
    report_ignored(origin, f"part {kind}")
    return None


def _file_text(part: JSON, name: str) -> str:
    header, _, data = optional(part, "file_data", str, "", within=name).partition(";base64,")
    if not header.startswith(("data:text/", "data:application/json")):
        raise invalid(name, "must be a text file, sent as a data URL in `file_data`: llama-server reads no PDF")
    try:
        text = base64.b64decode(data).decode()
    except ValueError:
        raise invalid(f"{name}.file_data", "is not UTF-8 text in base64") from None
    title = optional(part, "filename", str, within=name)
    return f"{title}\n{text}" if title else text
