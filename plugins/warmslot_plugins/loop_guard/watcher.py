"""Watching one reply."""

import time

from warmslot.plugin import BufferingWatcher, Delta, Stop, Watcher
from warmslot_plugins.loop_guard.calls import RepeatedCalls
from warmslot_plugins.loop_guard.detector import LoopDetector

EMPTY_TOKENS = 160
EMPTY_TOKENS_WITH_TOOLS = 4000
"""Some tool parsers hold a whole argument back until it is complete."""


class LoopWatcher(BufferingWatcher):
    def __init__(self, limits: Watcher, *, has_tools: bool) -> None:
        self._limits = limits
        self._repeats = RepeatedCalls()
        self._content, self._reasoning, self._calls = LoopDetector(), LoopDetector(), LoopDetector()
        self._empty_limit = EMPTY_TOKENS_WITH_TOOLS if has_tools else EMPTY_TOKENS
        self._empty_since: int | None = None

    def __call__(self, delta: Delta) -> Stop | None:
        repeats = self._repeats
        if delta.finish_reason:
            if repeats.is_cut:
                delta.finish_reason = "tool_calls"  # Agents run no call of a reply that ended in `length`.
            else:
                delta.tool_calls = [*repeats.release(), *delta.tool_calls]
            return None
        limit, loop = self._limits(delta), self._find_loop(delta)
        if delta.tool_calls:
            delta.tool_calls = repeats.feed(delta.tool_calls)
        # Copies of a long call show as a loop in the text before the last of them is whole.
        repeats.is_cut |= bool(loop and repeats.is_holding)
        return Stop("repetition") if repeats.is_cut else limit or loop

    def _find_loop(self, delta: Delta) -> Stop | None:
        if delta.is_empty:
            if self._empty_since is None:
                self._empty_since = delta.generated
            return Stop("empty_tokens") if delta.generated - self._empty_since > self._empty_limit else None
        self._empty_since = None
        if delta.reasoning and (loop := self._reasoning.feed(delta.reasoning)):
            return Stop(loop, then_answer=True)
        if delta.content and (loop := self._content.feed(delta.content)):
            return Stop(loop)
        return self._watch_calls(delta) if delta.tool_calls else None

    def _watch_calls(self, delta: Delta) -> Stop | None:
        # Calls are one run of text, so that calls which differ only by a counter are a loop too.
        functions = (call.get("function", {}) for call in delta.tool_calls)
        called = "".join(function.get("name", "") + function.get("arguments", "") for function in functions)
        return Stop(loop) if called and (loop := self._calls.feed(called)) else None


class LimitWatcher:
    """The server is told these limits too, but has been known to run past them."""

    def __init__(self, tokens: int, seconds: float | None) -> None:
        self._tokens = max(tokens, 1)
        self._seconds = seconds
        self._started: float | None = None

    def __call__(self, delta: Delta) -> Stop | None:
        if delta.generated > self._tokens + 1:  # A server that obeys ends the reply itself, with its own counts.
            return Stop("max_tokens")
        if self._seconds:
            self._started = self._started or time.monotonic()
            if time.monotonic() - self._started > self._seconds:
                return Stop("max_seconds")
        return None
