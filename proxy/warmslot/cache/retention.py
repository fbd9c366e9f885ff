"""Which snapshots are worth their bytes. No I/O, and time is an argument."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from warmslot.cache.snapshot import Snapshot
from warmslot.shares import Shares


def eviction_order(snapshots: Sequence[Snapshot], now: float) -> Iterator[Snapshot]:
    """The stale ones, and then the least valuable: of the scope that holds most, if any holds much."""
    yield from sorted((one for one in snapshots if one.is_stale), key=lambda one: one.used)
    rest = dict.fromkeys(
        sorted((one for one in snapshots if not one.is_stale), key=lambda one: (one.value(now), one.used))
    )
    shares = Shares(sum(one.size for one in rest))
    owned: defaultdict[str, list[Snapshot]] = defaultdict(list)
    for snapshot in reversed(rest):
        shares.add(snapshot.content.owner, snapshot.size)
        owned[snapshot.content.owner].append(snapshot)
    while (owner := shares.largest()) is not None:
        snapshot = owned[owner].pop()
        shares.add(owner, -snapshot.size)
        del rest[snapshot]
        yield snapshot
    yield from rest
