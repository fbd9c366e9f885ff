"""The Responses API's kinds of tool, as the plain functions that llama-server knows."""

from collections.abc import Sequence
from dataclasses import dataclass

from warmslot.api.dialects.custom_tools import custom_parameters
from warmslot.api.dialects.ignored import report_ignored
from warmslot.api.dialects.responses import request as api
from warmslot.api.dialects.translation import function_choice, function_tool
from warmslot.plugin import JSON, Request
from warmslot.validation.fields import Unknown, invalid


@dataclass(frozen=True, slots=True)
class Tool:
    """What the client calls a function."""

    name: str
    namespace: str = ""
    custom: bool = False


def flat_name(named: api.Named, namespace: str = "") -> str:
    namespace = namespace or named.namespace
    return f"{namespace.removesuffix('__')}__{named.name}" if namespace else named.name


class Toolbox:
    def __init__(self, origin: Request) -> None:
        self.functions: list[JSON] = []
        self._tools: dict[str, Tool] = {}
        self._origin = origin

    def __getitem__(self, flat: str) -> Tool:
        return self._tools.get(flat) or Tool(flat)

    def add(self, tools: Sequence[api.Tool], param: str, namespace: str = "", preface: str = "") -> None:
        for index, tool in enumerate(tools):
            match tool:
                case api.Namespace():
                    self.add(tool.tools, f"{param}[{index}].tools", tool.name, tool.description)
                case api.Function() | api.Custom():
                    # A namespace's description is given once, with its first function.
                    description = f"{preface}\n\n{tool.description}".strip() if preface else tool.description
                    self._add_one(tool, f"{param}[{index}]", namespace, description)
                    preface = ""
                case _:
                    report_ignored(self._origin, f"tool {tool.type}")

    def choice(self, choice: api.ToolChoice) -> str | JSON | None:
        """`tool_choice`, as chat spells it."""
        if choice.type == "auto" or (choice.type == "none" and not self.functions):
            return None
        match choice:
            case Unknown(type="none" | "required") if self.functions:
                return choice.type
            case api.Named():
                return function_choice(flat_name(choice))
            case api.AllowedTools():
                if tools := [function_choice(flat_name(tool)) for tool in choice.tools if isinstance(tool, api.Named)]:
                    return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": tools}}
        raise invalid("tool_choice", 'must be "auto" or "none", or ask for a tool that Warmslot can serve')

    def _add_one(self, given: api.Function | api.Custom, param: str, namespace: str, description: str) -> None:
        flat = flat_name(given, namespace)
        tool = Tool(given.name, namespace, isinstance(given, api.Custom))
        if flat in self._tools:
            if self._tools[flat] != tool:
                raise invalid(f"{param}.name", f"gives a second tool the name {flat[:100]!r}")
            return
        self._tools[flat] = tool
        if isinstance(given, api.Custom):
            parameters = custom_parameters(given.format.definition, self._origin, f"{param}.format")
            self.functions.append(function_tool(flat, description, parameters))
        else:
            self.functions.append(function_tool(flat, description, given.parameters, strict=given.strict))
