"""Finding stop strings in an answer. llama-server would look in the reasoning too, and not say which one it met."""

from collections.abc import Sequence


class StopFinder:
    """Passes text on, but for an end that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self.held = ""
        self.exempt = 0
        """Characters to pass on unread: an echoed assistant prefill is not the model's text."""
        self._stops = list(filter(None, stops))
        self._initials = {stop[0] for stop in self._stops}
        self._longest = max(map(len, stops), default=0)

    def feed(self, piece: str, *, is_last: bool = False) -> str:
        if self.exempt and piece:
            echo = piece[: self.exempt]
            piece = piece[self.exempt :]
            self.exempt = 0
            return echo + self.feed(piece, is_last=is_last)
        text = self.held + piece
        self.held = ""
        if self._initials.isdisjoint(text):
            return text
        # The stop that ends first wins, so that the split into pieces makes no difference.
        if matches := [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            _, at, self.found = min(matches)
            return text[:at]
        if is_last:
            return text
        for at in range(max(len(text) - self._longest + 1, 0), len(text)):
            if text[at] in self._initials and any(stop.startswith(text[at:]) for stop in self._stops):
                self.held = text[at:]
                return text[:at]
        return text
