"""Which snapshots are worth their bytes. No I/O, and time is an argument."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from warmslot.cache.snapshot import Snapshot
from warmslot.shares import Shares


def eviction_order(snapshots: Sequence[Snapshot], now: float) -> Iterator[Snapshot]:
    """The stale ones, and then the least valuable: of the account that holds most, if any holds much.

    Within an account, the same goes for its scopes. So a client gains no room by narrowing its scope.
    """
    yield from sorted((one for one in snapshots if one.is_stale), key=lambda one: one.used)
    fresh = sorted((one for one in snapshots if not one.is_stale), key=lambda one: (one.value(now), one.used))
    yield from _largest_first(fresh, _account, lambda own: _largest_first(own, _owner, iter))


def _largest_first(
    snapshots: list[Snapshot],
    holder_of: Callable[[Snapshot], str],
    order: Callable[[list[Snapshot]], Iterator[Snapshot]],
) -> Iterator[Snapshot]:
    """For as long as any holder is large, the largest gives up its next one in `order`. The rest follow as they are."""
    shares = Shares(sum(one.size for one in snapshots))
    held: defaultdict[str, list[Snapshot]] = defaultdict(list)
    for snapshot in snapshots:
        shares.add(holder_of(snapshot), snapshot.size)
        held[holder_of(snapshot)].append(snapshot)
    queues = {holder: order(own) for holder, own in held.items()}
    rest = dict.fromkeys(snapshots)
    while (holder := shares.largest()) is not None:
        snapshot = next(queues[holder])
        shares.add(holder, -snapshot.size)
        del rest[snapshot]
        yield snapshot
    yield from rest


def _account(snapshot: Snapshot) -> str:
    return snapshot.content.account or snapshot.content.owner


def _owner(snapshot: Snapshot) -> str:
    return snapshot.content.owner
