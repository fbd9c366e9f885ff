"""Putting what all sessions share first, among the messages that come before the first reply."""

import itertools
import re

from warmslot.plugin import SYSTEM_ROLES, has_media, text_of
from warmslot_plugins.volatile_text.clocks import CLOCK
from warmslot_plugins.volatile_text.history import Entry, History
from warmslot_plugins.volatile_text.workspace import Workspace

MAX_CHARS = 256 * 1024
"""No more of the opening is searched."""
MIN_JOINED_CHARS = 1024
"""A shorter instruction costs little where it is, and may be there to be read last."""

_BLOCK = re.compile(r"\s*<([\w:-]{1,40})(?: [^<>]*)?>.*?</\1>\s*", re.DOTALL)


class Opening:
    def __init__(self, history: History) -> None:
        self._history = history
        self._entries = list(itertools.takewhile(lambda entry: entry.role != "assistant", history.entries))
        self._questions = [entry for entry in self._entries if entry.role == "user"]
        self._late = list(filter(_is_long_instruction, self._entries[len(history.preamble) :]))
        self.workspace = Workspace.named_in("\n".join(text_of(entry.message) for entry in self._entries)[:MAX_CHARS])

    def join_instructions(self) -> int:
        """Long instructions that follow the first question go to the end of the system prompt. Returns how many."""
        end = len(self._history.preamble)
        others = [entry for entry in self._history.entries[end:] if entry not in self._late]
        self._history.entries[end:] = [*self._late, *others]
        return len(self._late)

    def merge_instructions(self) -> None:
        """Many templates take only one system message. Call this once the messages' values have been taken."""
        text = self._history.preamble_text() if self._late else ""
        if text:
            self._history.set_preamble(text)

    def sort_blocks(self) -> tuple[str, int]:
        """Of the blocks before the first question, those about the folder or the date go last.

        Returns the text of the others, and how many blocks moved.
        """
        if not (self.workspace and self._questions) or has_media(self._questions[0].message):
            return "", 0
        message = self._questions[0].message
        blocks, question = _split(text_of(message))
        varying = {block for block in blocks if any(self.workspace.mentions(block)) or CLOCK.search(block)}
        steady = [block for block in blocks if block not in varying]
        if steady:
            message["content"] = "".join([*sorted(blocks, key=varying.__contains__), question])
        return "".join(steady), sum(block in varying for block in blocks[: len(steady)])

    def before_question(self) -> str:
        """The last of the text that sessions in one folder share."""
        if not (self.workspace and self._questions):
            return ""
        *earlier, last = (text_of(entry.message) for entry in self._questions)
        return "".join(_split(last)[0] or earlier[-1:])


def _is_long_instruction(entry: Entry) -> bool:
    is_long = len(text_of(entry.message)) >= MIN_JOINED_CHARS
    return entry.role in SYSTEM_ROLES and is_long and not has_media(entry.message)


def _split(text: str) -> tuple[list[str], str]:
    """The tagged blocks that open a text, and the rest."""
    blocks = []
    end = 0
    while found := _BLOCK.match(text, end, MAX_CHARS):
        blocks.append(found[0])
        end = found.end()
    return blocks, text[end:]
