"""Ending a reply at a stop string. llama-server can too, but its chat stream does not say that it did."""

from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from warmslot.errors import RequestError
from warmslot.pipeline.accumulator import DeltaAccumulator
from warmslot.pipeline.generation import Emit
from warmslot.plugin import Delta, Reply, Request

Answerer: TypeAlias = Callable[[Request, Emit | None], Coroutine[Any, Any, Reply]]

MAX_STOP_CHARS = 256


class StopFinder:
    """Passes text on, but for an end that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self.held = ""
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._longest = max(map(len, stops))

    def feed(self, piece: str) -> str:
        text, self.held = self.held + piece, ""
        if self._initials.isdisjoint(text):
            return text
        # The stop that ends first wins, so that the split into pieces makes no difference.
        if matches := [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            _, at, self.found = min(matches)
            return text[:at]
        for at in range(max(len(text) - self._longest + 1, 0), len(text)):
            if text[at] in self._initials and any(stop.startswith(text[at:]) for stop in self._stops):
                text, self.held = text[:at], text[at:]
                break
        return text


class _StopFoundError(RequestError):
    """Ends the generation as a plugin's refusal would, which leaves the slot's content known."""

    def __init__(self) -> None:
        super().__init__("The reply met a stop sequence.", status=200, code="stop_sequence")


async def answer_until(stops: Sequence[str], answerer: Answerer, request: Request, emit: Emit | None) -> Reply:
    """The stop that was met is the reply's `stopping_word`. The request must ask for progress."""
    finder, accumulator = StopFinder(stops), DeltaAccumulator(chat=True)
    cut = accumulator.reply

    def scan(delta: Delta) -> None:
        if progress := delta.extra.get("prompt_progress"):
            cut.prompt_tokens, cut.cached_tokens = progress["total"], progress["cache"]
        cut.generated_tokens = max(cut.generated_tokens, delta.generated)
        content = finder.feed(delta.content)
        if delta.tool_calls:
            content, finder.held = content + finder.held, ""
        delta = replace(delta, content=content, tool_calls=() if finder.found else delta.tool_calls)
        accumulator.add(delta)
        if emit:
            emit(delta)
        if finder.found:
            raise _StopFoundError()

    try:
        reply = await answerer(request, scan)
    except _StopFoundError:
        cut.finish_reason, cut.extra["stopping_word"] = "stop", finder.found
        return accumulator.close()
    if emit and finder.held:
        emit(Delta(finder.held))
    return reply
