"""The kinds of failure that people are shown."""

from collections.abc import Mapping
from typing import Any, Self


class SetupError(Exception):
    """Something that the operator must mend. The message is shown as it is, with no traceback."""


class OwnWordsError(Exception):
    """Its message quotes no request, so the log shows it even without `log_prompts`."""


class MisuseError(OwnWordsError, TypeError):
    """A plugin has given Warmslot the wrong kind of thing."""


class DeadlineError(OwnWordsError, TimeoutError):
    """A plugin's hook has taken too long."""


class RequestError(Exception):
    """Ends one request with an HTTP status and a message for the client."""

    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        code: str | None = None,
        param: str | None = None,
        details: Mapping[str, Any] | None = None,
        retry_after: int | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.code = code
        self.param = param
        self.details = dict(details or {})
        self.retry_after = retry_after

    @classmethod
    def unexpected(cls) -> Self:
        return cls("Warmslot failed unexpectedly. The log has the details.", status=500, code="internal_error")

    @classmethod
    def client_left(cls) -> Self:
        return cls("The client left.", status=499, code="client_left")

    @classmethod
    def context_overflow(cls, prompt_tokens: int, context: int) -> Self:
        """The refusal of a long prompt, in each of the wordings on which agents compact their history."""
        return cls(
            f"This model's maximum context length is {context} tokens. However, your messages resulted in "
            f"{prompt_tokens} tokens. The request exceeds the available context size, as the prompt is too "
            f"long: {prompt_tokens} tokens > {context - 1} maximum. Please reduce the length of the messages.",
            code="context_length_exceeded",
            param="messages",
            details={"n_prompt_tokens": prompt_tokens, "n_ctx": context},
        )


class ShuttingDownError(RequestError):
    def __init__(self) -> None:
        super().__init__("Warmslot is shutting down.", status=503, code="shutting_down", retry_after=2)


class DisplacedError(RequestError):
    """A background request must let go of its model. Its client sees this only if it can't go on afterwards."""

    def __init__(self) -> None:
        message = "The model was changed while this background request gave way to others. Send it again."
        super().__init__(message, status=503, code="model_unavailable", retry_after=1)


_TYPES: dict[int | str | None, str] = {
    "context_length_exceeded": "exceed_context_size_error",
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    501: "not_supported_error",
    503: "unavailable_error",
}
"""By code or status. OpenAI's clients go by an error's `code`, and llama-server's by its `type`."""


def openai_error(error: RequestError) -> dict[str, Any]:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _TYPES.get(error.code) or _TYPES.get(error.status, usual)
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code, **error.details}
    }
