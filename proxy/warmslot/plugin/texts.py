"""Every text of a request that can reach the model."""

import json
import re
from collections.abc import Callable
from typing import Any, TypeAlias

import orjson

from warmslot.plugin.messages import JSON, REASONING_FIELDS, Message
from warmslot.plugin.request import Request

Rewrite: TypeAlias = Callable[[str], str]

_ROLES = frozenset({"system", "developer", "user", "assistant", "tool"})
_MESSAGE_FIELDS = ("name", "tool_call_id", *REASONING_FIELDS)
_TEXT_FIELDS = (
    "prompt", "input_prefix", "input_suffix", "input_extra", "input", "query", "documents", "state", "questions",
    "chat_template_kwargs", "reasoning_effort", "reasoning_budget_message",
)  # fmt: skip
_SCHEMA_FIELDS = ("tools", "response_format", "json_schema")
_SHAPE_WORDS = frozenset({
    "function", "name", "parameters", "strict", "json_schema", "json_object", "schema", "text",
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
_JSON_SCALAR = re.compile(r'"(?:[^"\\]++|\\.)*+"|-?\d[\d.eE+-]*')


def rewrite_text(request: Request, rewrite: Rewrite) -> None:
    """Replace, in place, each text of the messages, tools, schemas, template variables, raw prompt or inputs.

    `rewrite` gets each one decoded, so it need not mind JSON's escapes. Media and token ids are left as they are.
    """
    body = request.body
    for message in request.messages:
        _rewrite_message(message, rewrite)
    for field in _TEXT_FIELDS:
        if field in body:
            body[field] = _with_values(body[field], rewrite)
    for field in _SCHEMA_FIELDS:
        if field in body:
            body[field] = _in_schema(body[field], rewrite)
    if request.allowed_tools and "tools" in body:
        request.allowed_tools = _in_schema(request.allowed_tools, rewrite)


def _rewrite_message(message: Message, rewrite: Rewrite) -> None:
    if message["role"] not in _ROLES:
        message["role"] = rewrite(message["role"])
    _rewrite_fields(message, rewrite, "content", *_MESSAGE_FIELDS)
    if isinstance(message.get("content"), list):
        for part in message["content"]:
            _rewrite_fields(part, rewrite, "text")
    for call in message.get("tool_calls") or ():
        _rewrite_fields(call, rewrite, "id")
        function = call["function"]
        function["name"] = _in_schema(function["name"], rewrite)
        function["arguments"] = _in_arguments(function["arguments"], rewrite)


def _rewrite_fields(holder: JSON, rewrite: Rewrite, *fields: str) -> None:
    for field in fields:
        if isinstance(holder.get(field), str):
            holder[field] = rewrite(holder[field])


def _with_values(value: Any, rewrite: Rewrite) -> Any:
    if isinstance(value, dict):
        return {key: one if key == "multimodal_data" else _with_values(one, rewrite) for key, one in value.items()}
    if isinstance(value, list):
        return [_with_values(one, rewrite) for one in value]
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
        return rewrite(arguments)

    def rewritten(match: re.Match[str]) -> str:
        literal = match[0]
        text = json.loads(literal) if literal.startswith('"') else literal
        changed = rewrite(text)
        if changed == text:
            return literal
        return json.dumps(changed, ensure_ascii=False).encode(errors="backslashreplace").decode()

    return _JSON_SCALAR.sub(rewritten, arguments)
