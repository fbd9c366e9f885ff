"""Tool schemas that the template can't show, or the server can't compile. One of them would fail all the tools."""

from collections.abc import Callable
from typing import Any

import orjson

from warmslot.plugin import JSON
from warmslot_plugins.repair import options
from warmslot_plugins.repair.constraints import may_call
from warmslot_plugins.repair.trials import Change, Trials

MAX_HALVED = 32
_TYPES = {name: name for name in ("string", "integer", "number", "boolean", "array", "object", "null")}
_TYPES |= {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "list": "array", "dict": "object"}
_NAMED = ("properties", "$defs", "definitions")
_LISTED = ("anyOf", "oneOf", "allOf", "prefixItems")
_KINDS = {"required": list, "enum": list, "description": str, "format": str}
_KINDS |= dict.fromkeys(_NAMED, dict) | dict.fromkeys(_LISTED, list)


async def accepted(fields: JSON, trials: Trials) -> list[Change]:
    """The tools that are refused are found by halving, and each gets the first form that is not."""
    tools = list(fields.get("tools") or ())
    beside = {name: fields[name] for name in options.FIELDS if name in fields}
    notes: dict[str, list[str]] = {}

    async def accepts(some: list[JSON]) -> bool:
        return not some or await trials.accepts(beside | {"tools": some})

    async def search(start: int, end: int) -> None:
        if await accepts(tools[start:end]):
            return
        if end - start > 1:
            middle = (start + end) // 2
            await search(start, middle)
            await search(middle, end)
            return
        for name, rewrite in _FORMS:
            tool = _with(tools[start], rewrite)
            if tool != tools[start] and await accepts([tool]):
                tools[start] = tool
                notes.setdefault(name, []).append(_place(start))
                return

    # Where all tools come from one generator, all have the same fault, and halving would take two trials for each.
    if len(tools) > MAX_HALVED and not await accepts(tools):
        corrected = [_with(tool, _corrected) for tool in tools]
        notes["schema_corrected"] = [_place(index) for index, tool in enumerate(tools) if corrected[index] != tool]
        tools = corrected
    await search(0, len(tools))
    return [
        Change(name, places, {"tools": tools}, name == "schema_loosened") for name, places in notes.items() if places
    ]


def loosened(fields: JSON) -> list[Change]:
    """For a grammar that does not compile, which only a real request shows. So all the tools are loosened."""
    tools = fields["tools"] if may_call(fields) else []
    deep = [index for index, tool in enumerate(tools) if _with(tool, _shallow) != tool]
    loose = [_with(tool, _shallow) for tool in tools]
    return [Change("schema_loosened", list(map(_place, deep)), {"tools": loose}, relaxes=True)] if deep else []


def _corrected(given: Any) -> JSON:
    """The same meaning in standard JSON Schema, with what templates count on spelled out."""
    if not isinstance(given, dict):
        given = {"type": given} if isinstance(given, str) else {}
    schema: JSON = {key: value for key, value in given.items() if isinstance(value, _KINDS.get(key, object))}
    kind = schema.pop("type", None)
    kinds = kind if isinstance(kind, list) else [kind]
    names = (str(name).lower() for name in kinds)
    types = [_TYPES[name] for name in names if name in _TYPES]
    if types:
        schema = {"type": types if len(types) > 1 else types[0], **schema}
    for key in schema.keys() & _NAMED:
        schema[key] = {name: _corrected(member) for name, member in schema[key].items() if member is not False}
    for key in schema.keys() & _LISTED:
        schema[key] = list(map(_corrected, schema[key]))
    if isinstance(schema.get("items"), list):
        schema["items"] = {"anyOf": schema["items"]} if schema["items"] else {}
    if "items" in schema or ("array" in types and "prefixItems" not in schema):
        schema["items"] = _corrected(schema.get("items"))
    if isinstance(schema.get("additionalProperties"), dict):
        schema["additionalProperties"] = _corrected(schema["additionalProperties"])
    return schema


def _shallow(schema: JSON) -> JSON:
    """Only the arguments' names and types are left to enforce. The rest is described."""

    def argument(member: JSON) -> JSON:
        kind = member.get("type")
        plain: JSON = {"type": kind} if isinstance(kind, str) else {}
        if kind == "array":
            plain["items"] = {}
        rest = {key: value for key, value in member.items() if key != "description" and plain.get(key) != value}
        return plain | {"description": _described(member, rest)}

    schema = _corrected(schema)
    properties = {name: argument(member) for name, member in schema.get("properties", {}).items()}
    required = [name for name in schema.get("required", ()) if isinstance(name, str) and name in properties]
    return {"type": "object", "properties": properties, "required": required}


def _open(_schema: JSON) -> JSON:
    return {"type": "object", "properties": {}}


_FORMS = (("schema_corrected", _corrected), ("schema_loosened", _shallow), ("schema_loosened", _open))


def _with(tool: JSON, rewrite: Callable[[JSON], JSON]) -> JSON:
    """Whatever the new schema has no place for goes into the tool's description."""
    function = tool["function"]
    schema = function["parameters"]
    new = rewrite(schema)
    is_whole = rewrite is _corrected or new == schema
    lost = {key: value for key, value in schema.items() if rewrite is _open or key not in new}
    description = function["description"] if is_whole else _described(function, lost)
    return tool | {"function": function | {"description": description, "parameters": new}}


def _described(holder: JSON, rest: JSON) -> str:
    text = holder.get("description", "")
    return f"{text} (schema: {orjson.dumps(rest).decode()})".lstrip() if rest else text


def _place(index: int) -> str:
    return f"tools[{index}].function.parameters"
