"""The Responses API's options, as chat fields."""

from warmslot.api.dialects.responses.request import ResponsesRequest
from warmslot.api.dialects.translation import SchemaFormat
from warmslot.plugin import JSON, Typed
from warmslot.validation.thinking import set_thinking


class CacheOptions(Typed):
    prewarm: bool = False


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
