"""A reply, piece by piece and whole."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from warmslot.plugin.messages import JSON, Message
from warmslot.plugin.request import Prompt, Request

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]


@dataclass(slots=True)
class Delta:
    """What one token added to the reply. While nothing shows, watchers get empty ones a few times a second."""

    content: str = ""
    reasoning: str = ""

    tool_calls: Sequence[JSON] = ()
    """Pieces of calls, as in an OpenAI chunk."""

    logprobs: Sequence[JSON] = ()

    generated: int = 0
    """Tokens generated so far. It may lag behind while tokens show nothing."""

    extra: JSON = field(default_factory=dict)
    """The other fields of the server's chunk, which are passed to the client."""

    finish_reason: FinishReason | None = None
    """Set on the reply's last delta, which comes after its last token. A watcher may change it."""

    unparsed: str | None = None
    """On an empty delta, what its tokens spelled and the server's parser holds back. None if that is unknown."""

    @property
    def is_empty(self) -> bool:
        return not (self.content or self.reasoning or self.tool_calls)

    @property
    def call_text(self) -> str:
        """The names and arguments in `tool_calls`, as one text."""
        functions = [call.get("function", {}) for call in self.tool_calls]
        return "".join((function.get("name") or "") + (function.get("arguments") or "") for function in functions)


@dataclass(frozen=True, slots=True)
class Stop:
    """A watcher's decision to end the reply. The delta that caused it is still sent."""

    reason: str
    """A short fixed word, such as `repetition`. The client finds it in `warmslot.stopped`."""

    then_answer: bool = False
    """If the model has only reasoned so far, close its reasoning and let it answer, where the server allows."""


Watcher: TypeAlias = Callable[[Delta], Stop | None]


class BufferingWatcher(abc.ABC):
    """A watcher that holds text or calls back. It gets the last delta even if that is empty, to release them in."""

    keeps_raw = False
    """True for one that only decodes what the model wrote, and hides nothing. It runs first, and is no rewrite."""

    @abc.abstractmethod
    def __call__(self, delta: Delta) -> Stop | None: ...


@dataclass(slots=True, kw_only=True)
class Reply:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[JSON] = field(default_factory=list)

    logprobs: Sequence[JSON] = field(default_factory=list)
    """An entry for each token. They can be read, and put in an answer as they are, but not changed."""

    finish_reason: FinishReason | None = None
    """None when the client left, or the server failed, before the end."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0

    raw: str | None = None
    """The text as the model wrote it, markup included. None if it could not be read, or a watcher changed the reply."""

    extra: JSON = field(default_factory=dict)
    """The other fields of the server's last chunk, such as `timings`."""

    @property
    def message(self) -> Message:
        """The reply as a client would put it in its history."""
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = self.tool_calls
        return message


@dataclass(frozen=True, slots=True)
class Turn:
    """A request as the plugins left it, the prompt that was sent, and what came back."""

    request: Request
    prompt: Prompt
    reply: Reply
