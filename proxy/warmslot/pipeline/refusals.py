"""A server's refusal, in words that a client can act on."""

from warmslot.errors import RequestError
from warmslot.llamacpp.errors import BatchTooSmallError, DeadEndError, NoProjectorError, UpstreamError
from warmslot.pipeline.context import Endpoint
from warmslot.pipeline.pooling import INPUTS


def explained(error: RequestError, endpoint: Endpoint) -> RequestError:
    if not isinstance(error, UpstreamError):
        return error
    if error.status == 501:
        return RequestError(error.message.strip(), status=501, code="not_supported")
    if isinstance(error, DeadEndError):
        message = "No token could go on with the reply. Check `grammar`, the schema and `logit_bias`."
        return RequestError(message, code="invalid_grammar")
    if endpoint.generates:
        is_overflow = error.code == "exceed_context_size_error"
        counts = error.details
        return RequestError.context_overflow(counts["n_prompt_tokens"], counts["n_ctx"]) if is_overflow else error
    param = INPUTS.get(endpoint, "state")
    if isinstance(error, BatchTooSmallError):
        message = f"{error.message}. Send shorter inputs, or raise `-ub` and `-b` in the model's `args`."
        return RequestError(message, code="context_length_exceeded", param=param)
    if isinstance(error, NoProjectorError):
        return RequestError(error.message, code="invalid_value", param=param)
    if endpoint is Endpoint.DECISION and error.status == 404 and error.code != "model_not_found":
        return RequestError("This llama-server is too old for decision models.", status=501, code="not_supported")
    return error
