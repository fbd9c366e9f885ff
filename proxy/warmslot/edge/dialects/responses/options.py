"""The Responses API's options, as chat fields."""

from warmslot.edge.body import expect, invalid, optional
from warmslot.edge.dialects.translation import set_thinking
from warmslot.plugin import JSON

_REFUSED = {
    "conversation": "is not supported. Use `previous_response_id` instead",
    "prompt": "is not supported. Send `instructions` instead",
}
_TRANSLATED = ("max_output_tokens", "reasoning", "text", "include", "metadata", "store", "truncation", *_REFUSED)


def echo_of(body: JSON) -> JSON:
    """The fields that a response repeats from its request."""
    return {
        "instructions": optional(body, "instructions", str),
        "max_output_tokens": optional(body, "max_output_tokens", int),
        "metadata": optional(body, "metadata", dict, {}),
        "parallel_tool_calls": optional(body, "parallel_tool_calls", bool, True),
        "previous_response_id": optional(body, "previous_response_id", str),
        "reasoning": optional(body, "reasoning", dict),
        "store": optional(body, "store", bool, True),
        "temperature": body.get("temperature"),
        "text": optional(body, "text", dict, {"format": {"type": "text"}}),
        "tool_choice": body.get("tool_choice") or "auto",
        "tools": optional(body, "tools", list, []),
        "top_p": body.get("top_p"),
    }


def translate_options(body: JSON) -> None:
    for field, problem in _REFUSED.items():
        if body.get(field):
            raise invalid(field, problem)
    if (limit := optional(body, "max_output_tokens", int)) is not None:
        body["max_tokens"] = limit
    if effort := optional(optional(body, "reasoning", dict, {}), "effort", str, within="reasoning"):
        body["reasoning_effort"] = effort
        set_thinking(body, enabled=effort != "none")
    if form := optional(optional(body, "text", dict, {}), "format", dict, within="text"):
        _translate_format(form, body)
    if "message.output_text.logprobs" in optional(body, "include", list, []) or body.get("top_logprobs"):
        body |= {"logprobs": True, "top_logprobs": body.get("top_logprobs") or 0}
    else:
        body.pop("top_logprobs", None)
    if optional(body, "prompt_cache_options", dict, {}).get("prewarm"):
        body["max_tokens"] = 0
    for field in (*_TRANSLATED, "background", "context_management"):
        body.pop(field, None)


def _translate_format(form: JSON, body: JSON) -> None:
    kind = form.get("type")
    if kind == "json_schema":
        schema = expect(form.get("schema"), dict, "text.format.schema")
        body["response_format"] = {"type": kind, kind: {"schema": schema}}
    elif kind == "json_object":
        body["response_format"] = {"type": kind}
    elif kind != "text":
        raise invalid("text.format.type", 'must be "text", "json_object" or "json_schema"')
