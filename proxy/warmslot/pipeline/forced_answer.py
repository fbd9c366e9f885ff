"""Getting an answer from a model whose reasoning was cut short."""

from dataclasses import replace

from warmslot.plugin import Reply, Request


def after_reasoning(request: Request, reply: Reply) -> Request | None:
    """A request that goes on from the reasoning with its block closed. None if the reply is past that."""
    remaining = None if request.max_tokens is None else request.max_tokens - reply.generated_tokens
    if request.kind != "chat" or reply.content or reply.tool_calls or (remaining is not None and remaining < 1):
        return None
    if request.messages[-1]["role"] == "assistant":
        return None
    prefill = {"continue_final_message": "content", "add_generation_prompt": False, "echo": False}
    body = {**request.body, **prefill, "messages": [*request.messages, reply.message]}
    return replace(request, body=body, max_tokens=remaining, notes={})


def joined(reasoning: Reply, answer: Reply) -> Reply:
    """Both parts as the one reply that the client asked for."""
    first, second = reasoning.extra.get("timings", {}), answer.extra.get("timings", {})
    sums = {name: first.get(name, 0) + second.get(name, 0) for name in ("predicted_n", "predicted_ms")}
    return replace(
        answer,
        reasoning=reasoning.reasoning + answer.reasoning,
        logprobs=reasoning.logprobs + answer.logprobs,
        prompt_tokens=reasoning.prompt_tokens,
        cached_tokens=reasoning.cached_tokens,
        generated_tokens=reasoning.generated_tokens + answer.generated_tokens,
        extra={**answer.extra, "timings": first | sums},
    )
