"""Every text of a request that can reach the model."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import orjson

from warmslot.plugin.messages import IN_HISTORY, JSON, REASONING_FIELDS
from warmslot.plugin.request import Request

Rewrite: TypeAlias = Callable[[str], str]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAPE_WORDS = frozenset({
    "function", "name", "parameters", "strict", "json_schema", "json_object", "schema", "text", IN_HISTORY,
    "object", "array", "string", "number", "integer", "boolean", "null",
    "#", "$schema", "$id", "$ref", "$defs", "$anchor", "$comment", "definitions",
    "type", "title", "description", "default", "examples", "deprecated", "enum", "const", "nullable",
    "allOf", "anyOf", "oneOf", "not", "if", "then", "else", "discriminator",
    "properties", "required", "additionalProperties", "patternProperties", "propertyNames", "unevaluatedProperties",
    "minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas",
    "items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems",
    "contains", "minContains", "maxContains",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
    "minLength", "maxLength", "pattern", "format", "date", "time", "date-time", "uuid",
})  # fmt: skip
"""The words that give a tool or a JSON Schema its shape. All its other keys and strings are the client's text."""
_REFERENCE = re.compile(r"#/[\w$/.~%-]+")
_JSON_SCALAR = re.compile(r'"(?:[^"\\]++|\\.)*+"?|-?\d[\d.eE+-]*', re.DOTALL)


def rewrite_text(request: Request, rewrite: Rewrite) -> None:
    """Replace, in place, each text of the messages, tools, schemas, template variables, raw prompt or inputs.

    `rewrite` gets each one decoded, so it need not mind JSON's escapes. Media and token ids are left as they are.
    """
    rewritten = with_text_rewritten(request.body, rewrite)
    # Plugins know messages by identity, so each stays the same object.
    for message, changed in zip(request.messages, rewritten.pop("messages", ()), strict=request.kind == "chat"):
        message.update(changed)
    request.body.update(rewritten)
    request.rewrites += (rewrite,)
    if request.allowed_tools and "tools" in request.body:
        request.allowed_tools = _in_schema(request.allowed_tools, rewrite)


def with_text_rewritten(fields: JSON, rewrite: Rewrite) -> JSON:
    """As `rewrite_text`, but it makes a copy, of a body or of one message, whole or in part."""
    return {name: _WALKS[name](value, rewrite) if name in _WALKS else value for name, value in fields.items()}


def rewritten_by(rewrites: Iterable[Rewrite], fields: JSON) -> JSON:
    for rewrite in rewrites:
        fields = with_text_rewritten(fields, rewrite)
    return fields


def _in_fields(value: Any, rewrite: Rewrite) -> Any:
    if isinstance(value, dict):
        return with_text_rewritten(value, rewrite)
    if isinstance(value, list):
        return [_in_fields(one, rewrite) for one in value]
    return rewrite(value) if isinstance(value, str) else value


def _in_role(role: Any, rewrite: Rewrite) -> Any:
    return role if role in _ROLES else _in_fields(role, rewrite)


def _in_variables(variables: Any, rewrite: Rewrite) -> Any:
    """A template looks its variables up by name, and may print the keys within them."""
    if not isinstance(variables, dict):
        return variables
    return {name: _in_schema(value, rewrite) for name, value in variables.items()}


def _in_values(value: Any, rewrite: Rewrite) -> Any:
    if isinstance(value, dict):
        return {key: one if key == "multimodal_data" else _in_values(one, rewrite) for key, one in value.items()}
    if isinstance(value, list):
        return [_in_values(one, rewrite) for one in value]
    return rewrite(value) if isinstance(value, str) else value


def _in_schema(value: Any, rewrite: Rewrite) -> Any:
    if isinstance(value, dict):
        return {_in_schema(key, rewrite): _in_schema(one, rewrite) for key, one in value.items()}
    if isinstance(value, list):
        return [_in_schema(one, rewrite) for one in value]
    if not isinstance(value, str) or value in _SHAPE_WORDS:
        return value
    if _REFERENCE.fullmatch(value):  # It must follow the names that it is made of.
        return "/".join(_in_schema(value.split("/"), rewrite))
    return rewrite(value)


def _in_arguments(arguments: str | JSON, rewrite: Rewrite) -> str:
    """What is not rewritten keeps its bytes, so that the prompt keeps its prefix and a number its digits."""
    if not isinstance(arguments, str):
        arguments = orjson.dumps(arguments).decode()
    try:
        json.loads(arguments, parse_int=str)
    except (ValueError, RecursionError):
        # The server is more lenient, as with a byte order mark, so it may still decode the escapes in them.
        arguments = rewrite(arguments)
        return _JSON_SCALAR.sub(lambda one: _in_literal(one[0], rewrite) if "\\" in one[0] else one[0], arguments)
    return _JSON_SCALAR.sub(lambda one: _in_literal(one[0], rewrite), arguments)


def _in_literal(literal: str, rewrite: Rewrite) -> str:
    try:
        text = json.loads(literal) if literal.startswith('"') else literal
    except ValueError:
        return literal
    changed = rewrite(text)
    if changed == text:
        return literal
    return json.dumps(changed, ensure_ascii=False).encode(errors="backslashreplace").decode()


_WALKS: dict[str, Callable[[Any, Rewrite], Any]] = {
    **dict.fromkeys(("messages", "content", "text", "tool_calls", "function", "id", "tool_call_id"), _in_fields),
    **dict.fromkeys((*REASONING_FIELDS, "reasoning_effort", "reasoning_budget_message"), _in_values),
    **dict.fromkeys(("prompt", "input_prefix", "input_suffix", "input_extra"), _in_values),
    **dict.fromkeys(("input", "query", "documents", "state", "questions"), _in_values),
    **dict.fromkeys(("name", "tools", "response_format", "json_schema"), _in_schema),
    "role": _in_role,
    "arguments": _in_arguments,
    "chat_template_kwargs": _in_variables,
}
"""The fields that hold text, of a body, a message, a part or a call, and how to find it in each."""
