"""Telling at first sight which text is about the folder that an agent works in.

Comparing prompts finds the same text, but only once a second folder has been evaluated in full.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

FOLDER_DEPTH = 3
"""A prompt may also name a parent, such as the repository's root, so only this much of the path is sought."""

_FOLDER = re.compile(
    r"\b(?:cwd|work(?:ing|space) [\w ]{0,20}?(?:directory|folder|root))[ :=>(`'\"*]{1,4}"
    r"((?:\w:)?[/\\][^\W_][^\s<>]{0,300})",
    re.IGNORECASE,
)
_COMMIT = r".{0,8}\b[0-9a-f]{7,40} .*\n"
_GIT_STATUS = rf"[Cc]urrent branch:.*\n(?:(?:.*\n){{0,200}}?(?:{_COMMIT})+)?"


@dataclass(frozen=True, slots=True)
class Workspace:
    _mention: re.Pattern[str]

    @classmethod
    def named_in(cls, text: str) -> Self | None:
        found = _FOLDER.search(text)
        if not found:
            return None
        names = re.findall(r"[^/\\]+", found[1])[:FOLDER_DEPTH]
        # Agents also spell a path with dashes, as the name of their own folder for it.
        path = r"[\W_]+".join(re.findall(r"[^\W_]+", " ".join(names)))
        start = "" if found[1][0].isalpha() else r"[/\\-]"
        return cls(re.compile(rf"(?<![\w.]){start}{path}\b|{_GIT_STATUS}"))

    def mentions(self, text: str) -> Iterator[range]:
        """Where the text gives the folder's path, or the state of its repository."""
        return (range(*found.span()) for found in self._mention.finditer(text))
