"""The stand-in model's tokens, which are words, marks and tags, and its embeddings, which count words."""

import math
import re
import zlib

DIMENSIONS = 256
MEDIA_TOKENS = 64
_PLAIN = r" ?\w+|."
_CONTROL = r"<\|\w+\|>|</s>"
_MEDIA = r"<__media[^<>\s]*__>"
_TAG = re.compile(r"<[^<>\s'\"{}]+>|\[/?[A-Z_]{2,}\]")


class Tokenizer:
    """Each tag of the template is one token. Those of the form `<|name|>`, and `</s>`, are control tokens."""

    def __init__(self, template: str) -> None:
        tags = [re.escape(tag) for tag in sorted(set(_TAG.findall(template))) if not re.fullmatch(_CONTROL, tag)]
        self._plain = re.compile("|".join([_MEDIA, *tags, _PLAIN]), re.DOTALL)
        self._special = re.compile(f"{_CONTROL}|{self._plain.pattern}", re.DOTALL)
        self._pieces: dict[int, str] = {}

    def split(self, prompt: str | list[str | int], *, special: bool = True) -> list[str]:
        """A prompt may mix texts with token ids."""
        if isinstance(prompt, str):
            found = (self._special if special else self._plain).findall(prompt)
            return [piece for one in found for piece in _widened(one)]
        pieces: list[str] = []
        for part in prompt:
            pieces += self.split(part, special=special) if isinstance(part, str) else [self.piece_of(part)]
        return pieces

    def id_of(self, piece: str) -> int:
        number = zlib.crc32(piece.encode()) >> 1
        self._pieces[number] = piece
        return number

    def piece_of(self, number: int) -> str:
        return self._pieces.get(number, f" {number}")


def _widened(piece: str) -> list[str]:
    """An image or a sound takes many tokens, of which only the first has a text."""
    return [piece, *[""] * (MEDIA_TOKENS - 1)] if piece.startswith("<__media") else [piece]


def embedding_of(text: str) -> list[float]:
    """Of unit length. Texts are as near as the words that they share."""
    vector = [0.0] * DIMENSIONS
    for word in re.findall(r"\w+", text.lower()) or [""]:
        vector[zlib.crc32(word.encode()) % DIMENSIONS] += 1
    length = math.hypot(*vector)
    return [value / length for value in vector]
