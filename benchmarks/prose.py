"""Real prose that needs no download: the language reference that comes with Python."""

import random
from pydoc_data.topics import topics

from benchmarks.ruler import Ruler

MIN_WORDS = 20


def paragraphs() -> list[str]:
    """Each once, without the headings, tables and indented examples."""
    blocks = (block for topic in topics.values() for block in topic.split("\n\n"))
    running_text = (block.split() for block in blocks if block[:1].isalpha() and block.endswith("."))
    return sorted({" ".join(words) for words in running_text if len(words) >= MIN_WORDS})


class Prose:
    """Passages of an exact length. No paragraph is dealt twice."""

    def __init__(self, ruler: Ruler, seed: int) -> None:
        self._ruler = ruler
        self._deck = paragraphs()
        random.Random(seed).shuffle(self._deck)

    def passage(self, length: int) -> str:
        text = self._deck.pop()
        while len(tokens := self._ruler.tokens(text)) < length:
            text += "\n\n" + self._deck.pop()
        return self._ruler.text(tokens[:length]).strip()
