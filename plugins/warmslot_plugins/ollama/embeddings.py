"""`/api/embed`, and the older `/api/embeddings`."""

import time

from warmslot.plugin import JSON, Call
from warmslot_plugins.ollama.bodies import EmbedBody, EmbedOneBody
from warmslot_plugins.ollama.models import own_name

NOT_NORMALISED = -1


async def embed(call: Call) -> JSON:
    started = time.monotonic_ns()
    sent = EmbedBody.read(await call.json())
    vectors, tokens = await _vectors(
        call, sent.model, sent.input, truncate=sent.truncate, dimensions=sent.dimensions or None
    )
    total = time.monotonic_ns() - started
    return {"model": sent.model, "embeddings": vectors, "prompt_eval_count": tokens, "total_duration": total}


async def embed_one(call: Call) -> JSON:
    sent = EmbedOneBody.read(await call.json())
    texts = [sent.prompt] if sent.prompt else []
    vectors, _ = await _vectors(call, sent.model, texts, truncate=True, embd_normalize=NOT_NORMALISED)
    return {"embedding": vectors[0] if vectors else []}


async def _vectors(call: Call, model: str, texts: list[str], **fields: object) -> tuple[list[list[float]], int]:
    """With the number of tokens read. No texts only load the model."""
    model = own_name(model, call)
    call.promise_json()
    if not texts:
        await call.load(model)
        return [], 0
    answer = await call.post("/v1/embeddings", {"model": model, "input": texts, **fields})
    return [result["embedding"] for result in answer["data"]], answer["usage"]["prompt_tokens"]
