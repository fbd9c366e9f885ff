"""Asking a server about a text's tokens, wherever it runs."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from warmslot.plugin import JSON
from warmslot.slots.media import TAG
from warmslot.slots.padding import FULL_BATCH
from warmslot.slots.prefix import Content

Post: TypeAlias = Callable[[str, JSON], Awaitable[Any]]

COUNTED_CHARS_A_TOKEN = 16
"""Tokenizing takes 50 bytes of the server's memory a character, so a text far too long is only sampled."""
JOIN_TOKENS = 2
"""The tokens beside a join may split anew."""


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


async def count_unevaluated(post: Post, text: str, content: Content, held: Content | None) -> int:
    """The fewest tokens of a prompt that a slot can lack. It is exact where the prompt extends what is held."""

    async def count(part: str, *, is_whole: bool) -> int:
        return len((await post("/tokenize", {"content": part, "add_special": is_whole}))["tokens"])

    if not held or not (shared := held.shared_with(content)):
        return await count(text, is_whole=True)
    least = max(await count(content.text[shared:].decode(errors="ignore"), is_whole=False) - JOIN_TOKENS, 0)
    return max(least, await count(text, is_whole=True) - held.tokens) if least <= FULL_BATCH else least
