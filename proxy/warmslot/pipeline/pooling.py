"""Embeddings, reranking and decisions, which generate nothing."""

from collections.abc import Iterator, Sequence
from typing import Any

import orjson

from warmslot.llamacpp.errors import UpstreamError, longest_input
from warmslot.pipeline.context import Endpoint, RequestContext
from warmslot.pipeline.lease import Lease
from warmslot.pipeline.long_inputs import LongInputs
from warmslot.plugin import JSON, Reply
from warmslot.prompts.model import ServedModel

BATCH_INPUTS = 64
BATCH_BYTES = 16 * 1024
"""A long list goes in batches. Between them chats get their turn, and the watchdog sees progress."""

INPUTS = {Endpoint.EMBEDDINGS: "input", Endpoint.NATIVE_EMBEDDINGS: "input", Endpoint.RERANK: "documents"}
"""A decision's questions go whole, as some models weigh them together."""


async def send_batch(ctx: RequestContext, lease: Lease, model: ServedModel) -> None:
    """After the last, the reply's `extra` is the server's answer, with every batch's results in `results`."""
    body = ctx.request.body
    field = INPUTS.get(ctx.endpoint)
    done = len(ctx.results)
    inputs = body[field] if field else []
    batch = {field: next(batches(inputs[done:], len(body.get("query", ""))))} if field else {}
    try:
        # A worker that is a Warmslot would truncate too, and we could not say which inputs it had cut.
        answer = await lease.post(ctx.endpoint, body | batch | ({"truncate": False} if "truncate" in body else {}))
    except UpstreamError as error:
        limit = min(longest_input(error) or 0, model.context)
        if field and limit and await LongInputs(ctx, model, limit).fit(field, lease):
            return
        raise
    whole: JSON = answer
    if isinstance(answer, list):
        whole = {"data": answer, "usage": {"prompt_tokens": await _count(batch["input"], model)}}
    usage = whole.get("usage", {})
    ctx.record.prompt_tokens += usage.get("prompt_tokens") or usage.get("input_tokens", 0)
    results = (whole.get("data") or whole.get("results") or []) if field else []
    if field and len(results) != len(batch[field]):
        raise UpstreamError("llama-server's answer does not have one result for each input.", status=502)
    ctx.results += [result | {"index": done + result["index"]} for result in results]
    if len(ctx.results) >= len(inputs):
        ctx.answer(Reply(prompt_tokens=ctx.record.prompt_tokens, extra={"results": ctx.results} if field else whole))


async def _count(inputs: Sequence[Any], model: ServedModel) -> int:
    """llama-server's own form reports no usage, and would be a way round shares and quotas. Images are left out."""
    texts = [one["prompt_string"] if isinstance(one, dict) else one for one in inputs]
    parts = [part for one in texts for part in (one if isinstance(one, list) else [one])]
    own = await model.post("/tokenize", {"content": parts})
    added = await model.post("/tokenize", {"content": "", "add_special": True})
    return len(own["tokens"]) + len(added["tokens"]) * sum(isinstance(one, str) for one in texts)


def batches(inputs: Sequence[Any], extra_bytes: int = 0) -> Iterator[Sequence[Any]]:
    start = size = 0
    for index, item in enumerate(inputs):
        length = len(orjson.dumps(item)) + extra_bytes
        if index > start and (index - start == BATCH_INPUTS or size + length > BATCH_BYTES):
            yield inputs[start:index]
            start = index
            size = 0
        size += length
    yield inputs[start:]
