"""Keeping back a call that a reply has already made several times."""

import json
from collections import Counter
from collections.abc import Sequence

from warmslot.plugin import JSON

SENT_AT_ONCE = 3
"""Copies of a call that are never held back, and so all that a loop leaves."""
MAX_COPIES = 20


class RepeatedCalls:
    """Counts the copies of each call. A new call sets the counts back to 1, so tests may follow each of many edits.

    Some clients run a call as soon as it is whole. So further copies are held back until a new call, or the reply's
    own end, shows that they were no loop.
    """

    def __init__(self) -> None:
        self.is_loop = False
        self._copies: Counter[tuple[str, str]] = Counter()
        self._most_copies = 0
        self._held: list[JSON] = []
        self._index: int | None = None
        self._name = ""
        self._arguments = ""

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    @property
    def holds_copies(self) -> bool:
        """Whether a whole copy is held, and not only a call that could become one."""
        return self._most_copies > SENT_AT_ONCE

    def feed(self, pieces: Sequence[JSON]) -> list[JSON]:
        """Returns the pieces that may be sent now."""
        sent: list[JSON] = []
        for piece in pieces:
            may_be_surplus = self._most_copies >= SENT_AT_ONCE
            self._held.append(piece)
            is_whole = self._read(piece)
            if self.is_loop:
                break
            if not may_be_surplus or (is_whole and not self.holds_copies):
                sent += self.release()
        return sent

    def release(self) -> list[JSON]:
        held = self._held
        self._held = []
        return held

    def _read(self, piece: JSON) -> bool:
        """Returns whether the piece completes its call."""
        if piece["index"] != self._index:
            self._index = piece["index"]
            self._name = ""
            self._arguments = ""
        function = piece.get("function", {})
        added = function.get("arguments") or ""
        self._name += function.get("name") or ""
        self._arguments += added
        arguments = _canonical(self._arguments) if "}" in added else None
        if arguments:
            self._count((self._name, arguments))
        return bool(arguments)

    def _count(self, call: tuple[str, str]) -> None:
        if call not in self._copies:
            self._copies = Counter(self._copies.keys())
        self._copies[call] += 1
        self._most_copies = max(self._copies.values())
        self.is_loop = self._most_copies > MAX_COPIES


def _canonical(arguments: str) -> str | None:
    """None until the arguments are whole."""
    try:
        return json.dumps(json.loads(arguments), sort_keys=True)
    except (ValueError, RecursionError):
        return None
