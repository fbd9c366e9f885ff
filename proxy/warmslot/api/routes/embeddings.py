"""The routes of pooling requests: embeddings, reranking and decisions."""

import array
import asyncio
import base64
import math
from dataclasses import replace
from typing import Any

import orjson

from warmslot.api.call import HttpCall
from warmslot.api.uploads import UPLOAD
from warmslot.pipeline.context import Endpoint
from warmslot.plugin import JSON, Request, Route
from warmslot.validation.chat import check_prompt, check_size
from warmslot.validation.fields import expect, invalid, optional

MAX_INPUTS = 2048
MAX_INPUT = 1024**2
MAX_QUESTIONS = 256
EUCLIDEAN = 2
"""The default of llama-server's `embd_normalize`."""


async def _embeddings(call: HttpCall) -> JSON:
    """OpenAI's form."""
    body = await call.json()
    if (dimensions := optional(body, "dimensions", int)) is not None and dimensions < 1:
        raise invalid("dimensions", "must be 1 or more")
    form = optional(body, "encoding_format", str, "float")
    if form not in ("float", "base64"):
        raise invalid("encoding_format", 'must be "float" or "base64"')
    checked = await call.http[UPLOAD].work(_embedding_body, body)
    head, results = await _pool(call, Endpoint.EMBEDDINGS, body, checked | {"encoding_format": form})
    if dimensions:
        await asyncio.to_thread(_shorten, results, dimensions, is_unit=body.get("embd_normalize") in (None, EUCLIDEAN))
    return head | {"data": results}


async def _native_embeddings(call: HttpCall) -> list[JSON]:
    body = await call.json()
    checked = await call.http[UPLOAD].work(_embedding_body, body)
    return (await _pool(call, Endpoint.NATIVE_EMBEDDINGS, body, checked))[1]


async def _rerank(call: HttpCall) -> Any:
    """Jina's and Cohere's form, or with `texts` that of Text Embeddings Inference."""
    body = await call.json()
    query = expect(body.get("query"), str, "query")
    check_size(query, "query", MAX_INPUT)
    field = "texts" if "texts" in body and "documents" not in body else "documents"
    documents = []
    for index, document in enumerate(_counted(expect(body.get(field), list, field), field)):
        text = expect(document.get("text") if isinstance(document, dict) else document, str, f"{field}[{index}]")
        check_size(text, f"{field}[{index}]", MAX_INPUT)
        documents.append(text)
    if (best := optional(body, "top_n", int, len(documents))) < 1:
        raise invalid("top_n", "must be 1 or more")
    with_text = optional(body, "return_text" if field == "texts" else "return_documents", bool)
    head, results = await _pool(call, Endpoint.RERANK, body, {"query": query, "documents": list(documents)})
    results = sorted(results, key=lambda result: -(result["relevance_score"] or 0))[:best]
    for result in results:
        shown = {"text": documents[result["index"]]}
        if field == "texts":
            result |= {"score": result.pop("relevance_score"), **(shown if with_text else {})}
        elif with_text:
            result["document"] = shown
    return results if field == "texts" else head | {"results": results}


async def _decide(call: HttpCall) -> JSON:
    body = await call.json()
    if body.get("state") is None:
        raise invalid("state", "is required")
    if not 1 <= len(expect(body.get("questions"), dict, "questions")) <= MAX_QUESTIONS:
        raise invalid("questions", f"must hold from 1 to {MAX_QUESTIONS} questions")
    for name in ("state", "questions"):
        check_size(orjson.dumps(body[name]).decode(), name)
    request = _request(call, body, body)
    return (await call.engine.answer(request, Endpoint.DECISION)).extra | {"model": request.model}


async def _pool(call: HttpCall, endpoint: Endpoint, given: JSON, checked: JSON) -> tuple[JSON, list[JSON]]:
    """The fields that a list of results has in OpenAI's form, and the results."""
    request = _request(call, given, checked)
    if optional(given, "truncate", bool, call.engine.find(request.model).config.truncate):
        request.body["truncate"] = True
    if "user" in given:
        request.body["user"] = given["user"]
    reply = await call.engine.answer(request, endpoint)
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), reply.prompt_tokens)
    notes = {"warmslot": request.notes} if request.notes else {}
    return {"model": request.model, "object": "list", "usage": usage, **notes}, reply.extra["results"]


def _request(call: HttpCall, given: JSON, checked: JSON) -> Request:
    return replace(call.origin(), body=checked, kind="pooling", model=optional(given, "model", str, ""))


def _embedding_body(body: JSON) -> JSON:
    field = "content" if "content" in body and "input" not in body else "input"
    given = body.get(field)
    is_one = not isinstance(given, list) or any(isinstance(part, int) for part in given)
    inputs = _counted([given] if is_one else given, field)
    for index, one in enumerate(inputs):
        name = field if is_one else f"{field}[{index}]"
        check_prompt(one, name)
        check_size(one["prompt_string"] if isinstance(one, dict) else one, name, MAX_INPUT)
        if not one:
            raise invalid(name, "is empty")
    norm = optional(body, "embd_normalize", int)
    return {"input": inputs} if norm is None else {"input": inputs, "embd_normalize": norm}


def _counted(inputs: Any, param: str) -> list[Any]:
    if not 1 <= len(inputs) <= MAX_INPUTS:
        raise invalid(param, f"must hold from 1 to {MAX_INPUTS} items")
    return list(inputs)


def _shorten(results: list[JSON], dimensions: int, *, is_unit: bool) -> None:
    """Keep the first values of each vector, in either encoding. One of unit length is made so again."""
    for result in results:
        is_packed = isinstance(vector := result["embedding"], str)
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
