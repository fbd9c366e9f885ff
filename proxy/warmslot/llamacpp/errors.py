"""llama-server's errors, as types.

The server gives many different failures one status and one `type`, so some can be told only by their wording.
All such wordings are in this file.
"""

import re
from typing import Any, ClassVar

from warmslot.errors import RequestError


class ServerLostError(RequestError):
    """The server can't be reached, or broke off its answer."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"llama-server stopped answering: {cause}", status=502, code="server_lost")


class UnreachableError(ServerLostError):
    """No connection was made, so the request did not reach the server."""


class UpstreamError(RequestError):
    """The server answered with an error."""

    wording: ClassVar[str]

    @staticmethod
    def of(status: int, error: Any) -> "UpstreamError":
        """The most exact type for the `error` field of an answer."""
        details = dict(error) if isinstance(error, dict) else {"message": error}
        code = details.pop("code", None)
        kind = details.pop("type", None)
        message = str(details.pop("message", None) or f"llama-server answered with status {status}")
        types = (one for one in UpstreamError.__subclasses__() if re.search(one.wording, message))
        return next(types, UpstreamError)(
            message,
            status=code if isinstance(code, int) and 400 <= code < 600 else status,
            code=code if isinstance(code, str) else kind,
            param=details.pop("param", None),
            details=details,
        )


class UnparsableReplyError(UpstreamError):
    """The reply was generated, but does not have the form that the chat template promised."""

    wording = "^Failed to parse input|^The model produced output that does not match"


class KVCacheFullError(UpstreamError):
    """The running requests have together outgrown a unified KV cache. The server fails them all."""

    wording = "^Context size has been exceeded"


class ComputeError(UpstreamError):
    """A device has failed at a batch. After that, Metal refuses every batch for as long as the process lives."""

    wording = r"^Compute error\."


class GrammarError(UpstreamError):
    """The grammar that the server made of a request's tools and constraints does not compile."""

    wording = "[Ff]ailed to parse grammar"


class PrefillError(UpstreamError):
    """The grammar does not allow the text with which the client has begun the reply."""

    wording = "^Failed to initialize samplers: (std::exception|Unexpected empty grammar stack)"


class DeadEndError(UpstreamError):
    """In the middle of a reply, the grammar allowed none of the tokens that were left."""

    wording = "^got exception: Unexpected empty grammar stack"


class BatchTooSmallError(UpstreamError):
    """An input that can't be split, as for an embedding, is longer than a micro-batch."""

    wording = "increase the physical batch size"


class NoProjectorError(UpstreamError):
    wording = "does not support multimodal"


class UnknownPartError(UpstreamError):
    """A kind of content part that came after this build."""

    wording = r"^unsupported content\[\]\.type"


class UnknownTokenError(UpstreamError):
    """The server lets the C++ library's own error through: libstdc++'s, or libc++'s."""

    wording = "^vector(::_M_range_check|$)"


def longest_input(error: UpstreamError) -> int | None:
    """The limit in tokens, if an input to embed or rerank was refused for its length."""
    if found := re.search(r"current batch size: ([0-9]+)", error.message):
        return int(found[1])
    if error.code == "exceed_context_size_error" and (context := error.details.get("n_ctx")):
        # A model with a KV cache keeps one token of its context free.
        return int(context) - ("is larger than the max context" not in error.message)
    return error.details.get("max_input_tokens")  # From a worker that is a Warmslot.
