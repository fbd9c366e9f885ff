"""The tier on disk: which blocks each snapshot needs, and which are garbage."""

import asyncio
import contextlib
import secrets
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from warmslot import checksums
from warmslot.cache.folder import SnapshotFolder
from warmslot.cache.manifest import Block, Recipe
from warmslot.cache.snapshot import Snapshot
from warmslot.cache.tier import Tier
from warmslot.cache.transfer import Transfer, rates_file
from warmslot.llamacpp import slot_blocks, slot_file
from warmslot.llamacpp.slot_file import Outline, SlotFile, UnknownLayoutError
from warmslot.prefix.prefix import SHARED_SCOPE

MIN_DEFAULT_LIMIT = 20 * 1024**3
DEFAULT_CONVERSATIONS = 16
"""The default limit holds this many of the largest snapshot, if that takes at most half of the free space."""


class DiskTier(Tier[Recipe]):
    """A block is named by its owner and its bytes, and kept for as long as a snapshot needs it.

    So owners share no block, apart from those of shared prompts. Deleting an owner's snapshots deletes its data, and
    nobody learns from a quick save what another has stored.
    """

    def __init__(self, state: Path, limit: int | None, *, links: bool = False) -> None:
        """With no `limit`, it follows from the snapshots' size and the free space.

        One that `links` keeps each server's file itself, as one block: that is on its file system, and written already.
        """
        self._links = links
        self._files = SnapshotFolder(state)
        super().__init__(self._files.path, limit or MIN_DEFAULT_LIMIT)
        self._is_limit_fixed = bool(limit)
        self._users: Counter[Block] = Counter()
        self._fetching = Transfer()
        self._rates = rates_file(state, "disk")

    async def open(self) -> None:
        """Read the manifests, and remove what a crash left. Raises OSError."""
        await self._in_order(self._files.make)
        found = await self._in_order(self._files.read)
        await self._in_order(self._files.keep_only, found)
        await self._in_order(self._files.empty_scratch)
        for snapshot, recipe in found.items():
            self.add(snapshot, recipe)
        self.allow_for(max((snapshot.size for snapshot in found), default=0))
        self._fetching.recall(await self._in_order(self._rates.read) or [])

    async def close(self) -> None:
        if self._fetching.samples:
            self._in_order(self._rates.write, self._fetching.samples)
        await super().close()

    def allow_for(self, size: int) -> None:
        """Raise a default limit to suit a model whose snapshots are this large."""
        wanted = DEFAULT_CONVERSATIONS * size
        if wanted > self.limit and not self._is_limit_fixed:
            self.limit = int(max(self.limit, min(wanted, (self.size + self.room()) / 2)))

    def fetch_seconds(self, snapshot: Snapshot) -> float:
        return snapshot.size * self._fetching.value

    def size_of(self, snapshots: Iterable[Snapshot]) -> int:
        blocks = {block for snapshot in snapshots if snapshot in self for block in self._copies[snapshot].blocks}
        return sum(block.size for block in blocks)

    async def put(self, snapshot: Snapshot, source: Path, admit: Callable[[int], bool]) -> None:
        """Store a server's file, if `admit` agrees to the bytes that it adds. Raises OSError.

        The snapshot already counts when `admit` is asked, so making room for it frees no block that it needs.
        """
        parsed, contents = await asyncio.to_thread(_examine, source, can_cut=snapshot.can_cut and not self._links)
        blocks = (self._block(snapshot.content.owner, size, checksum) for size, checksum in contents)
        recipe = Recipe(parsed.outline, tuple(blocks))
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.remove, snapshot)
            if not admit(self.add(snapshot, recipe)):
                return
            if self._links:
                self._in_order(self._files.link_block, source, recipe.blocks[0])
            self.written += await self._in_order(self._files.write_blocks, source, parsed, recipe)
            await self.write_manifest(snapshot)
            on_failure.pop_all()

    async def get(self, snapshot: Snapshot, target: Path, positions: Collection[int] | None) -> int:
        """Fill `target`, and return its size. Raises OSError. With `positions`, other checkpoints are left out."""
        recipe = self._copies[snapshot]
        if positions is not None:
            recipe = recipe.serving(positions)
        size = slot_blocks.file_size(recipe.outline)
        started = time.perf_counter()
        if self._links and recipe.outline == Outline(opening=size):
            await asyncio.to_thread(self._files.link_file, recipe.blocks[0], target)
        else:
            await asyncio.to_thread(self._files.join, recipe, target)
        self._fetching.observe(time.perf_counter() - started, size)
        return size

    def recipe(self, snapshot: Snapshot) -> Recipe:
        return self._copies[snapshot]

    def block_path(self, block: Block) -> Path:
        return self._files.block_path(block)

    def lacking_bytes(self, recipe: Recipe) -> int:
        return sum(block.size for block in set(recipe.blocks) if block not in self._users)

    def add(self, snapshot: Snapshot, recipe: Recipe) -> int:
        """Count a snapshot, and keep the blocks that it needs. Returns the size of those that are new."""
        added = self.lacking_bytes(recipe)
        self._users.update(set(recipe.blocks))
        self._copies[snapshot] = recipe
        self.size += added
        return added

    async def missing(self, snapshot: Snapshot) -> list[Block]:
        """Those of its blocks that have no file, once the writes and removals in hand are done."""
        return list(await self._in_order(self._files.lacking, self._copies[snapshot]))

    @contextlib.contextmanager
    def receiving(self, block: Block) -> Iterator[BinaryIO]:
        """A file to fill with a block from elsewhere. It takes the block's name only when it is whole."""
        with self.temporary() as path:
            with path.open("wb") as file:
                yield file
            path.replace(self.block_path(block))
        self.written += block.size

    @contextlib.contextmanager
    def temporary(self) -> Iterator[Path]:
        path = self._files.scratch / f"{secrets.token_hex(12)}.part"
        path.parent.mkdir(mode=0o700, exist_ok=True)
        path.touch(0o600)
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    async def keep(self, file: checksums.CacheFile, value: object) -> None:
        """Of two values for one file, the later stays."""
        await self._in_order(file.write, value)

    async def write_manifest(self, snapshot: Snapshot) -> None:
        if snapshot in self:
            await self._in_order(self._files.write_manifest, snapshot, self._copies[snapshot])

    def touch(self, snapshot: Snapshot) -> None:
        if snapshot in self:
            self._in_order(self._files.touch, snapshot)

    def remove(self, snapshot: Snapshot) -> None:
        if snapshot not in self:
            return
        garbage = []
        for block in dict.fromkeys(self._copies.pop(snapshot).blocks):
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                garbage.append(block)
        self._free(sum(block.size for block in garbage), self._files.remove, snapshot, garbage)

    async def remove_strays(self) -> None:
        """Those that `remove` could not. Raises OSError."""
        await self._in_order(self._files.keep_only, dict(self._copies))

    def _block(self, owner: str, size: int, checksum: str) -> Block:
        def owned_by(scope: str) -> Block:
            return Block(f"{checksums.digest(scope)}-{checksum}", size, checksum)

        shared = owned_by(SHARED_SCOPE)
        return shared if shared in self._users else owned_by(owner)

    def _make_folder(self) -> None:
        self._files.make()


def is_of_shared_prompt(block: Block) -> bool:
    return block.name.startswith(checksums.digest(SHARED_SCOPE))


def _examine(path: Path, *, can_cut: bool) -> tuple[SlotFile, list[tuple[int, str]]]:
    """A file's layout, and the size and checksum of each of its blocks. One of an unknown layout is a single block."""
    with path.open("rb") as file:
        parsed = SlotFile(Outline(opening=path.stat().st_size), order=[])
        if can_cut:
            with contextlib.suppress(UnknownLayoutError):
                parsed = slot_file.parse(file)
        sizes = slot_blocks.block_sizes(parsed.outline)
        hashers = [checksums.hasher() for _ in sizes]
        for number, data in slot_blocks.cut(file, parsed, range(len(hashers))):
            hashers[number].update(data)
    return parsed, [(size, hasher.hexdigest()) for size, hasher in zip(sizes, hashers, strict=True)]
