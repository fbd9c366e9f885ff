"""Deleting the snapshots and slots that hold a text."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from warmslot.cache.store import SnapshotStore
from warmslot.models.loader import ModelLoader
from warmslot.plugin import SYSTEM_ROLES, Message, reasoning_of, text_of
from warmslot.prefix.prefix import Prefix

SEARCHED_CHARS = 4096
MARK_CHARS = 48
DISTINCTIVE_BYTES = 24
"""A shorter mark may well be in an unrelated conversation."""

_PLAIN_RUN = re.compile(r"\w[\w ]*\w|\w")
"""No template trims, quotes or escapes any part of such a run."""


async def forget(store: SnapshotStore, loader: ModelLoader, scope: str, messages: Sequence[Message]) -> None:
    """Delete the scope's cached states, of any model, that hold these messages or lead up to them."""
    marks = Marks.of(scope, messages)
    holders = [snapshot.content for snapshot in await store.select(marks.are_in)]
    backends = await loader.backends()
    for backend in backends:
        holders += filter(marks.are_in, backend.held())

    def is_deleted(content: Prefix) -> bool:
        return marks.are_in(content) or any(holder.has_history_of(content) for holder in holders)

    for backend in backends:
        backend.eraser.forget(is_deleted)
    await store.forget(is_deleted)
    if store.shared:
        await store.shared.forget_texts(scope, holders, is_deleted)


@dataclass(frozen=True)
class Marks:
    """Pieces of an exchange's text, by which a prompt that holds the exchange is known.

    The prompt itself can't be made again: its model may be unloaded, or have another template and other plugins by now.
    """

    owner: str
    asked: frozenset[bytes]
    distinctive: frozenset[bytes]

    @classmethod
    def of(cls, owner: str, messages: Sequence[Message]) -> Self:
        """System prompts are left out, as all of a client's conversations have the same."""
        asked: set[bytes] = set()
        answered: set[bytes] = set()
        for message in messages:
            if message["role"] == "assistant":
                answered.update(_marks_of(message))
            elif message["role"] not in SYSTEM_ROLES:
                asked.update(_marks_of(message))
        distinctive = (mark for mark in asked | answered if len(mark) >= DISTINCTIVE_BYTES)
        return cls(owner, frozenset(asked), frozenset(distinctive))

    def are_in(self, content: Prefix) -> bool:
        """In doubt they are: a question with no text matches all that its owner has cached."""
        if content.owner != self.owner:
            return False
        if any(mark in content.text for mark in self.distinctive):
            return True
        return all(mark in content.text for mark in self.asked)


def _marks_of(message: Message) -> Iterator[bytes]:
    """From both ends of each text, as a plugin may have cut or changed one of them."""
    for text in (text_of(message), reasoning_of(message)):
        if first := _PLAIN_RUN.findall(text[:SEARCHED_CHARS]):
            yield max(first, key=len)[:MARK_CHARS].encode()
        if last := _PLAIN_RUN.findall(text[-SEARCHED_CHARS:]):
            yield max(last, key=len)[-MARK_CHARS:].encode()
