"""Saying what a test has scripted, in llama-server's events."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from warmslot.llamacpp.views import Progress, timing
from warmslot.pipeline.accumulator import DeltaAccumulator
from warmslot.pipeline.stops import StopFinder
from warmslot.plugin import JSON, Delta, Message, reasoning_of, text_of

Said: TypeAlias = str | Sequence[Delta]
Answer: TypeAlias = Said | Callable[[str], Said]
"""A text, which is streamed a word at a time; the deltas themselves; or what makes either of a prompt's text."""


@dataclass
class Script:
    """What the stand-in models are to say, and what they have been sent."""

    answer: Answer = "OK"
    sent: list[JSON] = field(default_factory=list)


class Speech:
    """One reply. It ends at a stop string or a limit, as the server's would."""

    def __init__(self, body: JSON, prefill: Progress, deltas: Sequence[Delta], limit: int) -> None:
        self._body = body
        self._is_chat = "messages" in body
        self._prefill = prefill
        self._deltas = deltas[:limit]
        self._is_cut = limit < len(deltas)
        self._finder = StopFinder(body.get("stop") or ())
        self._said = DeltaAccumulator(chat=self._is_chat)
        self.tokens = 0

    @property
    def message(self) -> Message:
        """What has been said so far."""
        return self._said.close().message

    def events(self) -> Iterator[JSON]:
        if self._body.get("return_progress"):
            yield self._event(self._echo()) | {"prompt_progress": self._prefill.fields()}
        for delta in self._deltas:
            self.tokens += 1
            content = self._finder.feed(delta.content, is_last=self.tokens == len(self._deltas))
            self._said.add(replace(delta, content=content))
            yield self._event(replace(delta, content=content))
            if self._finder.found:
                return

    def ending(self) -> JSON:
        stop = {"stopping_word": self._finder.found or ""}
        if not self._is_chat:
            return self._event(Delta()) | stop | {"stop": True, "stop_type": self._stop_type, "timings": self._timings}
        reason = "tool_calls" if "tool_calls" in self.message else "stop"
        if self._stop_type == "limit":
            reason = "length"
        ending = {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}], "timings": self._timings}
        return ending | ({"__verbose": stop} if self._body.get("verbose") else {})

    @property
    def _stop_type(self) -> str:
        if self._finder.found:
            return "word"
        return "limit" if self._is_cut else "eos"

    @property
    def _timings(self) -> JSON:
        return self._prefill.timings() | timing("predicted", self.tokens, self.tokens)

    def _echo(self) -> Delta:
        last = self._body["messages"][-1] if self._is_chat else {}
        is_echoed = self._body.get("echo") and last.get("role") == "assistant"
        return Delta(text_of(last), reasoning_of(last)) if is_echoed else Delta()

    def _event(self, delta: Delta) -> JSON:
        if not self._is_chat:
            fields = {"content": delta.content, "stop": False, "completion_probabilities": delta.logprobs}
            return delta.extra | fields | {"tokens_predicted": self.tokens}
        change = {"content": delta.content, "reasoning_content": delta.reasoning, "tool_calls": delta.tool_calls}
        change = {name: value for name, value in change.items() if value}
        choice = {"index": 0, "delta": change, "logprobs": {"content": delta.logprobs} if delta.logprobs else None}
        return delta.extra | {"choices": [choice], "timings": self._timings}
