"""Anthropic's tools and options, as chat fields."""

from warmslot.api.dialects.deferred_tools import Offer
from warmslot.api.dialects.ignored import report_ignored
from warmslot.api.dialects.messages import request as api
from warmslot.api.dialects.translation import function_choice, function_tool
from warmslot.plugin import JSON, Request
from warmslot.validation.fields import MAX_INT, invalid
from warmslot.validation.thinking import set_thinking

_DROPPED = ("metadata", "cache_control", "container", "mcp_servers", "context_management")


def as_function(tool: api.Tool) -> JSON:
    return function_tool(tool.name, tool.description, tool.input_schema, strict=tool.strict)


def offer_of(request: api.MessagesRequest, origin: Request) -> Offer:
    """Warmslot runs no search of its own, so tools that wait for one are listed: they could never be found."""
    tools = [tool for tool in request.tools if isinstance(tool, api.Tool)]
    hosted = [tool.type for tool in request.tools if not isinstance(tool, api.Tool)]
    for kind in hosted:
        report_ignored(origin, f"tool {kind}")
    has_hosted_search = any(kind.startswith("tool_search") for kind in hosted)
    may_defer = not (has_hosted_search or all(tool.defer_loading for tool in tools))
    offer = Offer()
    for tool in tools:
        offer.add(as_function(tool), is_deferred=tool.defer_loading and may_defer)
        if tool.defer_loading and not may_defer:
            report_ignored(origin, "tools[].defer_loading")
    return offer


def translate_options(request: api.MessagesRequest, offer: Offer) -> JSON:
    body = dict(request.model_extra or {})
    _translate_tools(request, offer, body)
    if request.thinking.type:
        set_thinking(body, enabled=request.thinking.type != "disabled")
    if request.thinking.budget_tokens:
        body["thinking_budget_tokens"] = min(request.thinking.budget_tokens, MAX_INT)
    if request.output_config.effort:
        body["reasoning_effort"] = request.output_config.effort
    if form := request.output_config.format or request.output_format:
        form.strict = True  # This API has no other kind.
        body["response_format"] = form.for_chat()
    match body.get("metadata"):
        case {"user_id": str(user)}:
            body["user"] = user
    for field in _DROPPED:
        body.pop(field, None)
    return body


def _translate_tools(request: api.MessagesRequest, offer: Offer, body: JSON) -> None:
    choice = request.tool_choice
    if isinstance(choice, api.NamedTool):
        offer.insist_on(choice.name)
    if functions := offer.functions:
        body["tools"] = functions
        body.setdefault("parallel_tool_calls", not choice.disable_parallel_tool_use)
        if isinstance(choice, api.NamedTool):
            body["tool_choice"] = function_choice(choice.name)
        elif choice.type != "auto":
            body["tool_choice"] = "required" if choice.type == "any" else "none"
    elif choice.type in ("any", "tool"):
        raise invalid("tool_choice", "asks for a call, but there is no tool that Warmslot can serve")
