"""The forms of OpenAI's chat that llama-server lacks, rewritten in place as those that it has."""

from warmslot.api.dialects.custom_tools import custom_arguments, custom_parameters
from warmslot.api.dialects.ignored import report_options
from warmslot.api.dialects.translation import (
    as_json,
    function_call,
    function_choice,
    function_tool,
    image_part,
    text_part,
)
from warmslot.api.dialects.unreadable import replace_unreadable, unreadable_part
from warmslot.plugin import JSON, Message, Request
from warmslot.validation.chat import MAX_MESSAGES, MAX_PARTS, MAX_TOOLS, PART_TYPES
from warmslot.validation.fields import expect, invalid, objects, optional


def rewrite_functions(body: JSON, origin: Request) -> bool:
    """Legacy `functions` become tools. Returns whether they did, in which case the client reads `function_call`."""
    if body.get("tools") or not body.get("functions"):
        report_options(body, origin, {"functions": (), "function_call": ("auto",)})
        return False
    functions = objects(body.pop("functions"), "functions", MAX_TOOLS)
    for name, function in functions:
        _text(function, "name", name)
        optional(function, "description", str, within=name)
        optional(function, "parameters", dict, within=name)
    # A legacy reply has room for one call.
    body |= {"tools": [{"type": "function", "function": one} for _, one in functions], "parallel_tool_calls": False}
    match body.pop("function_call", None):
        case None:
            pass
        case "auto" | "none" as mode:
            body["tool_choice"] = mode
        case {"name": chosen} if any(function["name"] == chosen for _, function in functions):
            body["tool_choice"] = function_choice(chosen)
        case _:
            raise invalid("function_call", 'must be "auto", "none", or name one of `functions`')
    return True


def rewrite_custom_tools(body: JSON, origin: Request) -> set[str]:
    """Custom tools become functions, in `tool_choice` too. Returns their names."""
    names = set()
    for index, (name, tool) in enumerate(objects(body.get("tools") or [], "tools", MAX_TOOLS)):
        if tool.get("type") == "custom":
            body["tools"][index] = function = _as_function(tool, f"{name}.custom", origin)
            names.add(function["function"]["name"])
    match body.get("tool_choice"):
        case {"allowed_tools": {"tools": list(chosen)}}:
            pass
        case choice:
            chosen = [choice]
    for one in chosen[:MAX_TOOLS]:
        if isinstance(one, dict) and one.get("type") == "custom":
            one |= {"type": "function", "function": expect(one.get("custom"), dict, "tool_choice.custom")}
    return names


def _as_function(tool: JSON, name: str, origin: Request) -> JSON:
    custom = expect(tool.get("custom"), dict, name)
    grammar = optional(optional(custom, "format", dict, {}, within=name), "grammar", dict, {}, within=f"{name}.format")
    definition = optional(grammar, "definition", str, within=f"{name}.format.grammar")
    parameters = custom_parameters(definition, origin, f"{name}.format")
    return function_tool(_text(custom, "name", name), optional(custom, "description", str, "", within=name), parameters)


def rewrite_history(body: JSON, origin: Request) -> None:
    call_id = None
    for index, (name, message) in enumerate(objects(body.get("messages"), "messages", MAX_MESSAGES)):
        if (call := message.pop("function_call", None)) and not message.get("tool_calls"):
            # The id must be the same on every turn, and Mistral's templates want nine letters or digits.
            call_id, place = f"call{index:05}", f"{name}.function_call"
            called = _text(expect(call, dict, place), "name", place)
            arguments = optional(call, "arguments", str, within=place) or "{}"
            message["tool_calls"] = [function_call(call_id, called, arguments)]
        elif message.get("role") == "function":
            message |= {"role": "tool", "tool_call_id": call_id}
        elif message.get("tool_calls"):
            _rewrite_custom_calls(message, name)
        _rewrite_content(message, name, origin)
        _rewrite_refusal(message, name)
    replace_unreadable(body["messages"], origin)


def _rewrite_custom_calls(message: Message, name: str) -> None:
    for place, call in objects(message["tool_calls"], f"{name}.tool_calls", MAX_TOOLS):
        # A call that was put together from a stream has no type.
        if call.get("type") == "custom" or (call.get("custom") and not call.get("type")):
            custom = expect(call.pop("custom", None), dict, place := f"{place}.custom")
            arguments = custom_arguments(_text(custom, "input", place))
            call |= {"type": "function", "function": {"name": _text(custom, "name", place), "arguments": arguments}}


def _rewrite_content(message: Message, name: str, origin: Request) -> None:
    content = message.get("content")
    if message.get("role") == "tool" and not _is_content(content):
        message["content"] = as_json(content)
        origin.report_repair("value_as_text", f"{name}.content")
    elif isinstance(content, list):
        parts = (_part(part, place, message) for place, part in objects(content, f"{name}.content", MAX_PARTS))
        message["content"] = list(filter(None, parts)) or ""


def _is_content(value: object) -> bool:
    """As against a tool's own data, which the client has not put into a string."""
    is_parts = isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)
    return is_parts or isinstance(value, str | None)


def _part(part: JSON, place: str, message: Message) -> JSON | None:
    """Clients that also speak other APIs leave those APIs' parts in a history."""
    match part:
        case {"type": "file", "file": {"file_data": str(data)}} if data:
            return part
        case {"type": "file"}:
            return unreadable_part("A file", place, "needs `file_data`: Warmslot keeps no PDF or file")
        case {"type": "refusal"}:
            return text_part(_text(part, "refusal", place))
        case {"type": "thinking" | "reasoning" | "redacted_thinking"} if message.get("role") == "assistant":
            if thought := _thought(part.get("thinking") or part.get("text")):
                message["reasoning_content"] = (optional(message, "reasoning_content", str) or "") + thought
            return None
        case {"type": str(kind), "text": str(text)} if kind not in PART_TYPES:
            return text_part(text)
        case {"type": "image", "source": {"media_type": str(kind), "data": str(data)}}:
            return image_part(f"data:{kind};base64,{data}")
        case {"type": "tool_use" | "tool_result"}:
            return text_part(as_json(part))
        case {"type": str(kind)} if kind not in PART_TYPES:
            return unreadable_part("An attachment", f"{place}.type", f"must be one of {', '.join(PART_TYPES)}")
    return part


def _thought(value: object) -> str:
    if isinstance(value, list):
        return "".join(_thought(part.get("text")) for part in value if isinstance(part, dict))
    return value if isinstance(value, str) else ""


def _rewrite_refusal(message: Message, name: str) -> None:
    content = message.get("content") or []
    if refusal := optional(message, "refusal", str, within=name):
        del message["refusal"]
        if isinstance(content, str):
            content = [text_part(content)]
        if isinstance(content, list):
            message["content"] = [*content, text_part(refusal)] if content else refusal


def _text(holder: JSON, field: str, within: str) -> str:
    return expect(holder.get(field), str, f"{within}.{field}")
