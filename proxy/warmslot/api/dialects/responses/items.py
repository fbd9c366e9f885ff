"""The Responses API's input items, as chat messages."""

import base64
import contextlib
from collections.abc import Iterator

from warmslot.api.dialects.custom_tools import custom_arguments
from warmslot.api.dialects.ignored import report_ignored
from warmslot.api.dialects.responses import compaction
from warmslot.api.dialects.responses import request as api
from warmslot.api.dialects.responses.store import ResponseStore
from warmslot.api.dialects.responses.tools import SEARCH, Toolbox, flat_name
from warmslot.api.dialects.translation import (
    as_content,
    audio_part,
    file_part,
    function_call,
    image_part,
    replace_unreadable,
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
        self.tools = api.BroughtTools()
        self.ends_with_trigger = False
        self._toolbox = toolbox
        self._store = store
        self._origin = origin

    def read(self, items: list[api.Item]) -> None:
        if sum(isinstance(item, api.Reference) for item in items) > MAX_REFERENCES:
            raise invalid("input", f"has more than {MAX_REFERENCES} item references")
        for earlier in self._store.earlier_tools:
            self._toolbox.add(earlier.listed, "previous_response_id.tools")
            self._toolbox.define(earlier.defined, "previous_response_id.tools")
        for index, item in enumerate(items):
            if self.ends_with_trigger:
                raise invalid(f"input[{index - 1}]", "is a `compaction_trigger`, which must be the last item")
            self._add(item, f"input[{index}]")
        replace_unreadable(self.messages, self._origin)

    def _add(self, item: api.Item, name: str) -> None:
        match item:
            case api.Turn():
                self._add_message(item.role, as_content(self._parts(item.content, f"{name}.content")))
            case api.Reasoning():
                self._add_reasoning(item)
            case api.FunctionCall() | api.CustomCall() | api.SearchCall(call_id=str()):
                self._add_call(item)
            case api.CallOutput():
                content = as_content(self._parts(item.output, f"{name}.output"))
                self.messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
            case api.SearchOutput() | api.AdditionalTools():
                self._add_tools(item, f"{name}.tools")
            case api.Reference():
                stored = self._store.item(item.id, f"{name}.id")
                self._add(api.ResponsesRequest.read({"input": [stored]}).input[0], name)
            case api.Compaction() if (summary := compaction.summary_in(item.encrypted_content)) is not None:
                self.messages.append(compaction.as_message(summary))
            case api.CompactionTrigger():
                self.ends_with_trigger = True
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

    def _add_call(self, item: api.FunctionCall | api.CustomCall | api.SearchCall) -> None:
        name = SEARCH.name if isinstance(item, api.SearchCall) else flat_name(item)
        arguments = custom_arguments(item.input) if isinstance(item, api.CustomCall) else item.arguments or "{}"
        call = function_call(item.call_id or "", name, arguments)
        (self._last_reply() or self._new_reply()).setdefault("tool_calls", []).append(call)
        self._toolbox.offer.allow(name)

    def _add_tools(self, item: api.SearchOutput | api.AdditionalTools, name: str) -> None:
        """Only tools that come before the conversation are listed: there they cost no prefix."""
        if isinstance(item, api.SearchOutput) and item.call_id:
            content = self._toolbox.define(item.tools, name) or "No tool was found."
            self.messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
        elif self._has_begun():
            if content := self._toolbox.define(item.tools, name):
                self.messages.append({"role": "user", "content": content})
        else:
            self._toolbox.add(item.tools, name)
            self.tools.listed += item.tools
            return
        self.tools.defined += item.tools

    def _has_begun(self) -> bool:
        follows_stored = bool(self._store.conversation)
        return follows_stored or any(message["role"] == "assistant" for message in self.messages)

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
