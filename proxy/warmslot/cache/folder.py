"""The folder in which snapshots outlast the process. Every method blocks, and may raise OSError.

`NAME.json` is a manifest, and `NAME.kv` a block. A manifest is written last and removed first, and a block that no
manifest names is garbage. Nothing waits for the disk: after a power cut, the checksums find what was lost.
"""

import contextlib
import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from io import BufferedReader, BufferedWriter
from pathlib import Path
from typing import BinaryIO

from warmslot import checksums
from warmslot.cache import manifest
from warmslot.cache.manifest import Block, Recipe
from warmslot.cache.snapshot import Snapshot
from warmslot.llamacpp import slot_blocks
from warmslot.llamacpp.slot_file import SlotFile

FOLDER = "snapshots/v1"
SCRATCH_FOLDER = "snapshots/scratch"
"""For whole files that memory can't hold. They do not outlast the process."""
MAX_AGE_SECONDS = 30 * 86400
WRITE_BUFFER_BYTES = 256 * 1024
"""A transposed V is joined from pieces of 512 bytes."""


class DamagedError(OSError):
    """A block is missing or has changed. Other errors, such as a lack of descriptors, say nothing of the files."""


class SnapshotFolder:
    def __init__(self, state: Path) -> None:
        self.path = state / FOLDER
        self.scratch = state / SCRATCH_FOLDER

    def make(self) -> None:
        for folder in (self.path.parents[1], self.path.parent, self.path):
            folder.mkdir(mode=0o700, exist_ok=True)

    def read(self) -> dict[Snapshot, Recipe]:
        """The snapshots that have all their blocks, least recently used first."""
        found = []
        sizes = self._block_sizes()
        for path in self.path.glob("*.json"):
            # A manifest that merely can't be read now raises, so that its blocks are not taken for garbage.
            with contextlib.suppress(FileNotFoundError, IsADirectoryError, ValueError):
                snapshot, recipe = manifest.decode(path.stem, path.read_bytes())
                # The wall clock may have been set since, in either direction.
                used = min(path.stat().st_mtime, time.time())
                snapshot.content = replace(snapshot.content, used=used)
                snapshot.used = time.monotonic() - min(time.time() - used, MAX_AGE_SECONDS)
                if all(sizes.get(block.name) == block.size for block in recipe.blocks):
                    found.append((snapshot, recipe))
        return dict(sorted(found, key=lambda pair: pair[0].used))

    def keep_only(self, snapshots: Mapping[Snapshot, Recipe]) -> None:
        """Remove every other file. The caller holds the state folder's lock, and nothing is being written."""
        kept = {self._manifest(snapshot) for snapshot in snapshots}
        kept.update(self.block_path(block) for recipe in snapshots.values() for block in recipe.blocks)
        for path in self.path.glob("*"):
            if path not in kept and path.is_file():
                path.unlink()

    def empty_scratch(self) -> None:
        for path in filter(Path.is_file, self.scratch.glob("*")):
            path.unlink()

    def clear(self, model: str | None) -> int:
        """Remove one model's snapshots, or all, and return how many. The caller holds the state folder's lock."""
        found = self.read()
        kept = {snapshot: recipe for snapshot, recipe in found.items() if model not in (None, snapshot.model)}
        self.keep_only(kept)
        self.empty_scratch()
        return len(found) - len(kept)

    def block_path(self, block: Block) -> Path:
        return self.path / f"{block.name}.kv"

    def lacking(self, recipe: Recipe) -> dict[Block, int]:
        """Each with its number. A block that was cut short counts as lacking."""
        return {block: number for number, block in enumerate(recipe.blocks) if not self._has(block)}

    def write_blocks(self, source: Path, parsed: SlotFile, recipe: Recipe) -> int:
        """Write those that the folder lacks, and return their size."""
        lacking = self.lacking(recipe)
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(source.open("rb"))
            targets = {
                number: stack.enter_context(_create(self.block_path(block))) for block, number in lacking.items()
            }
            for number, data in slot_blocks.cut(file, parsed, targets):
                targets[number].write(data)
        return sum(block.size for block in lacking)

    def link_block(self, source: Path, block: Block) -> None:
        """Give a whole file the block's name too, if the file system can. Otherwise the block is left lacking."""
        with contextlib.suppress(OSError):
            self.block_path(block).hardlink_to(source.resolve())

    def link_file(self, block: Block, target: Path) -> None:
        """As `join`, for a block that is a whole file: `target` becomes another name of it."""
        if not self._has(block) or checksums.of_file(self.block_path(block)) != block.checksum:
            _remove([self.block_path(block)])
            raise DamagedError("a block has changed")
        target = target.resolve()
        target.unlink()
        target.hardlink_to(self.block_path(block))

    def write_manifest(self, snapshot: Snapshot, recipe: Recipe) -> None:
        scratch = self._manifest(snapshot).with_suffix(".part")
        with _create(scratch) as file:
            file.write(manifest.encode(snapshot, recipe))
        scratch.replace(self._manifest(snapshot))
        self.touch(snapshot)

    def join(self, recipe: Recipe, target: Path) -> None:
        """Fill a file that exists. A damaged block is removed, so that the next snapshot with those bytes mends it."""
        hashers = [checksums.hasher() for _ in recipe.blocks]

        def fill(number: int, buffer: memoryview) -> None:
            size = sources[number].readinto(buffer)
            hashers[number].update(buffer[:size])

        with contextlib.ExitStack() as stack:
            sources = [stack.enter_context(self._open(block)) for block in recipe.blocks]
            file = stack.enter_context(BufferedWriter(target.open("r+b", buffering=0), WRITE_BUFFER_BYTES))
            slot_blocks.join(recipe.outline, fill, file)
        pairs = zip(recipe.blocks, hashers, strict=True)
        damaged = [block for block, hasher in pairs if hasher.hexdigest() != block.checksum]
        if damaged:
            _remove(map(self.block_path, damaged))
            raise DamagedError("a block has changed")

    def touch(self, snapshot: Snapshot) -> None:
        """A manifest's date is its snapshot's last use."""
        used = min(time.time() - (time.monotonic() - snapshot.used), snapshot.content.used)
        with contextlib.suppress(OSError, OverflowError):
            os.utime(self._manifest(snapshot), (used, used))

    def remove(self, snapshot: Snapshot, blocks: Iterable[Block]) -> None:
        """What can't be removed is left for `keep_only`."""
        path = self._manifest(snapshot)
        _remove([path, path.with_suffix(".part"), *map(self.block_path, blocks)])

    def _block_sizes(self) -> dict[str, int]:
        sizes = {}
        for path in self.path.glob("*.kv"):
            with contextlib.suppress(FileNotFoundError):  # A running Warmslot may remove it meanwhile.
                sizes[path.stem] = path.stat().st_size
        return sizes

    def _has(self, block: Block) -> bool:
        try:
            return self.block_path(block).stat().st_size == block.size
        except FileNotFoundError:
            return False

    def _open(self, block: Block) -> BufferedReader:
        try:
            return self.block_path(block).open("rb")
        except FileNotFoundError:
            raise DamagedError("a block is missing") from None

    def _manifest(self, snapshot: Snapshot) -> Path:
        return self.path / f"{snapshot.name}.json"


def _create(path: Path) -> BinaryIO:
    path.touch(0o600)
    return path.open("wb")


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()
