"""What every dialect does."""

import abc
import itertools
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import orjson

from warmslot.api.dialects.ignored import Options, report_options
from warmslot.errors import RequestError
from warmslot.plugin import JSON, Delta, Reply, Request
from warmslot.validation.fields import invalid, levels, optional
from warmslot.validation.sampling import check_sampling

MAX_CHOICES = 64
MAX_COPIED_VALUES = 2**19
"""Plugins change a body in place, so each choice gets a copy, and other requests wait while those are made."""
MAX_TOKENS = 2**31 - 1
_LIMIT_FIELDS = ("n_predict", "max_completion_tokens", "max_tokens")
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def event(data: JSON) -> bytes:
    return b"data: " + orjson.dumps(data) + b"\n\n"


def openai_error(error: RequestError) -> JSON:
    kind = "server_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {
        "error": {
            "message": error.message,
            "type": kind,
            "param": error.param,
            "code": error.code,
            **error.details,
        }
    }


class Dialect(abc.ABC):
    """One HTTP call. The methods that return bytes write its stream, in the order in which they stand here."""

    error_body: ClassVar = staticmethod(openai_error)
    unserved: ClassVar[Options] = {}

    stops: Sequence[str] = ()
    """Stop strings that the edge looks for itself, because the client must be told which one was met."""

    def __init__(self, body: JSON, origin: Request) -> None:
        """`origin` says who is asking. The body is checked, and taken apart."""
        self.id = origin.id
        self.created = int(time.time())
        self.streaming = optional(body, "stream", bool, False)
        self.wants_usage = bool(optional(body, "stream_options", dict, {}).get("include_usage"))
        origin.model = optional(body, "model", str, "")
        report_options(body, origin, {**self.unserved, "stream_options.include_obfuscation": ()})
        for field in ("stream", "stream_options", "model"):
            body.pop(field, None)
        self.requests = self.parse(body, origin)

    @abc.abstractmethod
    def parse(self, body: JSON, origin: Request) -> list[Request]: ...

    @abc.abstractmethod
    def whole(self, replies: Sequence[Reply]) -> JSON | list[JSON]: ...

    def start(self) -> bytes:
        return b""

    @abc.abstractmethod
    def keep_alive(self) -> bytes:
        """An event that says nothing. Several agents take a comment for silence, and give up."""

    @abc.abstractmethod
    def delta(self, index: int, delta: Delta) -> bytes: ...

    @abc.abstractmethod
    def end_choice(self, index: int, reply: Reply) -> bytes: ...

    def end(self, replies: Sequence[Reply]) -> bytes:
        return b""

    def failure(self, error: RequestError) -> bytes:
        return event(self.error_body(error))

    @property
    def model(self) -> str:
        """The model that answers, which a plugin may have chosen."""
        return self.requests[0].model

    def wants_no_tokens(self, index: int) -> bool:
        """A limit of 0 asks only that the prompt be evaluated. The server yields one token all the same."""
        return self.requests[index].max_tokens == 0

    def within_limit(self, index: int, reply: Reply) -> Reply:
        if not self.wants_no_tokens(index):
            return reply
        return Reply(
            finish_reason="length",
            prompt_tokens=reply.prompt_tokens,
            cached_tokens=reply.cached_tokens,
            extra=reply.extra,
        )

    def notes(self, index: int) -> JSON:
        notes = self.requests[index].notes
        return {"warmslot": notes} if notes else {}


def fan_out(body: JSON, origin: Request, prompts: Sequence[JSON] = ({},)) -> list[Request]:
    """A request for each choice of each prompt, which is given as the fields that it adds to the body.

    The server's own `n` would take slots behind our back.
    """
    check_sampling(body, origin)
    choices = optional(body, "n", int, optional(body, "n_cmpl", int, 1))
    if not 1 <= choices * len(prompts) <= MAX_CHOICES:
        raise invalid("n", f"must be from 1 to {MAX_CHOICES}, counting every prompt")
    limits = [limit for field in _LIMIT_FIELDS if (limit := optional(body, field, int)) is not None]
    limit = next((min(limit, MAX_TOKENS) for limit in limits if limit >= 0), None)
    seed = optional(body, "seed", int, -1)
    if isinstance(hint := body.get("id_slot"), int) and hint >= 0:
        origin.slot_hint = hint
    for field in (*_LIMIT_FIELDS, "n", "n_cmpl", "id_slot"):
        body.pop(field, None)
    requests: list[Request] = []
    for index, own in enumerate(_unshared([body | prompt for prompt in prompts for _ in range(choices)])):
        if seed >= 0:
            own["seed"] = seed + index % choices
        identity = f"{origin.id}.{index}" if index else origin.id
        requests.append(replace(origin, id=identity, body=own, max_tokens=limit, notes=dict(origin.notes), state={}))
    return requests


def _unshared(bodies: list[JSON]) -> list[JSON]:
    first, *others = bodies
    values = itertools.accumulate(sum(map(len, level)) for level in levels(others))
    if any(count > MAX_COPIED_VALUES for count in values):
        raise invalid("n", f"is too high for so large a request: its copies would hold over {MAX_COPIED_VALUES} values")
    return [first, *map(_copy, others)]


def _copy(value: Any) -> Any:
    """Several times as quick as `copy.deepcopy`, which looks for cycles that JSON can't have."""
    if type(value) is dict:
        return {key: _copy(member) for key, member in value.items()}
    return list(map(_copy, value)) if type(value) is list else value
