"""The forms of OpenAI's chat that llama-server lacks, rewritten in place as those that it has.

What is malformed in a form that it does have is passed over here, and refused when the whole body is checked.
"""

from typing import Annotated, Any, TypeGuard

from pydantic import Field

from warmslot.api.dialects.custom_tools import custom_arguments, custom_parameters
from warmslot.api.dialects.ignored import report_options
from warmslot.api.dialects.tool_results import as_parts, is_data
from warmslot.api.dialects.translation import (
    as_json,
    function_call,
    function_choice,
    function_tool,
    image_part,
    replace_unreadable,
    text_part,
    unreadable_part,
)
from warmslot.plugin import JSON, Message, Request, Typed
from warmslot.validation.chat import PART_TYPES, Function
from warmslot.validation.fields import at_most, invalid
from warmslot.validation.options import MAX_TOOLS, FunctionName

_PLAIN = (str, type(None))


class Functions(Typed):
    functions: Annotated[list[Function], at_most(MAX_TOOLS)]


class FunctionCall(Typed):
    name: str
    arguments: str = ""


class CustomGrammar(Typed):
    definition: str = ""


class CustomFormat(Typed):
    grammar: CustomGrammar = Field(default_factory=CustomGrammar)


class CustomTool(Typed):
    name: str
    description: str = ""
    format: CustomFormat = Field(default_factory=CustomFormat)


class CustomCall(Typed):
    name: str
    input: str


class Refusal(Typed):
    refusal: str


def rewrite_functions(body: JSON, origin: Request) -> bool:
    """Legacy `functions` become tools. Returns whether they did, in which case the client reads `function_call`."""
    if body.get("tools") or not body.get("functions"):
        report_options(body, origin, {"functions": (), "function_call": ("auto",)})
        return False
    Functions.read(body)
    functions = body.pop("functions")
    # A legacy reply has room for one call.
    body |= {"tools": [{"type": "function", "function": one} for one in functions], "parallel_tool_calls": False}
    match body.pop("function_call", None):
        case None:
            pass
        case "auto" | "none" as mode:
            body["tool_choice"] = mode
        case {"name": chosen} if any(function["name"] == chosen for function in functions):
            body["tool_choice"] = function_choice(chosen)
        case _:
            raise invalid("function_call", 'must be "auto", "none", or name one of `functions`')
    return True


def rewrite_custom_tools(body: JSON, origin: Request) -> set[str]:
    """Custom tools become functions, in `tool_choice` too. Returns their names."""
    names = set()
    tools = body.get("tools")
    if _is_objects(tools):
        for index, tool in enumerate(tools):
            if tool.get("type") == "custom":
                tools[index] = _as_function(tool, f"tools[{index}].custom", origin)
                names.add(tools[index]["function"]["name"])
    match body.get("tool_choice"):
        case {"allowed_tools": {"tools": list(chosen)}}:
            pass
        case choice:
            chosen = [choice]
    for one in chosen[:MAX_TOOLS]:
        if isinstance(one, dict) and one.get("type") == "custom":
            one |= function_choice(FunctionName.read(one.get("custom"), "tool_choice.custom").name)
    return names


def _as_function(tool: JSON, name: str, origin: Request) -> JSON:
    custom = CustomTool.read(tool.get("custom"), name)
    parameters = custom_parameters(custom.format.grammar.definition, origin, f"{name}.format")
    return function_tool(custom.name, custom.description, parameters)


def rewrite_history(body: JSON, origin: Request) -> None:
    messages = body.get("messages")
    if not _is_objects(messages):
        return
    call_id = None
    for index, message in enumerate(messages):
        name = f"messages[{index}]"
        legacy_call = message.pop("function_call", None)
        if legacy_call and not message.get("tool_calls"):
            # A legacy call has no id. The one that it gets must be the same on every turn.
            call_id = f"call{index:05}"
            call = FunctionCall.read(legacy_call, f"{name}.function_call")
            message["tool_calls"] = [function_call(call_id, call.name, call.arguments or "{}")]
        elif message.get("role") == "function":
            message |= {"role": "tool", "tool_call_id": call_id}
        elif "tool_calls" in message and _is_objects(message["tool_calls"]):
            _rewrite_custom_calls(message, name)
        if not isinstance(message.get("content"), _PLAIN):
            _rewrite_content(message, name, origin)
            if isinstance(message.get("content"), list) and not _is_objects(message["content"]):
                return
        if message.get("refusal"):
            _rewrite_refusal(message, name)
    replace_unreadable(messages, origin)


def _rewrite_custom_calls(message: Message, name: str) -> None:
    for index, call in enumerate(message["tool_calls"]):
        # A call that was put together from a stream has no type.
        if call.get("type") == "custom" or (call.get("custom") and not call.get("type")):
            custom = CustomCall.read(call.pop("custom", None), f"{name}.tool_calls[{index}].custom")
            call |= {"type": "function", "function": {"name": custom.name, "arguments": custom_arguments(custom.input)}}


def _rewrite_content(message: Message, name: str, origin: Request) -> None:
    content = message.get("content")
    if message.get("role") == "tool" and content is not None:
        if is_data(content):
            origin.report_repair("value_as_text", f"{name}.content")
        content = message["content"] = as_parts(content, image_part)
    if _is_objects(content):
        parts = (_part(part, f"{name}.content[{index}]", message) for index, part in enumerate(content))
        message["content"] = [part for part in parts if part is not None] or ""


def _is_objects(value: Any) -> TypeGuard[list[JSON]]:
    return isinstance(value, list) and all(isinstance(member, dict) for member in value)


def _part(part: JSON, place: str, message: Message) -> JSON | None:
    """Clients that also speak other APIs leave those APIs' parts in a history."""
    match part:
        case {"type": "file", "file": {"file_data": str(data)}} if data:
            return part
        case {"type": "file"}:
            return unreadable_part("A file", place, "needs `file_data`: Warmslot keeps no PDF or file")
        case {"type": "refusal"}:
            return text_part(Refusal.read(part, place).refusal)
        case {"type": "thinking" | "reasoning" | "redacted_thinking"} if message.get("role") == "assistant":
            if thought := _thought(part.get("thinking") or part.get("text")):
                message["reasoning_content"] = _thought(message.get("reasoning_content")) + thought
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
    refusal = Refusal.read(message, name).refusal
    del message["refusal"]
    content = message.get("content") or []
    if isinstance(content, str):
        content = [text_part(content)]
    if isinstance(content, list):
        message["content"] = [*content, text_part(refusal)] if content else refusal
