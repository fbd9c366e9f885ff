"""Finding out whether a server has a route on, so that nothing is evicted for a request that it will refuse."""

from warmslot.errors import RequestError
from warmslot.llamacpp.errors import UpstreamError
from warmslot.pipeline.context import Endpoint
from warmslot.pipeline.refusals import explained
from warmslot.prompts.model import ServedModel


async def check_served(model: ServedModel, endpoint: Endpoint, *, generates: bool) -> None:
    if endpoint.generates and not generates:
        is_reranker = not await _refusal(model, Endpoint.RERANK)
        kind, path = ("a rerank", "/v1/rerank") if is_reranker else ("an embedding", "/v1/embeddings")
        message = f"`{model.name}` is {kind} model, and can't generate text. Use it at `{path}`, or name another."
        raise RequestError(message, code="not_supported", param="model")
    refusal = await _refusal(model, endpoint)
    if endpoint in (Endpoint.INFILL, Endpoint.DECISION):
        if refusal:
            raise explained(refusal, endpoint)
    # A reranker accepts embedding requests too, and answers them with nonsense.
    elif refusal or (endpoint is not Endpoint.RERANK and not await _refusal(model, Endpoint.RERANK)):
        kind, flag = ("a rerank", "--rerank") if endpoint is Endpoint.RERANK else ("an embedding", "--embeddings")
        message = f"`{model.name}` is not {kind} model. Name one that is, or one with `{flag}` in its `args`."
        raise RequestError(message, status=501, code="not_supported")


async def _refusal(model: ServedModel, endpoint: Endpoint) -> UpstreamError | None:
    """No route takes this body, so it reaches no slot, and the error tells whether the route is on."""
    try:
        await model.post(endpoint, {"input_prefix": "", "input_suffix": "", "input_extra": [{}]})
    except UpstreamError as error:
        return error if error.status in (404, 501) else None
    return None
