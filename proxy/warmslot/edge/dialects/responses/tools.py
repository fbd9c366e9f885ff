"""The Responses API's kinds of tool, as the plain functions that llama-server knows."""

from dataclasses import dataclass
from typing import Any

from warmslot.edge.body import expect, invalid, objects, optional
from warmslot.edge.dialects.custom_tools import custom_parameters
from warmslot.edge.dialects.ignored import report_ignored
from warmslot.edge.dialects.translation import function_tool
from warmslot.edge.validation import MAX_TOOLS
from warmslot.plugin import JSON, Request


@dataclass(frozen=True, slots=True)
class Tool:
    """What the client calls a function."""

    name: str
    namespace: str | None = None
    custom: bool = False


def flat_name(holder: JSON, param: str, namespace: str | None = None) -> str:
    name = expect(holder.get("name"), str, f"{param}.name")
    namespace = namespace or optional(holder, "namespace", str, within=param)
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Toolbox:
    def __init__(self, origin: Request) -> None:
        self.functions: list[JSON] = []
        self._tools: dict[str, Tool] = {}
        self._origin = origin

    def __getitem__(self, flat: str) -> Tool:
        return self._tools.get(flat) or Tool(flat)

    def add(self, tools: Any, param: str, namespace: str | None = None, preface: str = "") -> None:
        for name, tool in objects(tools, param, MAX_TOOLS):
            kind = expect(tool.get("type"), str, f"{name}.type")
            description = optional(tool, "description", str, "", within=name)
            if kind == "namespace" and not namespace:
                self.add(tool.get("tools"), f"{name}.tools", expect(tool.get("name"), str, f"{name}.name"), description)
            elif kind in ("function", "custom"):
                # A namespace's description is given once, with its first function.
                self._add_one(tool, name, namespace, f"{preface}\n\n{description}".strip() if preface else description)
                preface = ""
            else:
                report_ignored(self._origin, f"tool {kind}")

    def choice(self, choice: Any) -> Any:
        """`tool_choice`, as chat spells it."""
        if not self.functions:
            if choice not in (None, "auto", "none"):
                raise invalid("tool_choice", "asks for a call, but there is no tool that Warmslot can serve")
            return None
        if not isinstance(choice, dict):
            return None if choice == "auto" else choice
        if choice.get("type") != "allowed_tools":
            return _named(choice, "tool_choice")
        allowed = objects(choice.get("tools"), "tool_choice.tools", MAX_TOOLS)
        tools = [_named(tool, name) for name, tool in allowed if tool.get("type") in ("function", "custom")]
        if not tools:
            raise invalid("tool_choice.tools", "has no tool that Warmslot can serve")
        return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode", "auto"), "tools": tools}}

    def _add_one(self, given: JSON, param: str, namespace: str | None, description: str) -> None:
        flat = flat_name(given, param, namespace)
        tool = Tool(given["name"], namespace, given["type"] == "custom")
        if flat in self._tools:
            if self._tools[flat] != tool:
                raise invalid(f"{param}.name", f"gives a second tool the name {flat[:100]!r}")
            return
        self._tools[flat] = tool
        parameters = self._free_text(given, param) if tool.custom else optional(given, "parameters", dict, within=param)
        self.functions.append(function_tool(flat, description, parameters))

    def _free_text(self, given: JSON, param: str) -> JSON:
        form = optional(given, "format", dict, {}, within=param)
        grammar = optional(form, "definition", str, within=f"{param}.format")
        return custom_parameters(grammar, self._origin, f"{param}.format")


def _named(choice: JSON, param: str) -> JSON:
    if choice.get("type") not in ("function", "custom"):
        raise invalid(f"{param}.type", "names a kind of tool that Warmslot can't serve")
    return {"type": "function", "function": {"name": flat_name(choice, param)}}
