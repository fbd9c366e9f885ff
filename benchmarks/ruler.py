"""The least that any server could have done, measured on a bare server that takes no part in the contest."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

from benchmarks.rig import Rig
from benchmarks.support import serving
from warmslot.plugin import JSON, Message

_REPLY = "\ue000"  # A private-use character, which no prose holds.


class Ruler:
    def __init__(self, server: serving.Endpoint) -> None:
        self._server = server

    @classmethod
    @contextlib.contextmanager
    def open(cls, rig: Rig, folder: Path) -> Iterator[Self]:
        with serving.Bare(folder, rig.model.weights(), "--ctx-size", 256, *rig.args) as server:
            yield cls(server)

    def tokens(self, text: str) -> list[int]:
        return list(self._server.ok("/tokenize", {"content": text})["tokens"])

    def text(self, tokens: Sequence[int]) -> str:
        return str(self._server.ok("/detokenize", {"tokens": tokens})["content"])

    def render(self, body: JSON) -> str:
        return str(self._server.ok("/apply-template", body)["prompt"])

    def floor(self, new: Sequence[Message], *, after_cut: bool) -> int:
        """The tokens of all that the template writes after a reply, when `new` messages follow it.

        A reply's last token is sampled but not evaluated. That is the end marker, unless the reply was cut.
        """
        messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _REPLY}, *new]
        _, tail = self.render({"messages": messages}).split(_REPLY)
        return len(self.tokens(tail)) + after_cut

    def distinct(self, bodies: Iterable[JSON]) -> int:
        return distinct_tokens(self.tokens(self.render(body)) for body in bodies)


def distinct_tokens(prompts: Iterable[list[int]]) -> int:
    """The size of the prompts' prefix tree. In sorted order, each shares most with the one before it."""
    return sum(len(prompt) - _shared(before, prompt) for before, prompt in itertools.pairwise([[], *sorted(prompts)]))


def _shared(a: list[int], b: list[int]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
