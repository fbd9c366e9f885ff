"""Telling a message's changing text from its steady text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from warmslot.plugin import JSON, Message, text_of
from warmslot_plugins.volatile_text.clocks import CLOCK

INSTRUCTING = ("system", "developer")
BLANK = "\ufffc"
_LABEL_CHARS = 32


@dataclass(frozen=True, slots=True)
class Reading:
    steady: str
    """The text with its tagged blocks taken out, and a blank for each other changing value."""

    values: list[str]
    """Each blank's value, with the few words before it that say what it is."""

    blocks: list[str]


class Scanner:
    def __init__(self, *, clocks: bool, patterns: Sequence[re.Pattern[str]], tags: Sequence[str]) -> None:
        self._patterns = list(patterns)
        # A date that a user typed is the user's to edit.
        self._instruction_patterns = [*patterns, CLOCK] if clocks else self._patterns
        # A block can't hold its own opening tag, so that unclosed tags cost one pass and not one each.
        blocks = [rf"<{tag}(?: [^<>]*)?>(?:(?!<{tag}[ >]).)*?</{tag}>" for tag in map(re.escape, tags)]
        self._block = re.compile(f"({'|'.join(blocks)})", re.DOTALL) if blocks else None

    @property
    def is_idle(self) -> bool:
        return not (self._instruction_patterns or self._block)

    def read(self, message: Message) -> Reading:
        text = text_of(message)
        if message["role"] == "assistant":
            return Reading(text, [], [])
        pieces = self._block.split(text) if self._block else [text]
        steady = "".join(piece.rstrip() for piece in pieces[::2]).strip()
        values: list[str] = []

        def blank(match: re.Match[str]) -> str:
            before = match.string[max(match.start() - _LABEL_CHARS, 0) : match.start()]
            values.append(_label(before.rpartition("\n")[2]) + match[0])
            return BLANK if match[0] else ""

        for pattern in self._instruction_patterns if message["role"] in INSTRUCTING else self._patterns:
            steady = pattern.sub(blank, steady)
        return Reading(steady, values, pieces[1::2])


def _label(line: str) -> str:
    clause = re.split(f"[.!?] |{BLANK}", line)[-1]
    words = clause.split()[-3:]
    return " ".join(words) + " " * (bool(words) and clause.endswith(" "))


def media_of(message: Message) -> list[JSON]:
    content = message.get("content")
    return [part for part in content if part["type"] != "text"] if isinstance(content, list) else []


def with_text(message: Message, text: str) -> Message:
    media = media_of(message)
    return message | {"content": [{"type": "text", "text": text}, *media] if media else text}
