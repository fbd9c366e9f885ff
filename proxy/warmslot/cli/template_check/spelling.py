"""Guesses at what a model writes, from how its template shows the same reply afterwards."""

import re
from collections.abc import Iterator

from warmslot.cli.template_check.scenarios import Line
from warmslot.text import common_length

_MARKER = re.compile(r"<[^<>\s]+>|\[[A-Z_/]+\]")
_PIECE = re.compile(rf"{_MARKER.pattern}|\w+|.", re.DOTALL)


def spellings(line: Line, after: str, whole: str, unreasoned: str) -> Iterator[str]:
    """Likeliest first. `after` is the prompt's end, and the others are the same stretch with the reply in place."""
    if line.reasoning in whole:
        yield from _unclosed(line, _beyond(after, whole))
    # The model reasons, or closes a block that the prompt opened, though the template never shows it.
    for rest in _unclosed(line, _beyond(after, unreasoned)):
        yield f"{line.reasoning}\n</think>\n\n{rest}"
        yield f"<think>\n{line.reasoning}\n</think>\n\n{rest}"


def _beyond(after: str, turn: str) -> str:
    """What the turn has that the prompt has not, from the start of a word or marker."""
    shared = common_length(after, turn)
    return turn[max((piece.end() for piece in _PIECE.finditer(turn) if piece.end() <= shared), default=0) :]


def _unclosed(line: Line, turn: str) -> Iterator[str]:
    """The turn without its end marker, in place of which the model gives an end token."""
    if (last := turn.rfind(line.last_words)) < 0:
        return
    if not line.cities:
        # A template may trim what the model would not.
        yield turn[:last].removesuffix(line.content.partition(line.last_words)[0]) + line.content
        return
    # Only the parser can tell a call's closing markup from the turn's.
    markers = list(_MARKER.finditer(turn, last))[::-1]
    ends = [*(marker.start() for marker in markers), len(turn), *(marker.end() for marker in markers)]
    yield from (turn[:end].rstrip() for end in ends)
