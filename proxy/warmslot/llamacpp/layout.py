"""How a server's KV cache is divided between its slots."""

from dataclasses import dataclass, replace
from typing import Self

from warmslot.llamacpp.flags import UserFlags

DEFAULT_SLOTS = 4


@dataclass(frozen=True)
class Layout:
    slots: int

    unified: bool
    """Whether all slots draw on one KV cache."""

    total: int | None
    """Tokens in all. None lets the server take the model's full context, or as much as fits."""

    slot_context: int | None = None
    """The server's own cap on a slot. With no `total`, it makes the KV cache that large for each slot."""

    @property
    def capacity(self) -> int | None:
        """Tokens in all, if the flags tell."""
        return self.total or (self.slot_context and self.slots * self.slot_context)

    @property
    def streams(self) -> int:
        """How many KV caches there are."""
        return 1 if self.unified else self.slots

    def with_context(self, tokens: int) -> Self:
        """With room for a conversation of this length."""
        return replace(self, total=tokens * self.streams)


def layout_of(flags: UserFlags, slots: int | None, context: int | None, shared_context: int | None) -> Layout:
    """Flags mean what they mean to a bare server, whose default is four slots on a unified KV cache."""
    slots = slots or flags.slots
    total = shared_context
    if shared_context:
        unified = True
    elif context and (slots or flags.unified is False):
        unified = bool(flags.unified)
        total = (slots or DEFAULT_SLOTS) * context
    else:
        divided = bool(flags.slots or (slots and flags.total_context))
        unified = not divided if flags.unified is None else flags.unified
        total = context or flags.total_context
    return Layout(slots or DEFAULT_SLOTS, unified, total, flags.slot_context)
