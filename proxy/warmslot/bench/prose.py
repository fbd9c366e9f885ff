"""Real prose and code that need no download, from Python's own library."""

import importlib
import inspect
import itertools
import random
from collections.abc import Iterator
from pydoc_data.topics import topics

MIN_WORDS = 20
_MODULES = ("shlex", "netrc", "queue", "sched", "heapq", "textwrap")


def paragraphs() -> list[str]:
    """The language reference, each paragraph once, without the headings, tables and indented examples."""
    blocks = (block for topic in topics.values() for block in topic.split("\n\n"))
    running_text = (block.split() for block in blocks if block[:1].isalpha() and block.endswith("."))
    return sorted({" ".join(words) for words in running_text if len(words) >= MIN_WORDS})


class Texts:
    """Deals the same texts to every contender. No two start alike, so a cache gains only what a case intends."""

    def __init__(self, chars_per_token: float) -> None:
        self._chars_per_token = chars_per_token
        self._paragraphs = self._shuffled()
        self._modules = itertools.cycle(_MODULES)

    def prose(self, tokens: int) -> str:
        length = round(tokens * self._chars_per_token)
        text = next(self._paragraphs)
        while len(text) < length:
            text += "\n\n" + next(self._paragraphs)
        return text[:length].rpartition(" ")[0]

    def code(self, tokens: int) -> str:
        """Whole lines of a module, from its first class or function."""
        source = inspect.getsource(importlib.import_module(next(self._modules)))
        lines = itertools.dropwhile(lambda line: not line.startswith(("class ", "def ")), source.splitlines())
        return "\n".join(lines)[: round(tokens * self._chars_per_token)].rpartition("\n")[0]

    @staticmethod
    def _shuffled() -> Iterator[str]:
        deck = paragraphs()
        for seed in itertools.count():
            yield from random.Random(seed).sample(deck, len(deck))
