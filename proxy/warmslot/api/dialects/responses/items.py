"""The Responses API's input items, as chat messages."""

import base64
import contextlib
from collections.abc import Iterator

from warmslot.api.dialects.custom_tools import custom_arguments
from warmslot.api.dialects.ignored import report_ignored
from warmslot.api.dialects.responses import request as api
from warmslot.api.dialects.responses.store import ResponseStore
from warmslot.api.dialects.responses.tools import Toolbox, flat_name
from warmslot.api.dialects.translation import (
    as_content,
    audio_part,
    file_part,
    function_call,
    image_part,
    text_part,
    unreadable_part,
)
from warmslot.plugin import JSON, Message, Request
from warmslot.validation.fields import invalid

MAX_REFERENCES = 1_000
_SOURCES = {
    "input_file": ("A file", "file_data"),
    "input_image": ("An image", "image_url"),
    "input_audio": ("A recording", "audio_url"),
}


class History:
    """One reply comes as several items: its reasoning, its text, and each call."""

    def __init__(self, toolbox: Toolbox, store: ResponseStore, origin: Request) -> None:
        self.messages: list[Message] = []
        self._toolbox = toolbox
        self._store = store
        self._origin = origin

    def add_all(self, items: list[api.Item]) -> None:
        if sum(isinstance(item, api.Reference) for item in items) > MAX_REFERENCES:
            raise invalid("input", f"has more than {MAX_REFERENCES} item references")
        for index, item in enumerate(items):
            self._add(item, f"input[{index}]")

    def _add(self, item: api.Item, name: str) -> None:
        match item:
            case api.Turn():
                self._add_message(item.role, as_content(self._parts(item.content, f"{name}.content")))
            case api.Reasoning():
                self._add_reasoning(item)
            case api.FunctionCall():
                self._add_call(item, item.arguments or "{}")
            case api.CustomCall():
                self._add_call(item, custom_arguments(item.input))
            case api.CallOutput():
                content = as_content(self._parts(item.output, f"{name}.output"))
                self.messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
            case api.AdditionalTools():
                self._toolbox.add(item.tools, f"{name}.tools")
            case api.Reference():
                self.add_all(api.ResponsesRequest.read({"input": [self._store.item(item.id, f"{name}.id")]}).input)
            case _:
                report_ignored(self._origin, f"item {item.type}")

    def _add_message(self, role: str, content: str | list[JSON]) -> None:
        last = self._last_reply()
        if role == "assistant" and last and not last["content"]:
            last["content"] = content
        elif role == "assistant" and last and last.get("tool_calls") and isinstance(content, str):
            last["content"] += content if isinstance(last["content"], str) else [text_part(content)]
        else:
            self.messages.append({"role": role, "content": content})

    def _add_reasoning(self, item: api.Reasoning) -> None:
        if text := "\n".join(part.text for part in item.content or item.summary):
            last = self._last_reply()
            reply = last if last and (last.get("tool_calls") or not last["content"]) else self._new_reply()
            reply["reasoning_content"] = reply.get("reasoning_content", "") + text
        elif item.encrypted_content:
            report_ignored(self._origin, "encrypted reasoning")

    def _add_call(self, item: api.FunctionCall | api.CustomCall, arguments: str) -> None:
        call = function_call(item.call_id, flat_name(item), arguments)
        (self._last_reply() or self._new_reply()).setdefault("tool_calls", []).append(call)

    def _last_reply(self) -> Message | None:
        return self.messages[-1] if self.messages and self.messages[-1]["role"] == "assistant" else None

    def _new_reply(self) -> Message:
        self.messages.append({"role": "assistant", "content": ""})
        return self.messages[-1]

    def _parts(self, parts: list[api.Part], name: str) -> Iterator[JSON]:
        for index, part in enumerate(parts):
            match part:
                case api.Text(text=text) | api.Refusal(refusal=text):
                    yield text_part(text)
                case api.File() if part.file_data:
                    yield _file(part)
                case api.Image() if part.image_url and not part.file_id:
                    yield image_part(part.image_url)
                case api.Audio() if part.input_audio is not None and not part.file_id:
                    yield {"type": "input_audio", "input_audio": part.input_audio}
                case api.Audio() if part.audio_url and not part.file_id:
                    yield audio_part(part.audio_url)
                case api.File() | api.Image() | api.Audio():
                    what, field = _SOURCES[part.type]
                    problem = f"needs `{field}`, and no `file_id`: Warmslot keeps no files, and fetches no PDF"
                    yield unreadable_part(what, f"{name}[{index}]", problem)
                case _:
                    report_ignored(self._origin, f"part {part.type}")


def _file(file: api.File) -> JSON:
    """Plain UTF-8 text needs no plugin."""
    header, _, data = file.file_data.partition(";base64,")
    if header.startswith(("data:text/", "data:application/json")):
        with contextlib.suppress(ValueError):
            return text_part("\n".join(filter(None, [file.filename, base64.b64decode(data).decode("utf-8-sig")])))
    return file_part(file.file_data, file.filename)
