"""One run of one case on one contender: its conversations, and what they cost."""

import asyncio
import time
from dataclasses import dataclass, field

from warmslot.bench.prose import Texts
from warmslot.bench.servers import Contender
from warmslot.plugin import JSON, Message

QUESTION_TOKENS = 40
REPLY_TOKENS = 8


@dataclass(frozen=True, kw_only=True)
class Sizes:
    tokens: int
    """The length of a conversation, or of the system prompt that several share."""

    long_reply_tokens: int
    pause_seconds: float
    chars_per_token: float


@dataclass(frozen=True)
class Timing:
    """Of one request, in seconds from its sending."""

    first_token: float
    last_token: float

    evaluated: int
    """Prompt tokens that the server evaluated for it."""

    prefill: float = 0.0
    """What those took, by the server's account. The rest of `first_token` is the wait for its state."""


@dataclass
class Run:
    timings: list[Timing] = field(default_factory=list)
    """Of the requests that the case is about."""

    seconds: float = 0
    """Of all requests, the cold ones too. Pauses and starts do not count."""

    memory: int = 0
    written: int = 0


class Stage:
    def __init__(self, contender: Contender, sizes: Sizes) -> None:
        self.sizes = sizes
        self.texts = Texts(sizes.chars_per_token)
        self.run = Run()
        self._contender = contender

    def conversation(self) -> list[Message]:
        """A history of the case's size, which no server has seen."""
        return [{"role": "system", "content": self.texts.prose(self.sizes.tokens)}]

    async def ask(self, history: list[Message], question: str | None = None, tokens: int = REPLY_TOKENS) -> Timing:
        """Add a turn to `history`. The reply has exactly `tokens`, so that every contender does the same work."""
        history.append({"role": "user", "content": question or self.texts.prose(QUESTION_TOKENS)})
        body = {
            "messages": history,
            "stream": True,
            "temperature": 0,
            "max_tokens": tokens,
            "ignore_eos": True,
            "chat_template_kwargs": {"enable_thinking": False},
        }
        reply = _Reply()
        await self._contender.client.stream("/v1/chat/completions", body, reply.take)
        timing = reply.timing()
        history.append({"role": "assistant", "content": reply.content})
        self.run.seconds += timing.last_token
        self.take_stock()
        return timing

    async def measure(self, history: list[Message], question: str | None = None, tokens: int = REPLY_TOKENS) -> None:
        self.run.timings.append(await self.ask(history, question, tokens))

    async def pause(self) -> None:
        """The person reads."""
        await asyncio.sleep(self.sizes.pause_seconds)
        self.take_stock()

    async def restart(self) -> None:
        await self._contender.stop()
        await self._contender.start()
        self.take_stock()

    def take_stock(self) -> None:
        self.run.memory = max(self.run.memory, self._contender.memory())
        self.run.written = self._contender.written()


class _Reply:
    def __init__(self) -> None:
        self.content = ""
        self._evaluated = 0
        self._prefill = 0.0
        self._first_token: float | None = None
        self._sent = time.perf_counter()

    def take(self, event: JSON) -> bool:
        for choice in event.get("choices", ()):
            delta = choice["delta"]
            self.content += delta.get("content") or ""
            if self._first_token is None and (self.content or delta.get("reasoning_content")):
                self._first_token = time.perf_counter() - self._sent
        if "timings" in event:
            self._evaluated = event["timings"]["prompt_n"]
            self._prefill = event["timings"]["prompt_ms"] / 1000
        return False

    def timing(self) -> Timing:
        last_token = time.perf_counter() - self._sent
        return Timing(self._first_token or last_token, last_token, self._evaluated, self._prefill)
