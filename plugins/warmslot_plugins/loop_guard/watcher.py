"""Watching one reply."""

import re
import time

from warmslot.plugin import BufferingWatcher, Delta, Stop, Watcher
from warmslot_plugins.loop_guard.calls import RepeatedCalls
from warmslot_plugins.loop_guard.detector import LoopDetector, ReasoningDetector

BLANK_TOKENS = 300
_BLANK = re.compile(r"[\s\x00-\x1f\xad\u200b-\u200f\u2060-\u2064\ufeff]*")


class LoopWatcher(BufferingWatcher):
    def __init__(self, limits: Watcher) -> None:
        self._limits = limits
        self._repeats = RepeatedCalls()
        self._reasoning = ReasoningDetector()
        self._content = LoopDetector()
        self._calls = LoopDetector()
        self._unparsed = LoopDetector()
        self._generated = 0
        self._blank_tokens = 0

    def __call__(self, delta: Delta) -> Stop | None:
        if delta.finish_reason:
            return self._finish(delta)
        repeats = self._repeats
        limit = self._limits(delta)
        loop = self._find_loop(delta)
        if delta.tool_calls:
            delta.tool_calls = repeats.feed(delta.tool_calls)
        # Copies of a long call show as a loop in the text before there are too many of them.
        if loop and repeats.is_holding:
            repeats.is_loop = True
        return Stop("repetition") if repeats.is_loop else limit or loop

    def _finish(self, last: Delta) -> Stop | None:
        repeats = self._repeats
        if repeats.is_loop:
            last.finish_reason = "tool_calls"  # Agents run no call of a reply that ended in `length`.
        elif repeats.holds_copies and last.finish_reason == "length":
            return Stop("repetition")
        else:
            last.tool_calls = [*repeats.release(), *last.tool_calls]
        return None

    def _find_loop(self, delta: Delta) -> Stop | None:
        tokens = max(delta.generated - self._generated, 0)
        self._generated += tokens
        if delta.is_empty:
            # Tokens whose text is unknown may be a long argument that the parser holds back.
            loop = None if delta.unparsed is None else self._judge(self._unparsed, delta.unparsed, tokens)
            return Stop(loop, then_answer=True) if loop else None
        texts = {self._reasoning: delta.reasoning, self._content: delta.content, self._calls: delta.call_text}
        for detector, text in texts.items():
            if not text:
                continue
            # Some of the tokens since the last delta may have been markup, but a text has no more tokens than bytes.
            own_tokens = min(max(tokens, 1), len(text.encode()))
            if loop := self._judge(detector, text, own_tokens):
                return Stop(loop, then_answer=detector is self._reasoning)
        return None

    def _judge(self, detector: LoopDetector, text: str, tokens: int) -> str | None:
        self._blank_tokens = self._blank_tokens + tokens if _BLANK.fullmatch(text) else 0
        if self._blank_tokens >= BLANK_TOKENS:
            return "whitespace" if text else "empty_tokens"
        return detector.feed(text, tokens) if text else None


class LimitWatcher:
    """The server is told these limits too, but has been known to run past them."""

    def __init__(self, tokens: int | None, seconds: float | None) -> None:
        self._tokens = tokens
        self._seconds = seconds
        self._started: float | None = None

    def __call__(self, delta: Delta) -> Stop | None:
        # A server that obeys ends the reply itself, with its own counts. It gives one token for a limit of 0.
        if self._tokens is not None and delta.generated > max(self._tokens, 1) + 1:
            return Stop("max_tokens")
        if self._seconds:
            self._started = self._started or time.monotonic()
            if time.monotonic() - self._started > self._seconds:
                return Stop("max_seconds")
        return None
