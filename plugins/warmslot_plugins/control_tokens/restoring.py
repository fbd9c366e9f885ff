"""Taking the marks out of a reply that copied escaped tokens."""

import re
from collections.abc import Iterable

from warmslot.plugin import Delta, Replacer


class Restorer(Replacer):
    """The mark itself goes wherever it stands. Spelled as `\\u2063`, it goes only after a token's first character."""

    keeps_raw = True
    decodes_arguments = False

    def __init__(self, mark: str, tokens: Iterable[str], written: list[str]) -> None:
        """`written` collects the reply as the model wrote it."""
        firsts = {token[0] for token in tokens}
        spellings = [*map(re.escape, firsts), *(rf"\\u(?i:{ord(first):04x})" for first in firsts)]
        # JSON inside JSON has more backslashes.
        super().__init__(rf"{mark}|(?<={'|'.join(spellings)})\\{{1,8}}u(?i:{ord(mark):04x})", "")
        self._written = written

    def __call__(self, delta: Delta) -> None:
        self._written.append(delta.reasoning + delta.content + delta.call_text)
        super().__call__(delta)
