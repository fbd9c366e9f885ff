"""Mooncake's trace against the store's retention rules and against plain LRU, with no servers and no files."""

import struct
from collections.abc import Callable
from pathlib import Path

import orjson

from benchmarks.tables import markdown
from warmslot.cache.catalog import RELATIVES
from warmslot.cache.snapshot import Snapshot
from warmslot.plugin import JSON
from warmslot.prefix.index import PrefixIndex
from warmslot.prefix.prefix import Prefix

ID = struct.Struct(">I")
Rank = Callable[[Snapshot, float], float]


def reused_share(requests: list[JSON], capacity: float, rank: Rank, *, supersedes: bool) -> float:
    """Every request is saved, as with far more conversations than slots. Sizes and tokens are in blocks."""
    index: PrefixIndex[Snapshot] = PrefixIndex()
    held: set[Snapshot] = set()
    size = reused = 0

    def discard(snapshot: Snapshot) -> None:
        nonlocal size
        held.remove(snapshot)
        index.put(snapshot, None)
        size -= snapshot.size

    for request in requests:
        ids, now = request["hash_ids"], request["timestamp"] / 1000
        # The last block is partly filled, so the next turn has another in its place.
        content = Prefix("", b"".join(map(ID.pack, ids)), len(ids), tail=ID.size * (len(ids) > 2))
        for shared, source in index.nearest(content, 1):
            reused += shared // ID.size
            source.used, source.returns = now, source.returns + 1
        if index.covering(content, exactly=False):
            continue
        new = Snapshot(content, model="", fingerprint="", size=len(ids), seconds=len(ids), used=now)
        for older in index.relatives(content, RELATIVES):
            if older.is_superseded_by(new) if supersedes else content.text.startswith(older.content.text):
                new.returns = max(new.returns, older.returns)
                discard(older)
        while size + new.size > capacity and held:
            discard(min(held, key=lambda snapshot: (rank(snapshot, now), snapshot.content.text)))
        held.add(new)
        index.put(new, content)
        size += new.size
    return reused / sum(len(request["hash_ids"]) for request in requests)


def report(traces: Path) -> str:
    requests = list(map(orjson.loads, next((traces / "mooncake").glob("*.jsonl")).read_bytes().splitlines()))
    working_set = len({block for request in requests for block in request["hash_ids"]})
    rows = []
    for part in (4, 16):
        lru = reused_share(requests, working_set / part, lambda snapshot, _: snapshot.used, supersedes=False)
        ours = reused_share(requests, working_set / part, Snapshot.value, supersedes=True)
        rows.append([f"1/{part}", f"{ours:.1%}", f"{lru:.1%}", f"{ours / lru:.2f}"])
    unbounded = 1 - working_set / sum(len(request["hash_ids"]) for request in requests)
    table = markdown(["Store, as a share of the distinct blocks", "Warmslot", "LRU", "Ratio"], rows)
    return f"Blocks reused; an unbounded cache reuses {unbounded:.1%}:\n\n{table}"
