"""The Responses API's kinds of tool, as the plain functions that llama-server knows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from warmslot.api.dialects.custom_tools import custom_parameters
from warmslot.api.dialects.deferred_tools import Offer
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
    type: str = "function"


SEARCH = Tool("tool_search", type="tool_search")


def flat_name(named: api.Named, namespace: str = "") -> str:
    namespace = namespace or named.namespace
    return f"{namespace.removesuffix('__')}__{named.name}" if namespace else named.name


class Toolbox:
    def __init__(self, tools: Sequence[api.Tool], origin: Request) -> None:
        self.offer = Offer()
        self._tools: dict[str, Tool] = {}
        self._origin = origin
        self.add(tools, "tools")

    def __getitem__(self, flat: str) -> Tool:
        return self._tools.get(flat) or Tool(flat)

    def add(self, tools: Sequence[api.Tool], param: str) -> None:
        """For the template to list. Without a search by the client, a deferred tool could never be found."""
        can_search = SEARCH in self._tools.values() or any(map(_is_clients_search, tools))
        for function, is_deferred in self._functions(tools, param):
            self.offer.add(function, is_deferred=is_deferred and can_search)
            if is_deferred and not can_search:
                report_ignored(self._origin, "tools[].defer_loading")

    def define(self, tools: Sequence[api.Tool], param: str) -> str:
        """For tools that the history brings. Returns what it says of them at that place."""
        return "\n".join(self.offer.define(function) for function, _ in self._functions(tools, param))

    def choice(self, choice: api.ToolChoice) -> str | JSON | None:
        """`tool_choice`, as chat spells it."""
        has_functions = bool(self.offer.functions)
        if choice.type == "auto" or (choice.type == "none" and not has_functions):
            return None
        match choice:
            case Unknown(type="none" | "required") if has_functions:
                return choice.type
            case Unknown(type="tool_search") if self[SEARCH.name] == SEARCH:
                return function_choice(SEARCH.name)
            case api.Named():
                return self._chosen(choice)
            case api.AllowedTools():
                if tools := [self._chosen(tool) for tool in choice.tools if isinstance(tool, api.Named)]:
                    return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": tools}}
        raise invalid("tool_choice", 'must be "auto" or "none", or ask for a tool that Warmslot can serve')

    def _chosen(self, tool: api.Named) -> JSON:
        self.offer.insist_on(flat_name(tool))
        return function_choice(flat_name(tool))

    def _functions(
        self, tools: Sequence[api.Tool], param: str, namespace: str = "", preface: str = ""
    ) -> Iterator[tuple[JSON, bool]]:
        """Each with whether it is deferred."""
        for index, tool in enumerate(tools):
            place = f"{param}[{index}]"
            match tool:
                case api.Namespace():
                    yield from self._functions(tool.tools, f"{place}.tools", tool.name, tool.description)
                case api.Function() | api.Custom():
                    # A namespace's description is given once, with its first function.
                    description = f"{preface}\n\n{tool.description}".strip() if preface else tool.description
                    yield self._function(tool, place, namespace, description), tool.defer_loading
                    preface = ""
                case api.Search(execution="client"):
                    self._name(SEARCH.name, SEARCH, place)
                    yield function_tool(SEARCH.name, tool.description, tool.parameters), False
                case _:
                    report_ignored(self._origin, f"tool {tool.type}")

    def _function(self, given: api.Function | api.Custom, param: str, namespace: str, description: str) -> JSON:
        flat = flat_name(given, namespace)
        self._name(flat, Tool(given.name, namespace, given.type), param)
        if isinstance(given, api.Function):
            return function_tool(flat, description, given.parameters, strict=given.strict)
        parameters = custom_parameters(given.format.definition, self._origin, f"{param}.format")
        return function_tool(flat, description, parameters)

    def _name(self, flat: str, tool: Tool, param: str) -> None:
        if self._tools.setdefault(flat, tool) != tool:
            raise invalid(f"{param}.name", f"gives a second tool the name {flat[:100]!r}")


def _is_clients_search(tool: api.Tool) -> bool:
    return isinstance(tool, api.Search) and tool.execution == "client"
