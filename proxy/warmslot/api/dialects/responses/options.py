"""The Responses API's options, as chat fields."""

from warmslot.api.dialects.responses.request import ResponsesRequest
from warmslot.api.dialects.translation import SchemaFormat
from warmslot.plugin import JSON, Typed
from warmslot.validation.thinking import set_thinking

_ECHOED: JSON = {
    **dict.fromkeys(("instructions", "max_output_tokens", "previous_response_id", "reasoning", "temperature", "top_p")),
    "metadata": {},
    "parallel_tool_calls": True,
    "store": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}


class CacheOptions(Typed):
    prewarm: bool = False


def echo_of(body: JSON) -> JSON:
    """The fields that a response repeats from its request."""
    return {field: default if body.get(field) is None else body[field] for field, default in _ECHOED.items()}


def translate_options(request: ResponsesRequest) -> JSON:
    body = dict(request.model_extra or {})
    if request.max_output_tokens is not None:
        body["max_tokens"] = request.max_output_tokens
    if CacheOptions.read(body.get("prompt_cache_options") or {}, "prompt_cache_options").prewarm:
        body["max_tokens"] = 0
    if effort := request.reasoning.effort:
        body["reasoning_effort"] = effort
        set_thinking(body, enabled=effort != "none")
    form = request.text.format
    if form.type != "text":
        body["response_format"] = form.for_chat() if isinstance(form, SchemaFormat) else {"type": form.type}
    if "message.output_text.logprobs" in request.include or request.top_logprobs:
        body |= {"logprobs": True, "top_logprobs": request.top_logprobs}
    for field in ("background", "context_management", "truncation"):
        body.pop(field, None)
    return body
