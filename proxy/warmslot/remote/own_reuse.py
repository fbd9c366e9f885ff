"""Hiding what a bare server elsewhere has reused. It knows no scopes, so its counts tell of other people's prompts.

A scope is told instead what its own earlier prompts would have allowed. That is not capped by the server's count: the
cap would show whether somebody else's copy had outlived the scope's own.
"""

from dataclasses import dataclass, replace

from warmslot.llamacpp.views import Progress
from warmslot.pipeline.accumulator import held_text
from warmslot.plugin import JSON, Reply
from warmslot.prefix.prefix import Point, Prefix, Selector
from warmslot.prefix.recent import RecentTexts

RELATIVES = 4
_OVERHEAD_BYTES = 512


@dataclass(frozen=True, slots=True, eq=False)
class _Turn:
    content: Prefix
    """The prompt and the reply."""

    prompt: Point

    def reusable_for(self, wanted: Prefix) -> int:
        """A lower bound that needs no tokenizer, as no token is shorter than a byte."""
        shared = self.content.shared_with(wanted)
        counted = [self.prompt, Point(len(self.content.text), self.content.tokens)]
        counted.append(Point(len(wanted.text), wanted.tokens))
        return max(point.tokens - (point.length - shared) for point in counted if point.length >= shared)


class OwnReuse:
    """The latest turns of each scope."""

    def __init__(self) -> None:
        self._recent = RecentTexts[_Turn]()

    def tokens(self, prompt: Prefix) -> int:
        """How many of the prompt's tokens its scope could have had. The last one is always evaluated."""
        bounds = [turn.reusable_for(prompt) for turn in self._recent.index.relatives(prompt, RELATIVES)]
        return max(min(max(bounds, default=0), prompt.tokens - 1), 0)

    def add(self, prompt: Prefix, reply: Reply) -> None:
        prompt = replace(prompt, tokens=reply.prompt_tokens)
        content = prompt.extended(held_text(reply).encode(), max(reply.generated_tokens - 1, 0))
        turn = _Turn(content, Point(len(prompt.text), prompt.tokens))
        self._recent.add(turn, content, overhead=_OVERHEAD_BYTES)

    def forget(self, which: Selector) -> None:
        self._recent.forget(which)


class CountMask:
    """Rewrites the events of one reply."""

    def __init__(self, history: OwnReuse, prompt: Prefix, *, may_reuse: bool) -> None:
        self._history = history
        self._prompt = prompt
        self._cached: int | None = None if may_reuse else 0
        self._has_started = False

    def apply(self, event: JSON) -> bool:
        """Returns whether the event may be passed on. The number of batches would tell of reuse too."""
        if progress := Progress.of(event.get("prompt_progress")):
            if self._has_started and not progress.is_done:
                return False
            self._has_started = True
            own = self._own(progress.total)
            event["prompt_progress"] = (own if progress.is_done else replace(own, processed=own.cached)).fields()
        if counts := Progress.of_timings(event.get("timings")):
            # Its drafts may come from other people's text too.
            replying = {name: value for name, value in event["timings"].items() if name.startswith("predicted")}
            event["timings"] = self._own(counts.total).timings() | replying
        if "id_slot" in event:
            event["id_slot"] = -1  # It chooses the slot whose text is most alike.
        if verbose := event.get("__verbose"):
            self.apply(verbose)
        return True

    def _own(self, total: int) -> Progress:
        if self._cached is None:
            self._cached = self._history.tokens(replace(self._prompt, tokens=total))
        return Progress(total, self._cached, total)
