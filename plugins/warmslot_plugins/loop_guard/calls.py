"""Keeping back a call that a reply has already made several times."""

import json
from collections import Counter
from collections.abc import Sequence

from warmslot.plugin import JSON

MAX_COPIES = 3


class RepeatedCalls:
    """Counts the copies of each call. A new call sets the counts back to 1, so tests may follow each of many edits.

    Some clients run a call as soon as it is whole. Once a copy could be one too many, calls are therefore
    held back until they are known.
    """

    def __init__(self) -> None:
        self.is_cut = False
        self._copies: Counter[tuple[str, str]] = Counter()
        self._held: list[JSON] = []
        self._index: int | None = None
        self._name = self._arguments = ""

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def feed(self, pieces: Sequence[JSON]) -> list[JSON]:
        """Returns the pieces that may be sent now."""
        sent: list[JSON] = []
        for piece in pieces:
            if piece["index"] != self._index:
                sent += self.release()
                self._index, self._name, self._arguments = piece["index"], "", ""
            function = piece.get("function", {})
            self._name += function.get("name") or ""
            self._arguments += function.get("arguments") or ""
            (self._held if MAX_COPIES in self._copies.values() else sent).append(piece)
            if "}" in (function.get("arguments") or "") and (arguments := _canonical(self._arguments)):
                self._count((self._name, arguments))
                if self.is_cut:
                    break
                sent += self.release()
        return sent

    def release(self) -> list[JSON]:
        held, self._held = self._held, []
        return held

    def _count(self, call: tuple[str, str]) -> None:
        if call not in self._copies:
            self._copies = Counter(self._copies.keys())
        self._copies[call] += 1
        self.is_cut = self._copies[call] > MAX_COPIES


def _canonical(arguments: str) -> str | None:
    """None until the arguments are whole."""
    try:
        return json.dumps(json.loads(arguments), sort_keys=True)
    except (ValueError, RecursionError):
        return None
