"""Asking a server about a text's tokens, wherever it runs."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from warmslot.plugin import JSON
from warmslot.scheduler.media import TAG

Post: TypeAlias = Callable[[str, JSON], Awaitable[Any]]

COUNTED_CHARS_A_TOKEN = 16
"""Tokenizing takes 50 bytes of the server's memory a character, so a text far too long is only sampled."""


async def split_text(post: Post, text: str) -> list[bytes]:
    answer = await post("/tokenize", {"content": text, "with_pieces": True})
    pieces = (token["piece"] for token in answer["tokens"])
    return [piece.encode() if isinstance(piece, str) else bytes(piece) for piece in pieces]


async def count_text(post: Post, text: str, context: int) -> int:
    sample = text[: COUNTED_CHARS_A_TOKEN * context]
    # The server tokenizes the pieces between pictures one by one.
    pieces = TAG.split(sample)
    answer = await post("/tokenize", {"content": pieces if pieces[1:] else sample, "add_special": True})
    return len(answer["tokens"]) * max(len(text), 1) // max(len(sample), 1)
