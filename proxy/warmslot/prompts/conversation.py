"""Telling a conversation's turns from strangers', with no conversation id.

This identity is a guess, and affects only speed: the order of turns, their worker, and which cached states to keep.
Text that is remembered for a prompt needs a proof, which is the job of `ConversationMemory`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import xxhash

from warmslot.plugin import Message, Request, text_of
from warmslot.prefix.media import TAG
from warmslot.prompts.media import Media

OPENING_CHARS = 256
DOCUMENT_CHARS = 8192


@dataclass(frozen=True, slots=True)
class Conversation:
    """Three links of a request's `digests`: up to its first question, up to the one before last, and up to the last."""

    scope: str
    first: str
    previous: str
    current: str

    is_opening: bool
    """Whether it is a chat that has had no reply yet."""

    document: str = ""
    """For a long first question: a digest of at least half of it, which another question on the same text shares."""

    @classmethod
    def of(cls, request: Request) -> Self:
        chain = list(digests(request, _raw_prompt(request)))
        previous = chain[-2] if len(chain) > 1 else chain[0]
        has_reply = any(message["role"] == "assistant" for message in request.messages[:-1])
        is_opening = request.kind == "chat" and not has_reply
        return cls(request.scope, chain[0], previous, chain[-1], is_opening, _document_of(request))

    def follows(self, earlier: "Conversation") -> bool:
        """Whether it asks the next question, or goes on with the same one, as an agent does."""
        return self.scope == earlier.scope and earlier.current in (self.previous, self.current)


def digests(request: Request, prompt: str) -> Iterator[str]:
    """A chain over the user's messages alone, as clients change system prompts and replies from turn to turn.

    Where there are none, the start of `prompt` stands in. Snapshots are stored with the first digest.
    """
    questions = [message for message in request.messages if message["role"] == "user"]
    names = map(_name_of, questions) if questions else [_opening_of(prompt)]
    chain = xxhash.xxh3_64()
    for name in names:
        chain.update(name.encode())
        yield chain.hexdigest()
        chain.update(b"\0")


def _document_of(request: Request) -> str:
    text = next((text_of(message) for message in request.messages if message["role"] == "user"), "")
    if len(text) < DOCUMENT_CHARS:
        return ""
    power_of_two = 1 << (len(text).bit_length() - 1)
    return xxhash.xxh3_64_hexdigest(text[:power_of_two].encode())


def _name_of(question: Message) -> str:
    """Many ask the same of different images, so an image tells more than the text."""
    tags = Media.of({"messages": [question]}).tags if isinstance(question.get("content"), list) else []
    return tags[0] if tags else text_of(question)


def _opening_of(prompt: str) -> str:
    image = TAG.search(prompt, endpos=2 * OPENING_CHARS)
    return image[0] if image and image.start() < OPENING_CHARS else prompt[:OPENING_CHARS]


def _raw_prompt(request: Request) -> str:
    match request.body.get("prompt"):
        case str(text) | {"prompt_string": str(text)}:
            return text
        case list(tokens):
            return str(tokens[:OPENING_CHARS])
    return ""
