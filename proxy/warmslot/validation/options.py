"""Fields of a body that Warmslot acts on itself. A client may send them, and a plugin may write them."""

from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from warmslot.plugin import JSON, Request, Typed
from warmslot.validation.fields import MAX_INT, ByShape, Whole, at_most, invalid
from warmslot.validation.thinking import take_thinking

MAX_TOOLS = 1_000
WHOLE_CONTEXT = 2**20
"""A penalty window for -1, which newer builds refuse. The server allocates up to 8 bytes a token of it."""

_TAKEN = ("n_predict", "max_completion_tokens", "max_tokens", "id_slot", "n", "n_cmpl", "sse_ping_interval")
"""The server's own `n` and `id_slot` would take slots behind the scheduler's back. Keep-alives are ours to send."""

Mode: TypeAlias = Literal["auto", "none", "required"]


class FunctionName(Typed):
    name: str


class NamedTool(Typed):
    function: FunctionName


class AllowedTools(Typed):
    mode: Mode = "required"
    tools: Annotated[list[NamedTool], at_most(MAX_TOOLS)]


class ChosenTools(Typed):
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None


class Options(Typed):
    n_predict: Whole | None = None
    max_completion_tokens: Whole | None = None
    max_tokens: Whole | None = None
    tool_choice: Annotated[
        Mode | ChosenTools, ByShape('"auto", "none", "required", or name a function'), Field(default="auto")
    ]


_CHECKED = tuple(Options.model_fields)


def take_options(request: Request) -> None:
    """Move them from the body to the request's attributes, or put them in the form that the server takes."""
    body = request.body
    given = {name: body[name] for name in _CHECKED if name in body}
    if given:
        options = Options.read(given)
        _take_limit(options, request)
        if isinstance(options.tool_choice, ChosenTools) and request.kind == "chat":
            _take_tool_choice(options.tool_choice, body, request)
    hint = body.get("id_slot")
    if isinstance(hint, int) and hint >= 0:
        request.slot_hint = hint
    for field in _TAKEN:
        body.pop(field, None)
    for field in ("repeat_last_n", "dry_penalty_last_n"):
        if body.get(field) == -1:
            body[field] = WHOLE_CONTEXT
    if isinstance(body.get("stop"), str):
        body["stop"] = [body["stop"]]
    if request.kind == "chat":
        take_thinking(body)
        # With this variable set, the server can't find where a reply starts. It obeys the field of that name.
        variables = body.get("chat_template_kwargs")
        if isinstance(variables, dict):
            variables.pop("add_generation_prompt", None)


def _take_limit(options: Options, request: Request) -> None:
    given = (options.n_predict, options.max_completion_tokens, options.max_tokens)
    limits = [limit for limit in given if limit is not None]
    if limits:
        request.max_tokens = next((min(limit, MAX_INT) for limit in limits if limit >= 0), None)
        request.limit_reason = None


def _take_tool_choice(choice: ChosenTools, body: JSON, request: Request) -> None:
    """The server takes an object for "auto"."""
    if choice.allowed_tools:
        body["tool_choice"] = choice.allowed_tools.mode
        request.allowed_tools = [tool.function.name for tool in choice.allowed_tools.tools]
    elif choice.function:
        body["tool_choice"] = "required"
        request.allowed_tools = [choice.function.name]
    else:
        raise invalid("tool_choice.function", "is required")
    offered = {tool["function"]["name"] for tool in body.get("tools") or ()}
    if not (offered and offered.issuperset(request.allowed_tools)):
        raise invalid("tool_choice", "names a function that is not in `tools`")
