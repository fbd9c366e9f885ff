"""Anthropic's tools and options, as chat fields."""

from warmslot.edge.body import expect, invalid, objects, optional
from warmslot.edge.dialects.ignored import report_ignored
from warmslot.edge.dialects.translation import function_tool, set_thinking
from warmslot.edge.validation import MAX_TOOLS
from warmslot.plugin import JSON, Request

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_TRANSLATED = ("thinking", "output_config", "output_format", "metadata", "cache_control")
_HOSTED = ("container", "mcp_servers", "context_management")


def translate_options(body: JSON, origin: Request) -> None:
    _translate_tools(body, origin)
    _translate_choice(body)
    if thinking := optional(body, "thinking", dict):
        set_thinking(body, enabled=expect(thinking.get("type"), str, "thinking.type") != "disabled")
        if budget := optional(thinking, "budget_tokens", int, within="thinking"):
            body["thinking_budget_tokens"] = min(budget, 2**31 - 1)
    output = optional(body, "output_config", dict, {})
    if effort := optional(output, "effort", str, within="output_config"):
        body["reasoning_effort"] = effort
    if form := optional(output, "format", dict, within="output_config") or optional(body, "output_format", dict):
        schema = expect(form.get("schema"), dict, "output_config.format.schema")
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    for field in (*_TRANSLATED, *_HOSTED):
        body.pop(field, None)


def _translate_tools(body: JSON, origin: Request) -> None:
    tools = []
    for name, tool in objects(body.pop("tools", None) or [], "tools", MAX_TOOLS):
        kind = optional(tool, "type", str, "custom", within=name)
        if kind != "custom":
            report_ignored(origin, f"tool {kind}")
            continue
        description = optional(tool, "description", str, "", within=name)
        schema = optional(tool, "input_schema", dict, within=name)
        tools.append(function_tool(expect(tool.get("name"), str, f"{name}.name"), description, schema))
    if tools:
        body["tools"] = tools


def _translate_choice(body: JSON) -> None:
    choice = optional(body, "tool_choice", dict) or {"type": "auto"}
    body.pop("tool_choice", None)
    kind = expect(choice.get("type"), str, "tool_choice.type")
    if kind not in (*_CHOICES, "tool"):
        raise invalid("tool_choice.type", 'must be "auto", "any", "tool" or "none"')
    if "tools" not in body:
        if kind in ("any", "tool"):
            raise invalid("tool_choice", "asks for a call, but there is no tool that Warmslot can serve")
        return
    if kind == "tool":
        name = expect(choice.get("name"), str, "tool_choice.name")
        body["tool_choice"] = {"type": "function", "function": {"name": name}}
    elif kind != "auto":
        body["tool_choice"] = _CHOICES[kind]
    body.setdefault(
        "parallel_tool_calls", not optional(choice, "disable_parallel_tool_use", bool, within="tool_choice")
    )
