"""Fields of a body that Warmslot acts on itself. A client may send them, and a plugin may write them."""

from warmslot.plugin import JSON, Request
from warmslot.validation.chat import MAX_TOOLS
from warmslot.validation.fields import expect, invalid, objects, optional

MAX_TOKENS = 2**31 - 1
WHOLE_CONTEXT = 2**20
"""A penalty window for -1, which newer builds refuse. The server allocates up to 8 bytes a token of it."""
_LIMIT_FIELDS = ("n_predict", "max_completion_tokens", "max_tokens")


def take_options(request: Request) -> None:
    """Move them from the body to the request's attributes, or put them in the form that the server takes."""
    body = request.body
    if limits := [limit for field in _LIMIT_FIELDS if (limit := optional(body, field, int)) is not None]:
        request.max_tokens = next((min(limit, MAX_TOKENS) for limit in limits if limit >= 0), None)
        request.limit_reason = None
    if isinstance(hint := body.get("id_slot"), int) and hint >= 0:
        request.slot_hint = hint
    # The server's own `n` and `id_slot` would take slots behind the scheduler's back.
    for field in (*_LIMIT_FIELDS, "id_slot", "n", "n_cmpl"):
        body.pop(field, None)
    for field in ("repeat_last_n", "dry_penalty_last_n"):
        if body.get(field) == -1:
            body[field] = WHOLE_CONTEXT
    if isinstance(body.get("stop"), str):
        body["stop"] = [body["stop"]]
    if request.kind == "chat":
        _take_tool_choice(body, request)


def _take_tool_choice(body: JSON, request: Request) -> None:
    """The server takes an object for "auto"."""
    choice = body.get("tool_choice")
    if isinstance(choice, dict):
        allowed = optional(choice, "allowed_tools", dict, {"tools": [choice]}, within="tool_choice")
        offered = [tool["function"]["name"] for tool in body.get("tools") or ()]
        request.allowed_tools = []
        for _, tool in objects(allowed.get("tools"), "tool_choice.allowed_tools.tools", MAX_TOOLS):
            name = expect(tool.get("function"), dict, "tool_choice.function").get("name")
            if name not in offered:
                raise invalid("tool_choice", "names a function that is not in `tools`")
            request.allowed_tools.append(str(name))
        choice = body["tool_choice"] = allowed.get("mode", "required")
    if choice not in (None, "auto", "none", "required"):
        raise invalid("tool_choice", 'must be "auto", "none", "required", or name a function')
