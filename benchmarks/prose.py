"""Real prose, cut to a number of tokens."""

import random

from benchmarks.ruler import Ruler
from warmslot.bench.prose import paragraphs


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
