"""Embeddings, reranking and decisions, which generate nothing."""

from collections.abc import Sequence
from typing import Any

import orjson

from warmslot.llamacpp.errors import UpstreamError, longest_input
from warmslot.pipeline.context import Endpoint, RequestContext
from warmslot.pipeline.lease import Lease
from warmslot.pipeline.long_inputs import LongInputs
from warmslot.plugin import JSON, Reply
from warmslot.prompts.media import with_marker
from warmslot.prompts.model import ServedModel

BATCH_INPUTS = 64
BATCH_BYTES = 16 * 1024
"""A long list goes in batches. Between them chats get their turn, and the watchdog sees progress."""

INPUTS = {Endpoint.EMBEDDINGS: "input", Endpoint.NATIVE_EMBEDDINGS: "input", Endpoint.RERANK: "documents"}


async def send_batch(ctx: RequestContext, lease: Lease, model: ServedModel) -> None:
    """After the last batch, the reply's `extra` has the results of them all in `results`."""
    if ctx.endpoint is Endpoint.DECISION:
        await _decide(ctx, lease)
        return
    body = ctx.request.body
    field = INPUTS[ctx.endpoint]
    done = len(ctx.results)
    batch = first_batch(body[field][done:], len(body.get("query", "")))
    try:
        answer = await _post(ctx, lease, with_marker(body | {field: batch}, model.renderer.marker))
    except UpstreamError as error:
        limit = min(longest_input(error) or 0, model.context)
        if limit and await LongInputs(ctx, model, limit).fit(field, lease):
            return
        raise
    if isinstance(answer, list):
        answer = {"data": answer, "usage": {"prompt_tokens": await _count(batch, model)}}
    ctx.record.prompt_tokens += _tokens_used(answer)
    results = answer.get("data") or answer.get("results") or []
    if len(results) != len(batch):
        raise UpstreamError("llama-server's answer does not have one result for each input.", status=502)
    ctx.results += [result | {"index": done + result["index"]} for result in results]
    if len(ctx.results) >= len(body[field]):
        ctx.answer(Reply(prompt_tokens=ctx.record.prompt_tokens, extra={"results": ctx.results}))


async def _decide(ctx: RequestContext, lease: Lease) -> None:
    """Its questions go whole, as some models weigh them together. The reply's `extra` is the server's answer."""
    answer = await _post(ctx, lease, ctx.request.body)
    ctx.record.prompt_tokens += _tokens_used(answer)
    ctx.answer(Reply(prompt_tokens=ctx.record.prompt_tokens, extra=answer))


async def _post(ctx: RequestContext, lease: Lease, body: JSON) -> Any:
    if "truncate" in body:
        # A worker that is a Warmslot would truncate too, and we could not say which inputs it had cut.
        body = body | {"truncate": False}
    return await lease.post(ctx.endpoint, body)


def _tokens_used(answer: JSON) -> int:
    usage = answer.get("usage", {})
    return int(usage.get("prompt_tokens") or usage.get("input_tokens", 0))


async def _count(inputs: Sequence[Any], model: ServedModel) -> int:
    """llama-server's own form reports no usage, and would be a way round shares and quotas. Images are left out."""
    texts = [one["prompt_string"] if isinstance(one, dict) else one for one in inputs]
    parts = [part for one in texts for part in (one if isinstance(one, list) else [one])]
    own = await model.post("/tokenize", {"content": parts})
    added = await model.post("/tokenize", {"content": "", "add_special": True})
    return len(own["tokens"]) + len(added["tokens"]) * sum(isinstance(one, str) for one in texts)


def first_batch(inputs: Sequence[Any], query_length: int = 0) -> Sequence[Any]:
    """At least one input. A reranker reads its query again with each."""
    size = 0
    for index, item in enumerate(inputs[:BATCH_INPUTS]):
        size += len(orjson.dumps(item)) + query_length
        if index and size > BATCH_BYTES:
            return inputs[:index]
    return inputs[:BATCH_INPUTS]
