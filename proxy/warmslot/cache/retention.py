"""Which snapshots are worth their bytes. No I/O, and time is an argument."""

import enum
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from warmslot.scheduler.state import Snapshot
from warmslot.shares import Shares

TYPICAL_PAUSE_SECONDS = 120


class Tier(enum.IntEnum):
    MEMORY = 0
    DISK = 1


@dataclass(slots=True, eq=False, kw_only=True)
class StoredSnapshot(Snapshot):
    model: str
    fingerprint: str
    size: int

    seconds: float
    """What evaluating its tokens would take."""

    used: float
    """On the monotonic clock."""

    returns: int = 0
    """How often it, or an earlier snapshot of its conversation, has been restored."""

    crashes: int = 0
    """How often a server has been lost while it was to restore this."""

    is_branch: bool = False
    """It ends where prompts part, and so is of use to more than the conversation that it was taken from."""

    is_stale: bool = False
    """Its conversation has gone on in a slot, so it is of use only if that slot is lost."""

    tier: Tier = Tier.MEMORY
    checksum: str = ""

    def value(self, now: float) -> float:
        """The seconds that each of its bytes is expected to save, up to a factor.

        The chance of a return grows with earlier returns, and falls with the length of the silence.
        """
        chance = (1 + self.returns) / (3 + self.returns) / (TYPICAL_PAUSE_SECONDS + now - self.used)
        return 0.0 if self.is_stale else chance * self.seconds / max(self.size, 1)

    def is_superseded_by(self, later: "StoredSnapshot") -> bool:
        if self.is_branch != later.is_branch or not later.content.continues(self.content):
            return False
        # A branch point that several conversations share has no key.
        key = self.content.conversation_key
        return not self.is_branch or (bool(key) and key == later.content.conversation_key)


def eviction_order(snapshots: Sequence[StoredSnapshot], now: float) -> Iterator[StoredSnapshot]:
    """The stale ones, and then the least valuable: of the scope that holds most, if any holds much."""
    yield from sorted((one for one in snapshots if one.is_stale), key=lambda one: one.used)
    rest = dict.fromkeys(
        sorted((one for one in snapshots if not one.is_stale), key=lambda one: (one.value(now), one.used))
    )
    shares = Shares(sum(one.size for one in rest))
    owned: defaultdict[str, list[StoredSnapshot]] = defaultdict(list)
    for snapshot in reversed(rest):
        shares.add(snapshot.content.owner, snapshot.size)
        owned[snapshot.content.owner].append(snapshot)
    while (owner := shares.largest()) is not None:
        snapshot = owned[owner].pop()
        shares.add(owner, -snapshot.size)
        del rest[snapshot]
        yield snapshot
    yield from rest
