import asyncio
import threading

import pytest

from warmslot.scheduler.prefix import CachedPrefix
from warmslot.snapshots.disk import DiskTier
from warmslot.snapshots.store import SnapshotStore


@pytest.fixture
async def open_store(tmp_path):
    stores = []

    async def make(memory, disk):
        runtime = tmp_path / f"runtime{len(stores)}"
        runtime.mkdir()
        stores.append(store := SnapshotStore(runtime, tmp_path, memory=memory, disk=disk))
        await store.open()
        return store

    yield make
    for store in stores:
        await store.close()


async def is_intact(store, snapshot):
    with store.pin(snapshot):
        return await store.check(snapshot)


async def save(store, text, size=100, *, reported=None, rewinds=True):
    content = CachedPrefix("", text.encode(), len(text))
    with store.reserve("model", "print", content, size) as snapshot:
        if snapshot:
            store.path(snapshot).write_bytes(text[0].encode() * size)
            store.commit(snapshot, size if reported is None else reported, content, rewinds=rewinds)
            await is_intact(store, snapshot)
    return snapshot


def held(store):
    return [snapshot.content.text.decode()[0] for snapshot in store.snapshots]


async def test_the_least_recently_used_goes_when_there_is_no_room(open_store):
    store = await open_store(memory=300, disk=0)
    first, *_ = [await save(store, letter * 10) for letter in "abc"]
    assert await is_intact(store, first)
    await save(store, "d" * 10)
    assert held(store) == ["c", "a", "d"]
    assert await save(store, "e" * 10, size=301) is None
    await store.close()
    assert sum(path.stat().st_size for path in store.folder.iterdir()) == 300


async def test_a_pinned_snapshot_is_not_evicted(open_store):
    store = await open_store(memory=100, disk=0)
    with store.pin(await save(store, "a" * 10)):
        assert await save(store, "b" * 10) is None
    assert await save(store, "b" * 10)


async def test_a_reservation_that_is_never_written_holds_up_no_shutdown(open_store, tmp_path):
    store = await open_store(memory=100, disk=100)
    with store.reserve("model", "print", CachedPrefix("", b"a", 1), 100):
        assert held(store) == ["a"]
    await store.close()
    assert (held(store), list(tmp_path.rglob("*.kv"))) == ([], [])


async def test_files_are_removed_and_described_off_the_event_loop(open_store, monkeypatch):
    threads = []
    for name in ("remove", "write_manifest"):
        monkeypatch.setattr(DiskTier, name, lambda *_: threads.append(threading.current_thread()))
    store = await open_store(memory=0, disk=100)
    store.discard(await save(store, "a" * 10))
    await store.close()
    assert len(threads) == 2
    assert threading.current_thread() not in threads


async def test_crowded_memory_spills_to_disk_in_the_background(open_store):
    store = await open_store(memory=400, disk=1000)
    first, *_ = [await save(store, letter * 10) for letter in "abc"]
    async with asyncio.timeout(30):
        while not first.on_disk:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    assert await is_intact(store, first)
    assert (store.sizes[False], store.sizes[True]) == (200, 100)


async def test_the_newest_that_fit_survive_a_restart(open_store):
    store = await open_store(memory=10_000, disk=250)
    for letter in "abc":
        await save(store, letter * 10)
    await store.close()
    reopened = await open_store(memory=10_000, disk=250)
    assert held(reopened) == ["b", "c"]
    assert all([await is_intact(reopened, snapshot) for snapshot in list(reopened.snapshots)])


@pytest.mark.parametrize(("rewinds", "expected"), [(True, 1), (False, 2)])
async def test_a_later_turn_replaces_an_earlier_one_that_it_can_rewind_to(open_store, rewinds, expected):
    store = await open_store(memory=1000, disk=0)
    for length in (10, 20):
        await save(store, "a" * length, rewinds=rewinds)
    assert len(store.snapshots) == expected


@pytest.mark.parametrize("reported", [0, 200])
async def test_a_save_that_fell_short_is_dropped(open_store, tmp_path, reported):
    store = await open_store(memory=0, disk=1000)
    await save(store, "a" * 10, reported=reported)
    await store.close()
    assert (held(store), store.sizes.total(), list(tmp_path.rglob("*.kv"))) == ([], 0, [])
