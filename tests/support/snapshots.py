"""Using a snapshot store as a server would, and checking its books."""

import io
import time
from collections import Counter

from warmslot.cache.fetcher import UnavailableError
from warmslot.cache.snapshot import Snapshot
from warmslot.llamacpp import slot_blocks
from warmslot.prefix.prefix import SHARED_SCOPE, Prefix


def described(text, size, *, scope="", content=None, **fields):
    prefix = Prefix(scope, text.encode(), len(text), **content or {})
    fields = {"model": "m", "fingerprint": "f", "seconds": 1} | fields
    return Snapshot(prefix, size=size, used=time.monotonic(), **fields)


async def restored(store, snapshot, checkpoints=None):
    """The bytes that a server would be given, or None."""
    try:
        with store.lock(snapshot, is_leaving=checkpoints is not None):
            async with store.materialize(snapshot, checkpoints) as path:
                return path.read_bytes()
    except UnavailableError:
        return None


def listed(store):
    return list(store._inventory)


def texts(store):
    return sorted(snapshot.content.text.decode() for snapshot in listed(store))


def peek(store, snapshot):
    """The bytes that it has for a snapshot, damaged or not. Looking changes nothing."""
    if snapshot in store._inventory.writing:
        return b""
    try:
        if tier := store._inventory.file_tier(snapshot):
            return tier.path(snapshot).read_bytes()
        recipe = _recipes(store)[snapshot]
        folder = store._inventory.disk.folder
        blocks = [(folder / f"{block.name}.kv").read_bytes() for block in recipe.blocks]
    except OSError:
        return b""
    return joined(recipe.outline, blocks)


def joined(outline, blocks):
    sources = list(map(io.BytesIO, blocks))
    file = io.BytesIO()
    slot_blocks.join(outline, lambda number, buffer: sources[number].readinto(buffer), file)
    return file.getvalue()


def own_files(store):
    """The names of the files that its snapshots need."""
    inventory = store._inventory
    names = {tier.path(snapshot).name for tier in inventory.file_tiers for snapshot in tier}
    for snapshot, recipe in _recipes(store).items():
        names |= {f"{snapshot.name}.json", *(f"{block.name}.kv" for block in recipe.blocks)}
    return names


def wrong_accounts(store):
    inventory = store._inventory
    if any(tier.size != tier.size_of(tier) for tier in inventory.tiers):
        yield "a tier's size is not that of its snapshots"
    if {snapshot for tier in inventory.tiers for snapshot in tier} != set(inventory):
        yield "the tiers do not hold the snapshots that are listed"
    if Counter(one for catalog in inventory.catalogs.values() for one in reversed(catalog)) != Counter(inventory):
        yield "the catalogs do not hold the snapshots that are listed"
    owners = {}
    for snapshot, recipe in _recipes(store).items():
        for block in recipe.blocks:
            is_shared = block == inventory.disk._block(SHARED_SCOPE, block.size, block.checksum)
            if not is_shared and owners.setdefault(block, snapshot.content.owner) != snapshot.content.owner:
                yield "two scopes share a block"


def _recipes(store):
    return store._inventory.disk._copies if store.has_disk else {}
