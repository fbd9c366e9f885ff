"""A snapshot store's life, in which the Nth file operation fails, once or for good, or the process dies at it."""

import asyncio
import contextlib
import errno
import logging
import os
import random
import shutil
from unittest import mock

from tests.simulation.clock import Clock
from tests.simulation.disk import Disk
from tests.support.slot_files import rows_of, slot_file
from tests.support.snapshots import described, listed, own_files, texts, wrong_accounts
from warmslot.cache.fetcher import UnavailableError
from warmslot.cache.store import QUIET_SECONDS, SWEEP_SECONDS, SnapshotStore
from warmslot.prefix.prefix import Point

MODES = ("once", "for good", "die")
BYSTANDER = "kept"
"""A snapshot from before, which nothing here uses or evicts. Others share its first block of rows."""


def data_of(text):
    """One has an unknown layout."""
    rows = rows_of("s" * 256 + text.ljust(16))
    return slot_file(rows, state=text.encode().ljust(16), checkpoints=[(1, b"state")], version=5 if text == "b" else 4)


SIZE = len(data_of(""))


class Life(logging.Handler):
    """With `nth` 0 nothing fails, and `operations` are then all that there are."""

    def __init__(self, nth=0, mode="once", seed=0):
        super().__init__()
        self._nth, self._mode, self._seed = nth, mode, seed
        self._disk = Disk()
        self._stores, self._exceptions = 0, []
        self.operations, self.survivors = [], []

    def run(self):
        with (
            mock.patch.multiple(logging.getLogger("warmslot"), handlers=[self], propagate=False),
            self._disk.mounted() as self._folder,
        ):
            Clock(random.Random(self._seed)).run(self._run())
        assert not self._exceptions
        return self

    def emit(self, record):
        self._exceptions += [record.exc_info[1]] if record.exc_info else []

    async def _run(self):
        state = self._folder / "state"
        await self._earlier_life(state)
        store = self._store()
        self._disk.before = self._meet_fault
        await self._live(store, state)
        self._disk.before = lambda operation: None
        assert not [*wrong_accounts(store), *store._inventory.writing, *store._inventory.locks]
        await self._reopen(self._folder / "remains" if self._mode == "die" else state)

    def _meet_fault(self, operation):
        self.operations.append(operation)
        beyond = len(self.operations) - self._nth if self._nth else -1
        if beyond == 0 and self._mode == "die":
            with self._disk.unwatched():  # A killed process leaves its files just as they are now.
                shutil.copytree(self._folder / "state", self._folder / "remains")
        elif beyond == 0 or (beyond > 0 and self._mode == "for good"):
            code = errno.EIO if beyond == 0 else errno.ENOSPC
            raise OSError(code, os.strerror(code))

    async def _earlier_life(self, state):
        store = self._store()
        await store.open_disk(state, 10**6)
        await self._save(store, BYSTANDER, seconds=1000)
        await self._save(store, "old", fingerprint="former")
        await store.close()
        for leftover in ("v1/cut.kv", "v1/cut.part", "scratch/cut.kv"):
            (state / "snapshots" / leftover).write_bytes(b"{")

    async def _live(self, store, state):
        """Every kind of thing that a store does."""
        await store.open_disk(state, 10**6)
        await store.adopt("former", "f")
        await self._restore_all(store, "old")
        await self._save(store, "a")
        await self._save(store, "left", is_written=False)
        await self._save(store, "b", is_quiet=True)
        await self._save(store, "secret", is_quiet=True)
        await asyncio.sleep(QUIET_SECONDS + 2 * SWEEP_SECONDS)
        await store.forget(lambda content: content.text == b"secret")
        await self._save(store, "a, and more")
        await self._save(store, "too much")
        await self._restore_all(store, "a, and more", "b")
        await store.close()

    async def _reopen(self, state):
        store = self._store()
        await store.open_disk(state, 10**6)
        self.survivors = texts(store)
        await self._restore_all(store, *self.survivors)
        await self._save(store, "new")
        await store.close()
        assert len(texts(store)) > len(self.survivors), "a snapshot is listed that can't be restored"
        assert BYSTANDER in self.survivors, "a snapshot that was not in use is lost"
        files = {path.name for path in (state / "snapshots").rglob("*") if path.is_file()}
        assert files == own_files(store), "a stray file is left"

    def _store(self):
        self._stores += 1
        (runtime := self._folder / f"runtime{self._stores}").mkdir()
        return SnapshotStore(runtime, memory=SIZE)

    async def _save(self, store, text, *, is_quiet=False, is_written=True, **fields):
        snapshot = described(text, SIZE, can_cut=True, **fields)
        with store.insert(snapshot, exactly=True, is_quiet=is_quiet) as insertion:
            if insertion.is_new and is_written:
                with contextlib.suppress(OSError):  # A server may report success all the same.
                    insertion.path.write_bytes(data_of(text))
                store.commit(insertion, len(data_of(text)))
        await asyncio.sleep(1)

    async def _restore_all(self, store, *wanted):
        for snapshot in [one for one in listed(store) if one.content.text.decode() in wanted]:
            with contextlib.suppress(UnavailableError), store.lock(snapshot, is_leaving=True):
                async with store.materialize(snapshot, (Point(1, 1),)) as path:
                    with self._disk.unwatched():
                        assert path.read_bytes() == data_of(snapshot.content.text.decode())
