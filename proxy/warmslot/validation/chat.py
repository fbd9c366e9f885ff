"""The shape that the pipeline may count on."""

from typing import Any

from warmslot.llamacpp import wrapper
from warmslot.plugin import JSON
from warmslot.validation.fields import MAX_DEPTH, expect, holds_deep_json, invalid, objects, optional

MAX_MESSAGES = 10_000
MAX_PARTS = 1_000
MAX_TOOLS = 1_000
MAX_TEXT = 4 * 1024**2
"""Tokenizing takes 50 bytes of the server's memory a character."""
_TEXT_FIELDS = frozenset({"name", "tool_call_id", "reasoning_content"})
_VIDEO_TYPES = ("input_video", "video_url")
PART_TYPES = ("text", "image_url", "input_audio", *_VIDEO_TYPES, "file")


def check_chat(body: JSON) -> None:
    if not (messages := objects(body.get("messages"), "messages", MAX_MESSAGES)):
        raise invalid("messages", "is empty")
    for name, message in messages:
        _check_message(message, name)
    for name, tool in objects(body.get("tools") or [], "tools", MAX_TOOLS):
        if tool.get("type") != "function":
            raise invalid(f"{name}.type", 'must be "function" or "custom"')
        function = expect(tool.get("function"), dict, f"{name}.function")
        expect(function.get("name"), str, f"{name}.function.name")
        # Newer builds fill these in themselves, and 7423 refuses a tool without them.
        function["description"] = optional(function, "description", str, "", within=f"{name}.function")
        function["parameters"] = optional(function, "parameters", dict, {}, within=f"{name}.function")
    for variable in (wrapper.HISTORY, wrapper.OPENING):
        if variable in optional(body, "chat_template_kwargs", dict, {}):
            raise invalid(f"chat_template_kwargs.{variable}", "is reserved")
    if optional(body, "top_logprobs", int) is not None and not optional(body, "logprobs", bool):
        raise invalid("top_logprobs", "needs `logprobs: true`")


def check_prompt(prompt: Any, param: str) -> None:
    """One prompt of a raw completion: text, token ids with or without text between, or text with media."""
    if isinstance(prompt, dict):
        expect(prompt.get("prompt_string"), str, f"{param}.prompt_string")
        for index, data in enumerate(optional(prompt, "multimodal_data", list, [], within=param)):
            expect(data, str, f"{param}.multimodal_data[{index}]")
    elif isinstance(prompt, list):
        if not all(isinstance(part, str) or (type(part) is int and 0 <= part < 2**31) for part in prompt):
            raise invalid(param, "may hold only strings and token ids")
    else:
        expect(prompt, str, param)


def check_infill(body: JSON) -> None:
    for field in ("input_prefix", "input_suffix", "prompt"):
        body[field] = optional(body, field, str, "")
    texts = [body["input_prefix"], body["input_suffix"], body["prompt"]]
    body["input_extra"] = optional(body, "input_extra", list, [])
    for name, chunk in objects(body["input_extra"], "input_extra", MAX_PARTS):
        texts += (
            expect(chunk.get("text"), str, f"{name}.text"),
            expect(chunk.get("filename", ""), str, f"{name}.filename"),
        )
    check_size(texts, "input_prefix + input_suffix + input_extra")


def check_size(value: Any, param: str, limit: int = MAX_TEXT) -> None:
    """For a text, or an array of texts and token ids."""
    parts = value if isinstance(value, list) else [value]
    if (size := sum(len(part) if isinstance(part, str) else 1 for part in parts)) > limit:
        raise invalid(param, f"has {size} characters or tokens, and the limit is {limit}")


def _check_message(message: JSON, name: str) -> None:
    role = expect(message.get("role"), str, f"{name}.role")
    content = message.get("content")
    if isinstance(content, list):
        for part_name, part in objects(content, f"{name}.content", MAX_PARTS):
            _check_part(part, part_name)
    elif "content" not in message and role not in ("assistant", "tool"):
        raise invalid(f"{name}.content", "is required")
    elif content is not None and not isinstance(content, str):
        raise invalid(f"{name}.content", "must be a string or an array of parts")

    # SDKs send nulls for fields that a reply lacked, some of which the server refuses.
    for field in [field for field, value in message.items() if value is None and field != "content"]:
        del message[field]
    for field in message.keys() & _TEXT_FIELDS:
        optional(message, field, str, within=name)
    if "tool_calls" in message:
        for call_name, call in objects(message["tool_calls"], f"{name}.tool_calls", MAX_TOOLS):
            _check_call(call, call_name)
    if content is None and not (role == "assistant" and message.get("tool_calls")):
        message["content"] = ""


def _check_call(call: JSON, name: str) -> None:
    call["type"] = call.get("type") or "function"
    if call["type"] != "function":
        raise invalid(f"{name}.type", 'must be "function" or "custom"')
    if optional(call, "id", str, within=name) is None:
        call.pop("id", None)
    function = expect(call.get("function"), dict, f"{name}.function")
    expect(function.get("name"), str, f"{name}.function.name")
    if function.get("arguments") in (None, []):  # Some languages write an empty object as an empty array.
        function["arguments"] = "{}"
    if not isinstance(function["arguments"], str | dict):
        raise invalid(f"{name}.function.arguments", "must be a string")
    if isinstance(function["arguments"], str) and holds_deep_json(function["arguments"]):
        raise invalid(f"{name}.function.arguments", f"is nested more than {MAX_DEPTH} levels deep")


def _check_part(part: JSON, name: str) -> None:
    if (kind := part.get("type")) not in PART_TYPES:
        raise invalid(f"{name}.type", f"must be one of {', '.join(PART_TYPES)}")
    if kind == "text":
        expect(part.get("text"), str, f"{name}.text")
    elif kind == "file":
        file = expect(part.get("file"), dict, f"{name}.file")
        expect(file.get("file_data"), str, f"{name}.file.file_data")
        optional(file, "filename", str, within=f"{name}.file")
    elif kind in _VIDEO_TYPES and not isinstance(part.get(kind), str):
        video = expect(part.get(kind), dict, f"{name}.{kind}")
        field = "data" if "data" in video else "url"
        expect(video.get(field), str, f"{name}.{kind}.{field}")
