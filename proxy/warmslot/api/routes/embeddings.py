"""The routes of pooling requests: embeddings, reranking and decisions."""

import array
import asyncio
import base64
import math
from dataclasses import replace
from typing import Any

from warmslot.api.call import HttpCall
from warmslot.api.uploads import UPLOAD
from warmslot.pipeline.context import Endpoint
from warmslot.plugin import JSON, Reply, Request, Route
from warmslot.validation.fields import invalid
from warmslot.validation.raw import DecisionBody, EmbeddingBody, PoolingBody, RerankBody, as_several

EUCLIDEAN = 2
"""The default of llama-server's `embd_normalize`."""


async def _embeddings(call: HttpCall) -> JSON:
    """OpenAI's form."""
    body, upstream = await _embedding_body(call)
    head, results = await _pool(call, Endpoint.EMBEDDINGS, body, upstream | {"encoding_format": body.encoding_format})
    if body.dimensions:
        await asyncio.to_thread(_shorten, results, body.dimensions, is_unit=body.embd_normalize in (None, EUCLIDEAN))
    return head | {"data": results}


async def _native_embeddings(call: HttpCall) -> list[JSON]:
    body, upstream = await _embedding_body(call)
    _, results = await _pool(call, Endpoint.NATIVE_EMBEDDINGS, body, upstream)
    return results


async def _embedding_body(call: HttpCall) -> tuple[EmbeddingBody, JSON]:
    """The client's body, and the one for the server."""
    given = await call.json()
    body = await call.http[UPLOAD].work(EmbeddingBody.read, given)
    upstream: JSON = {"input": as_several(given["content"] if given.get("input") is None else given["input"])}
    if body.embd_normalize is not None:
        upstream["embd_normalize"] = body.embd_normalize
    return body, upstream


async def _rerank(call: HttpCall) -> Any:
    """Jina's and Cohere's form, or with `texts` that of Text Embeddings Inference."""
    given = await call.json()
    body = await call.http[UPLOAD].work(RerankBody.read, given)
    documents = [document if isinstance(document, str) else document.text for document in body.documents]
    head, results = await _pool(call, Endpoint.RERANK, body, {"query": body.query, "documents": list(documents)})
    results = sorted(results, key=lambda result: -(result["relevance_score"] or 0))[: body.top_n]
    if given.get("documents") is None:
        for result in results:
            result["score"] = result.pop("relevance_score")
            if body.return_text:
                result["text"] = documents[result["index"]]
        return results
    if body.return_documents:
        for result in results:
            result["document"] = {"text": documents[result["index"]]}
    return head | {"results": results}


async def _decide(call: HttpCall) -> JSON:
    given = await call.json()
    body = await call.http[UPLOAD].work(DecisionBody.read, given)
    request = _request(call, body.model, given)
    reply = await _answer(call, request, Endpoint.DECISION)
    return reply.extra | {"model": request.model}


async def _pool(call: HttpCall, endpoint: Endpoint, body: PoolingBody, upstream: JSON) -> tuple[JSON, list[JSON]]:
    """The fields that a list of results has in OpenAI's form, and the results."""
    request = _request(call, body.model, upstream)
    truncate = call.engine.find(request.model).config.truncate if body.truncate is None else body.truncate
    if truncate:
        request.body["truncate"] = True
    if body.user is not None:
        request.body["user"] = body.user
    reply = await _answer(call, request, endpoint)
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), reply.prompt_tokens)
    notes = {"warmslot": request.notes} if request.notes else {}
    return {"model": request.model, "object": "list", "usage": usage, **notes}, reply.extra["results"]


def _request(call: HttpCall, model: str, body: JSON) -> Request:
    return replace(call.origin(), body=body, kind="pooling", model=model)


async def _answer(call: HttpCall, request: Request, endpoint: Endpoint) -> Reply:
    call.promise_json()
    return await call.engine.answer(request, endpoint)


def _shorten(results: list[JSON], dimensions: int, *, is_unit: bool) -> None:
    """Keep the first values of each vector, in either encoding. One of unit length is made so again."""
    for result in results:
        vector = result["embedding"]
        is_packed = isinstance(vector, str)
        values = array.array("f", base64.b64decode(vector)) if is_packed else vector
        if dimensions > len(values):
            raise invalid("dimensions", f"is too high: this model gives {len(values)}")
        if dimensions < len(values):
            length = (is_unit and math.hypot(*values[:dimensions])) or 1
            kept = [value / length for value in values[:dimensions]]
            result["embedding"] = base64.b64encode(array.array("f", kept)).decode() if is_packed else kept


ROUTES = [
    Route("POST", "/v1/embeddings", _embeddings),
    *(Route("POST", path, _native_embeddings) for path in ("/embeddings", "/embedding")),
    *(Route("POST", path, _rerank) for path in ("/v1/rerank", "/rerank", "/v1/reranking", "/reranking")),
    Route("POST", "/v1/systemone", _decide),
]
