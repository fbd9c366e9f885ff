"""What a server shows of its work. Builds differ in these fields, so they are read here and nowhere else."""

from dataclasses import dataclass
from typing import Any, Self

from warmslot.plugin import JSON


@dataclass(frozen=True, slots=True)
class Progress:
    """How far the server is through a prompt, in tokens."""

    total: int
    cached: int
    processed: int
    milliseconds: float = 0.0

    @classmethod
    def of(cls, fields: Any) -> Self | None:
        """From an event's `prompt_progress`. None if it has none in a form that we know."""
        match fields:
            case {"total": int(total), "cache": int(cached), "processed": int(processed)}:
                return cls(total, cached, processed, fields.get("time_ms", 0.0))
        return None

    @classmethod
    def of_timings(cls, timings: Any) -> Self | None:
        """From the `timings` of a finished reply."""
        match timings:
            case {"cache_n": int(cached), "prompt_n": int(evaluated)}:
                return cls(cached + evaluated, cached, cached + evaluated, timings.get("prompt_ms", 0.0))
        return None

    @property
    def is_done(self) -> bool:
        return self.processed >= self.total

    def fields(self) -> JSON:
        return {"total": self.total, "cache": self.cached, "processed": self.processed, "time_ms": self.milliseconds}

    def timings(self) -> JSON:
        """The prefill's part of a reply's `timings`."""
        return {"cache_n": self.cached, **timing("prompt", self.total - self.cached, self.milliseconds)}


def timing(name: str, tokens: int, milliseconds: float) -> JSON:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": milliseconds,
        f"{name}_per_token_ms": milliseconds / tokens if tokens else 0.0,
        f"{name}_per_second": 1000 * tokens / milliseconds if milliseconds else 0.0,
    }


@dataclass(frozen=True, slots=True, kw_only=True)
class SlotView:
    """One entry of `/slots`."""

    id: int
    is_busy: bool

    prompt: str | None
    """Of the slot's latest request."""

    decoded: int
    """Tokens of the reply. Current builds show 0 once the slot is idle."""

    held: int | None
    """Tokens in the slot. Build 9222 does not show them."""

    raw_reply: str | None
    """The reply as the model wrote it, if it ran to its end."""

    written: str | None = None
    """The running reply so far. Until that has any text, this is the slot's reply before it, which may be another's."""

    @classmethod
    def of(cls, fields: JSON) -> Self:
        reply = fields.get("next_token") or {}
        reply = reply[0] if isinstance(reply, list) else reply
        # After a disconnect, `generated` is still the reply to the request before.
        has_ended = not fields["is_processing"] and not reply.get("has_next_token")
        return cls(
            id=fields["id"],
            is_busy=fields["is_processing"],
            prompt=fields.get("prompt"),
            decoded=reply.get("n_decoded", 0),
            held=fields.get("n_prompt_tokens"),
            raw_reply=fields.get("generated") if has_ended else None,
            written=fields.get("generated"),
        )

    def reply_tokens(self, prompt_tokens: int) -> int:
        """The length of an idle slot's reply. Its last token was sampled, but never evaluated."""
        return self.decoded or (0 if self.held is None else self.held - prompt_tokens + 1)
