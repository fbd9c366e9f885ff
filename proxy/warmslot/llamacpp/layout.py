"""How a server's KV cache is divided between its slots."""

from dataclasses import dataclass
from typing import Self

from warmslot.config.schema import ModelConfig
from warmslot.llamacpp.flags import UserFlags

DEFAULT_SLOTS = 4


@dataclass(frozen=True)
class Layout:
    slots: int

    shared: bool
    """Whether all slots draw on one pool."""

    total: int | None
    """Tokens in all. None lets the server take the model's full context, or as much as fits."""

    slot_context: int | None = None
    """The server's own cap on a slot. With no `total`, it makes the KV cache that large for each slot."""

    @property
    def capacity(self) -> int | None:
        """Tokens in all, if the flags tell."""
        return self.total or (self.slot_context and self.slots * self.slot_context)

    @classmethod
    def of(cls, config: ModelConfig, flags: UserFlags) -> Self:
        return cls(*cls._divide(config, flags), flags.slot_context)

    @staticmethod
    def _divide(config: ModelConfig, flags: UserFlags) -> tuple[int, bool, int | None]:
        """Flags mean what they mean to a bare server, whose default is four slots on one pool."""
        slots = config.slots or flags.slots
        if config.shared_context:
            return slots or DEFAULT_SLOTS, True, config.shared_context
        if config.context and slots:
            return slots, bool(flags.unified), slots * config.context
        if config.context and flags.unified is False:
            return DEFAULT_SLOTS, False, DEFAULT_SLOTS * config.context
        divided = bool(flags.slots or (slots and flags.total_context))
        shared = not divided if flags.unified is None else flags.unified
        return slots or DEFAULT_SLOTS, shared, config.context or flags.total_context
