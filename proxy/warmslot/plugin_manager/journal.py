"""What plugins store for one request: held back until it is accepted, and listed so that it can be erased later."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

_current: ContextVar["Journal | None"] = ContextVar("journal", default=None)


class Place(NamedTuple):
    """Where a value is, within a scope."""

    model: str
    plugin: str
    key: str


@dataclass(eq=False)
class Journal:
    scope: str

    places: set[Place] = field(default_factory=set)
    """The values that were written or found."""

    is_holding: bool = False
    """Whether writes are held back, until the journal is given to `Database.release`."""

    is_open: bool = False

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        token = _current.set(self)
        self.is_open = True
        try:
            yield
        finally:
            self.is_open = False  # A task that was started in the block keeps the context, and may outlive it.
            _current.reset(token)


def journal_of(scope: str) -> Journal | None:
    journal = _current.get()
    return journal if journal and journal.is_open and journal.scope == scope else None
