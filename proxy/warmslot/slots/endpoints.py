"""Finding out whether a server has a route on, so that nothing is evicted for a request that it will refuse."""

from typing import NamedTuple

from warmslot.errors import RequestError
from warmslot.llamacpp.errors import UpstreamError
from warmslot.pipeline.context import Endpoint
from warmslot.pipeline.refusals import explained
from warmslot.prompts.model import ServedModel


class _Kind(NamedTuple):
    name: str
    path: str
    flag: str


_RERANKER = _Kind("a rerank", "/v1/rerank", "--rerank")
_EMBEDDER = _Kind("an embedding", "/v1/embeddings", "--embeddings")


async def check_served(model: ServedModel, endpoint: Endpoint, *, generates: bool) -> None:
    if endpoint.generates and not generates:
        kind, path, _ = _RERANKER if await _is_reranker(model) else _EMBEDDER
        message = f"`{model.name}` is {kind} model, and can't generate text. Use it at `{path}`, or name another."
        raise RequestError(message, code="not_supported", param="model")
    refusal = await _refusal(model, endpoint)
    if endpoint in (Endpoint.INFILL, Endpoint.DECISION):
        if refusal:
            raise explained(refusal, endpoint)
        return
    wanted = _RERANKER if endpoint is Endpoint.RERANK else _EMBEDDER
    # A reranker accepts embedding requests too, and answers them with nonsense.
    if refusal or (wanted is _EMBEDDER and await _is_reranker(model)):
        kind, _, flag = wanted
        message = f"`{model.name}` is not {kind} model. Name one that is, or one with `{flag}` in its `args`."
        raise RequestError(message, status=501, code="not_supported")


async def _is_reranker(model: ServedModel) -> bool:
    return not await _refusal(model, Endpoint.RERANK)


async def _refusal(model: ServedModel, endpoint: Endpoint) -> UpstreamError | None:
    """No route takes this body, so it reaches no slot, and the error tells whether the route is on."""
    try:
        await model.post(endpoint, {"input_prefix": "", "input_suffix": "", "input_extra": [{}]})
    except UpstreamError as error:
        return error if error.status in (404, 501) else None
    return None
