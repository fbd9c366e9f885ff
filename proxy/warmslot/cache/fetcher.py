"""Getting a snapshot's file ready for a server to restore."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path

from warmslot.cache.folder import DamagedError
from warmslot.cache.inventory import Inventory
from warmslot.cache.snapshot import Snapshot
from warmslot.llamacpp import slot_blocks
from warmslot.llamacpp.slot_file import UnknownLayoutError
from warmslot.prefix.prefix import Point
from warmslot.tasks import Tasks

log = logging.getLogger(__name__)


class UnavailableError(Exception):
    """A snapshot has no intact file. A cut one would abort the server, and a damaged one mislead it."""


class Fetcher:
    def __init__(self, inventory: Inventory, tasks: Tasks) -> None:
        self._inventory = inventory
        self._tasks = tasks

    async def until_written(self, snapshot: Snapshot) -> None:
        while written := self._inventory.writing.get(snapshot):
            await written.wait()

    async def fetch(self, snapshot: Snapshot, checkpoints: tuple[Point, ...] | None) -> None:
        """Try to give a locked snapshot a file. If it is leaving alone, that has only these `checkpoints`."""
        await self.until_written(snapshot)
        positions = None
        if checkpoints is not None and self._inventory.is_leaving_alone(snapshot):
            snapshot.content = replace(snapshot.content, checkpoints=checkpoints)
            positions = [point.tokens for point in checkpoints]
        try:
            path = self.intact_file(snapshot)
        except UnavailableError:
            self._join(snapshot, positions)
        else:
            if positions is not None:
                self._start(snapshot, functools.partial(asyncio.to_thread, _shorten, path, positions))
        await self.until_written(snapshot)

    def intact_file(self, snapshot: Snapshot) -> Path:
        """Raises UnavailableError if there is none."""
        tier = self._inventory.file_tier(snapshot)
        if not tier:
            raise UnavailableError
        if not tier.is_intact(snapshot):
            log.warning("The file of snapshot %s has been changed or removed.", snapshot.name)
            self._inventory.drop(snapshot, tier)
            raise UnavailableError
        return tier.path(snapshot)

    def _join(self, snapshot: Snapshot, positions: list[int] | None) -> None:
        disk = self._inventory.disk
        if not disk or snapshot not in disk:
            return
        tier = self._inventory.place(snapshot)
        if not tier:
            log.warning("Snapshot %s can't be restored, as there is no room for its file.", snapshot.name)
            return
        self._start(snapshot, functools.partial(disk.get, snapshot, tier.path(snapshot), positions))

    def _start(self, snapshot: Snapshot, write: Callable[[], Awaitable[int]]) -> None:
        """In a task of its own, as the request may leave, and others may wait for the same file."""
        self._inventory.begin_writing(snapshot)
        self._tasks.spawn(self._write(snapshot, write))

    async def _write(self, snapshot: Snapshot, write: Callable[[], Awaitable[int]]) -> None:
        size = 0
        try:
            await self._inventory.until_room(snapshot)
            size = await write()
        except DamagedError as error:
            log.warning("Snapshot %s is damaged, as %s. Its prompt will be evaluated again.", snapshot.name, error)
            self._inventory.evict(snapshot)
        except OSError as error:
            log.warning("Snapshot %s can't be read now: %s", snapshot.name, error)
        finally:
            self._inventory.end_writing(snapshot, size)
            self._inventory.trim()


def _shorten(path: Path, positions: list[int]) -> int:
    status = path.stat()
    if status.st_nlink > 1:  # It is the disk tier's file too.
        return status.st_size
    with path.open("r+b") as file:
        try:
            return slot_blocks.drop_checkpoints(file, positions)
        except UnknownLayoutError:
            return path.stat().st_size
