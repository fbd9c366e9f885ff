"""Getting an answer from a model whose reasoning was cut short, or that ended its turn with nothing but reasoning."""

from dataclasses import replace

from warmslot.errors import RequestError
from warmslot.llamacpp.errors import UpstreamError
from warmslot.pipeline.context import RequestContext
from warmslot.pipeline.generation import Generation
from warmslot.pipeline.json_list import JsonList
from warmslot.plugin import Reply, Request, text_of

_PREFILL = {"continue_final_message": "content", "add_generation_prompt": False, "echo": False}


def ask(ctx: RequestContext, generation: Generation) -> bool:
    """Make the next attempt go on from the reasoning, with its block closed. False if no answer is to be forced.

    A reply that ended by itself with nothing to act on is noted, whether or not it can be asked again.
    """
    request = ctx.request
    reply = generation.turn.reply
    if request.kind != "chat" or reply.content.strip() or reply.tool_calls:
        return False
    if reply.finish_reason == "stop" and not generation.met_stop_string and not _has_prefilled_answer(request):
        request.notes["stopped"] = "no_answer"
    elif not (generation.stop and generation.stop.then_answer):
        return False
    remaining = None if request.max_tokens is None else request.max_tokens - reply.generated_tokens
    is_spent = remaining is not None and remaining < 1
    if is_spent or not reply.reasoning.strip() or request.messages[-1]["role"] == "assistant":
        return False
    body = {**request.body, **_PREFILL, "messages": [*request.messages, reply.message | {"content": ""}]}
    ctx.reasoning = replace(generation.turn, reply=generation.reply)
    ctx.request = replace(request, body=body, max_tokens=remaining, notes={})
    return True


def do_without(ctx: RequestContext, error: RequestError) -> bool:
    """Not every template or server can go on from reasoning. Then the reasoning alone is the reply."""
    is_refused = isinstance(error, UpstreamError) or error.code in ("invalid_prompt", "context_length_exceeded")
    if not ctx.reasoning or not is_refused or (ctx.generation and ctx.generation.accepted):
        return False
    ctx.answer(ctx.reasoning.reply)
    return True


def whole_reply(ctx: RequestContext, last: Generation) -> Reply:
    """The one reply that the client asked for, whether it came in one part or two."""
    if not ctx.reasoning:
        return last.reply
    notes = ctx.reasoning.request.notes
    reasoning = ctx.reasoning.reply
    answer = last.reply
    notes |= {"reasoning_stopped": notes.pop("stopped"), **last.turn.request.notes}
    first = reasoning.extra.get("timings", {})
    second = answer.extra.get("timings", {})
    sums = {name: first.get(name, 0) + second.get(name, 0) for name in ("predicted_n", "predicted_ms")}
    return replace(
        answer,
        content=reasoning.content + answer.content,
        reasoning=reasoning.reasoning + answer.reasoning,
        logprobs=JsonList(reasoning.logprobs, answer.logprobs),
        prompt_tokens=reasoning.prompt_tokens,
        cached_tokens=reasoning.cached_tokens,
        generated_tokens=reasoning.generated_tokens + answer.generated_tokens,
        extra={**answer.extra, "timings": first | sums},
    )


def _has_prefilled_answer(request: Request) -> bool:
    last = request.messages[-1]
    return last["role"] == "assistant" and bool(text_of(last).strip())
