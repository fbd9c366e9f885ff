"""What it takes, and what it costs, to give the log probabilities that a request asks for."""

from collections.abc import Sequence

from warmslot.plugin import JSON, Request

MAX_KEPT_LOGPROBS = 2**19
"""In all the replies of one call, which keep them until it ends."""


def limit_logprobs(request: Request) -> None:
    if per_token := _per_token(request.body):
        request.limit(MAX_KEPT_LOGPROBS // (per_token * request.choices), "logprobs")


def rules_out_drafts(request: Request) -> bool:
    """A drafted token has no log probability. A reply's first token is never drafted."""
    return bool(_per_token(request.body)) and request.max_tokens not in (0, 1)


def ask_by_native_name(chat: JSON) -> None:
    """The server refuses `logprobs` in a stream with tools, but not its own name for them."""
    if chat.get("logprobs"):
        chat["n_probs"] = _per_token(chat)
        chat.pop("top_logprobs", None)
    chat.pop("logprobs", None)


def drop_unasked_alternatives(scores: Sequence[JSON], body: JSON) -> None:
    """The server gives a token's own log probability only with at least one alternative."""
    if body.get("logprobs") is True and not (body.get("top_logprobs") or body.get("n_probs")):
        for score in scores:
            score["top_logprobs" if "logprob" in score else "top_probs"] = []


def _per_token(body: JSON) -> int:
    """A chat's `logprobs` is a switch, and a completion's is a number."""
    asked = body.get("logprobs") or 0
    if asked is True:
        asked = max(body.get("top_logprobs") or 0, 1)
    return int(max(asked, body.get("n_probs") or 0, 0))
