"""Embeddings and reranking."""

from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

import orjson

from warmslot.backends.local.backend import LocalBackend
from warmslot.engine.registry import Backend
from warmslot.errors import RequestError
from warmslot.llamacpp.errors import BatchTooSmallError, NoProjectorError, ServerLostError, UpstreamError
from warmslot.plugin import JSON

SLICE_INPUTS = 64
SLICE_BYTES = 16 * 1024
"""A long list goes in slices. Between them chats get their turn, and the watchdog sees progress."""


async def embed(backend: Backend, scope: str, path: str, body: JSON) -> Any:
    """`path` is `/v1/embeddings` or `/embeddings`, and the body's `input` is a list of inputs."""
    results: list[JSON] = []
    tokens = 0
    async for start, answer in _in_slices(backend, scope, path, body, "input"):
        items = answer if isinstance(answer, list) else answer["data"]
        results += [item | {"index": start + item["index"]} for item in items]
        tokens += 0 if isinstance(answer, list) else answer["usage"]["prompt_tokens"]
    return results if path == "/embeddings" else {"object": "list", "data": results, "usage": _usage(tokens)}


async def rerank(backend: Backend, scope: str, query: str, documents: list[str]) -> JSON:
    """Every document's score, best first."""
    results: list[JSON] = []
    tokens = 0
    body = {"query": query, "documents": documents}
    async for start, answer in _in_slices(backend, scope, "/rerank", body, "documents"):
        results += [item | {"index": start + item["index"]} for item in answer["results"]]
        tokens += answer["usage"]["prompt_tokens"]
    results.sort(key=lambda result: -(result["relevance_score"] or 0))
    return {"object": "list", "results": results, "usage": _usage(tokens)}


def slices(inputs: Sequence[Any], extra_bytes: int = 0) -> Iterator[slice]:
    start = size = 0
    for index, item in enumerate(inputs):
        length = len(orjson.dumps(item)) + extra_bytes
        if index > start and (index - start == SLICE_INPUTS or size + length > SLICE_BYTES):
            yield slice(start, index)
            start, size = index, 0
        size += length
    yield slice(start, len(inputs))


async def _in_slices(backend: Backend, scope: str, path: str, body: JSON, name: str) -> AsyncIterator[tuple[int, Any]]:
    for part in slices(body[name], len(body.get("query", ""))):
        piece = body | {name: body[name][part]}
        try:
            call = (
                _post(backend, path, piece) if isinstance(backend, LocalBackend) else backend.post(path, piece, scope)
            )
            yield part.start, await call
        except UpstreamError as error:
            raise _explained(error, name) from None


async def _post(runner: LocalBackend, path: str, body: JSON) -> Any:
    rota = runner.rota
    if path not in rota.served:
        await _check_served(runner, path)
        rota.served.add(path)
    try:
        return await rota.post(path, body)
    except ServerLostError:
        runner.pool.events["retry"] += 1
        return await rota.post(path, body)


async def _check_served(runner: LocalBackend, path: str) -> None:
    # A reranker accepts embedding requests too, and answers them with nonsense.
    if not await _is_on(runner, path) or (path != "/rerank" and await _is_on(runner, "/rerank")):
        flag = "--rerank" if path == "/rerank" else "--embeddings"
        message = f"Model `{runner.model.name}` was not started for this. Use a model with `{flag}` in its `args`."
        raise RequestError(message, status=501, code="not_supported")


async def _is_on(runner: LocalBackend, path: str) -> bool:
    """An empty body is refused before it reaches a slot, and the refusal tells whether the route is on."""
    try:
        await runner.model.post(path, {})
    except UpstreamError as error:
        return error.status != 501
    return True


def _explained(error: UpstreamError, param: str) -> RequestError:
    if isinstance(error, BatchTooSmallError):
        message = f"{error.message}. Send shorter inputs, or raise `-ub` and `-b` in the model's `args`."
        return RequestError(message, code="context_length_exceeded", param=param)
    if isinstance(error, NoProjectorError):
        return RequestError(error.message, code="invalid_value", param=param)
    return error


def _usage(tokens: int) -> JSON:
    return {"prompt_tokens": tokens, "total_tokens": tokens}


async def decide(backend: Backend, scope: str, body: JSON) -> Any:
    """A decision model's answers. The questions go whole, as some models weigh them together."""
    path = "/v1/systemone"
    try:
        if not isinstance(backend, LocalBackend):
            return await backend.post(path, body, scope)
        if path not in backend.rota.served:
            try:
                await backend.model.post(path, {})
            except UpstreamError as error:
                if error.status != 400:  # A server that has the route on misses the `state`, and touches no slot.
                    raise
            backend.rota.served.add(path)
        return await _post(backend, path, body)
    except UpstreamError as error:
        if error.status == 404 and error.code != "model_not_found":
            message = f"The llama-server of model `{backend.model.name}` is too old for decision models."
            raise RequestError(message, status=501, code="not_supported") from None
        if error.status == 501:
            raise RequestError(error.message, status=501, code="not_supported") from None
        raise _explained(error, "state") from None
