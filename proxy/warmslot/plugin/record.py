"""What is kept of a request once it is over. Its miss holds prompt text only if `log_prompts` is set."""

from dataclasses import dataclass, field, replace

from warmslot.errors import RequestError
from warmslot.plugin.messages import JSON

MAX_MESSAGE_CHARS = 2000


@dataclass(frozen=True, slots=True)
class Miss:
    """Why tokens that had been evaluated once were evaluated again."""

    cause: str
    """One of a few fixed words, such as `message`, `tools`, `template` or `eviction`."""

    tokens: int
    detail: str

    remedy: str
    """What would have helped, with any YAML in backticks. Otherwise the word `none`."""

    texts: tuple[str, str, str] | None = None
    """With `log_prompts`: the words before the point where the prompts part, then what each has after it."""

    unquoted_remedy: str | None = None
    """What to say in place of a remedy that quotes the prompt."""

    def unquoted(self) -> "Miss":
        """With no prompt text."""
        return replace(self, remedy=self.unquoted_remedy or self.remedy, texts=None, unquoted_remedy=None)


@dataclass(slots=True, kw_only=True)
class Record:
    id: str
    model: str
    scope: str

    caller: str = ""
    """The caller's name."""

    started: float
    """Seconds since the epoch."""

    status: int = 200
    """The HTTP status that the outcome calls for: 499 when the client left."""

    error: str | None = None

    message: str | None = None
    """The start of what the client was told of the error. Like `notes`, it may quote the request."""

    finish_reason: str | None = None
    replica: int | None = None
    slot: int | None = None
    restored: bool = False

    pauses: int = 0
    """How often the reply gave up its slot, and queued again."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    queued_seconds: float = 0.0
    first_token_seconds: float | None = None
    total_seconds: float = 0.0

    saved_seconds: float = 0.0
    """What evaluating the reused tokens would have taken, at the measured rate."""

    miss: Miss | None = None
    notes: JSON = field(default_factory=dict)

    def note_error(self, error: RequestError) -> None:
        self.status = error.status
        self.error = error.code or "invalid_request"
        self.message = error.message[:MAX_MESSAGE_CHARS].encode(errors="replace").decode()
