"""What plugins can see of a model, its servers and its slots."""

from collections.abc import Awaitable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar

from warmslot.errors import RequestError
from warmslot.plugin.messages import JSON
from warmslot.plugin.request import Prompt, Request

T = TypeVar("T")


@dataclass(slots=True, kw_only=True)
class Launch:
    """How a model's servers are about to be started."""

    model: str
    args: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)

    template: str | None = None
    """The chat template's Jinja source. None leaves the choice to the server."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelCard:
    """What is known of a model without loading it."""

    name: str
    aliases: tuple[str, ...] = ()
    vision: bool = False

    outputs: tuple[str, ...] = ("text",)
    """Of `text`, `embeddings` and `rerank`."""

    context: int | None = None
    """Tokens for one conversation. None until it can be told."""

    files: tuple[Path, ...] = ()
    """The weights, then any projector. A remote model has none, and nor has one whose files have yet to be read."""

    metadata: JSON = field(default_factory=dict, hash=False, repr=False)
    """The keys of the weights' GGUF header, but for arrays. It is empty while `files` is."""

    build: str = ""
    """The llama-server that last ran it on this machine, such as `b11669-0c1e570`."""


class Model(Protocol):
    """A model that is loaded."""

    @property
    def name(self) -> str: ...

    @property
    def context(self) -> int:
        """Tokens for one conversation, its reply included."""

    @property
    def template(self) -> str | None:
        """The chat template's source. None when the model has none, and the server guesses."""

    @property
    def exact_prompts(self) -> bool:
        """Whether a chat prompt can be rewritten. If not, `rewrite_prompt` must keep the template's text."""

    @property
    def special_tokens(self) -> frozenset[str]:
        """The tokens of its vocabulary that may be more than text, such as `<|im_end|>`. Empty for a remote model."""

    async def render(self, body: JSON) -> str:
        """The template's own text for a chat body. Raises `RequestError` if the template refuses it."""

    async def own_prompt(self, request: Request) -> Prompt:
        """The template's prompt for a request, after every `prepare_body`."""

    async def prompt(self, request: Request) -> Prompt:
        """The prompt that a request would get: its own prompt, after every `rewrite_prompt`."""

    async def tokenize(self, text: str, *, special: bool = True) -> list[bytes]:
        """The text, split into the model's tokens. Unless `special`, control tokens are read as plain text."""

    async def count_tokens(self, request: Request, prompt: Prompt) -> int:
        """The prompt's length. This costs a call to the server: ask `fits` first."""

    async def fits(self, request: Request, prompt: Prompt, room: int = 1) -> bool:
        """Whether the context holds the prompt and `room` more tokens. Tokens are counted only if in doubt."""


async def unless_refused(rendering: Awaitable[T]) -> T | None:
    """For trying a chat on a `Model`: None if it is refused. A server's failure is no answer, and is still raised."""
    try:
        return await rendering
    except RequestError as error:
        if error.status >= 500:
            raise
        return None


@dataclass(frozen=True, slots=True, kw_only=True)
class SlotOption:
    """One way to place a request. Token counts are estimates."""

    replica: int
    slot: int
    prompt_tokens: int

    reused_tokens: int
    """The part of the prompt that the slot will hold, after a restore if this option has one."""

    evicted_age: float
    """Seconds since the slot was last used."""

    recovery_seconds: float
    """What the evicted conversation would wait, if it returned, to get back the tokens that this request overwrites."""

    seconds_per_token: float
    """The measured cost of evaluating a prompt token."""
