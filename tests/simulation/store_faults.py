"""A snapshot store's life, in which the Nth file operation fails, once or for good, or the process dies at it."""

import asyncio
import contextlib
import errno
import logging
import os
import random
import shutil
import time
from unittest import mock

from tests.simulation import invariants
from tests.simulation.clock import Clock
from tests.simulation.disk import Disk
from warmslot.cache.snapshot import Snapshot, Tier
from warmslot.cache.store import QUIET_SECONDS, SWEEP_SECONDS, SnapshotStore
from warmslot.prefix.prefix import Prefix

MODES = ("once", "for good", "die")
SIZE = 100
BYSTANDER = "kept"
"""A snapshot from before, which nothing here uses or evicts."""


def data_of(content):
    return (content.scope.encode() + content.text).ljust(SIZE)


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
        store = self._store(state)
        self._disk.before = self._meet_fault
        await self._live(store)
        self._disk.before = lambda operation: None
        assert not [*invariants.wrong_accounts(store), *store._unwritten, *store._unchecked, *store._pins]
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
        await (store := self._store(state)).open()
        await self._save(store, BYSTANDER, seconds=1000)
        await self._save(store, "old", fingerprint="former")
        await store.close()
        for leftover in ("cut.kv", "cut.part"):
            (store.files.disk.folder / leftover).write_bytes(b"{")

    async def _live(self, store):
        """Every kind of thing that a store does."""
        await store.open()
        await store.adopt("former", "f")
        await self._restore_all(store, "old")
        await self._save(store, "a")
        await self._save(store, "left", is_written=False)
        await self._save(store, "b", tier=Tier.DISK)
        await asyncio.sleep(QUIET_SECONDS + 2 * SWEEP_SECONDS)
        await self._save(store, "a, and more")
        await self._save(store, "beyond memory")
        await self._restore_all(store, "a, and more", "b")
        await store.close()

    async def _reopen(self, state):
        await (store := self._store(state)).open()
        self.survivors = sorted(snapshot.content.text.decode() for snapshot in store.snapshots)
        await self._restore_all(store, *self.survivors)
        await self._save(store, "new")
        await store.close()
        assert len(store.snapshots) > len(self.survivors), "a snapshot is listed that can't be restored"
        assert BYSTANDER in self.survivors, "a snapshot that was not in use is lost"
        expected = {f"{snapshot.name}{suffix}" for snapshot in store.snapshots for suffix in (".kv", ".json")}
        assert {path.name for path in state.rglob("*") if path.is_file()} == expected, "a stray file is left"

    def _store(self, state):
        self._stores += 1
        (runtime := self._folder / f"runtime{self._stores}").mkdir()
        disk = 10**6 if self._stores == 3 else 4 * SIZE
        return SnapshotStore(runtime, state, memory=SIZE, disk=disk)

    async def _save(self, store, text, *, fingerprint="f", seconds=1, tier=Tier.MEMORY, is_written=True):
        content = Prefix(f"scope {text[0]}", text.encode(), len(text))
        described = Snapshot(
            content, model="m", fingerprint=fingerprint, size=SIZE, seconds=seconds, used=time.monotonic(), tier=tier
        )
        with store.reserve(described) as snapshot:
            if snapshot and is_written:
                with contextlib.suppress(OSError):  # A server may report success all the same.
                    store.files.path(snapshot).write_bytes(data_of(content))
                store.commit(snapshot, SIZE)
        await asyncio.sleep(1)

    async def _restore_all(self, store, *texts):
        for snapshot in [one for one in store.snapshots if one.content.text.decode() in texts]:
            with store.lock(snapshot):
                if is_unchanged := await store.check(snapshot):
                    with self._disk.unwatched():
                        path = store.files.path(snapshot)
                        assert path.read_bytes() == data_of(snapshot.content)
                    await is_unchanged()
