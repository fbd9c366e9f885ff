"""Finding the snapshots that a prompt can start from. No I/O."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

from warmslot.cache.snapshot import Snapshot
from warmslot.llamacpp.capabilities import Resume
from warmslot.prefix.index import PrefixIndex
from warmslot.prefix.prefix import Point, Prefix

NEIGHBOURS = 3
RELATIVES = 8


class Match(NamedTuple):
    snapshot: Snapshot

    start: Point
    """Where the prompt would resume."""

    fetch_seconds: float
    """What it takes to have a file that a server can restore. The restore itself comes on top."""


class Catalog:
    """The snapshots of one fingerprint, by their text. It is all that the scheduler sees of the store."""

    def __init__(
        self,
        fetch_seconds: Callable[[Snapshot], float] = lambda snapshot: 0.0,
        spare_memory: Callable[[], float] = lambda: math.inf,
    ) -> None:
        self.spare_memory = spare_memory
        self._fetch_seconds = fetch_seconds
        self._index = PrefixIndex[Snapshot]()
        self._most_tokens = math.inf

    def within(self, tokens: float) -> Self:
        """A live view for slots of this context, whose server would refuse a longer snapshot."""
        view = copy.copy(self)
        view._most_tokens = tokens
        return view

    def __reversed__(self) -> Iterator[Snapshot]:
        """The newest first."""
        return reversed(self._index)

    def put(self, snapshot: Snapshot) -> None:
        """Call it again when the snapshot's text has changed."""
        self._index.put(snapshot, snapshot.content)

    def remove(self, snapshot: Snapshot) -> None:
        self._index.put(snapshot, None)

    def match(self, wanted: Prefix, resume: Resume) -> list[Match]:
        """The snapshots that start most like `wanted`, the one that saves most first."""
        matches = [
            Match(snapshot, snapshot.content.reusable_for(wanted, resume), self._fetch_seconds(snapshot))
            for snapshot in self._index.relatives(wanted, NEIGHBOURS)
            if self._fits(snapshot)
        ]
        return sorted(matches, key=lambda match: (-match.start.length, match.fetch_seconds))

    def nearest(self, wanted: Prefix, count: int) -> list[tuple[int, Prefix]]:
        """The texts that share most with `wanted`, each with that many bytes, whether or not they resume there."""
        return [(shared, snapshot.content) for shared, snapshot in self._index.nearest(wanted, count)]

    def covering(self, content: Prefix, *, exactly: bool) -> Snapshot | None:
        """A snapshot whose text is `content`'s, or, unless `exactly`, starts with it."""
        found = self._index.covering(content, exactly=exactly)
        if found and not self._fits(found):
            return None if exactly else self.covering(content, exactly=True)
        return found

    def superseded_by(self, later: Snapshot) -> list[Snapshot]:
        relatives = self._index.relatives(later.content, RELATIVES)
        return [older for older in relatives if older is not later and older.is_superseded_by(later)]

    def _fits(self, snapshot: Snapshot) -> bool:
        return snapshot.content.tokens <= self._most_tokens
