import asyncio
import errno
import os
import shutil
import threading
import time
from types import SimpleNamespace

import orjson
import pytest

from tests.support.in_process import eventually
from warmslot.cache import files
from warmslot.cache import store as module
from warmslot.cache.disk import DiskTier
from warmslot.cache.retention import eviction_order
from warmslot.cache.snapshot import Snapshot, Tier
from warmslot.cache.store import SnapshotStore
from warmslot.prefix.prefix import Point, Prefix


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
    with store.lock(snapshot):
        return await store.check(snapshot)


def described(text, size=100, seconds=1, content=None, **fields):
    content = Prefix("", text.encode(), len(text), **content or {})
    return Snapshot(content, model="m", fingerprint="f", size=size, seconds=seconds, used=time.monotonic(), **fields)


async def save(store, text, size=100, *, reported=None, **fields):
    with store.reserve(described(text, size, **fields)) as snapshot:
        if snapshot:
            store.files.path(snapshot).write_bytes(text[0].encode() * size)
            if store.commit(snapshot, size if reported is None else reported):
                await is_intact(store, snapshot)
    return snapshot


def held(store):
    return sorted(snapshot.content.text.decode() for snapshot in store.snapshots)


async def test_of_equals_the_least_recently_used_is_evicted(open_store):
    store = await open_store(memory=300, disk=0)
    first, *_ = [await save(store, letter) for letter in "abc"]
    assert await is_intact(store, first)
    await save(store, "d")
    assert (held(store), await save(store, "e", size=301)) == (["a", "c", "d"], None)
    await store.close()
    assert sum(path.stat().st_size for path in store.folder.iterdir()) == 300


async def test_what_saves_fewest_seconds_for_its_bytes_is_evicted_first(open_store):
    store = await open_store(memory=300, disk=0)
    for letter, seconds in zip("abcd", (9, 5, 1, 5), strict=True):
        await save(store, letter, seconds=seconds)
    assert held(store) == ["a", "b", "d"]


async def test_a_pinned_snapshot_is_not_evicted(open_store):
    store = await open_store(memory=100, disk=0)
    with store.lock(await save(store, "a")):
        assert await save(store, "b") is None
    assert await save(store, "b")


@pytest.mark.parametrize("disk", [0, 1000])
async def test_two_conversations_that_swap_need_the_memory_of_one_and_no_disk(open_store, disk):
    store = await open_store(memory=170, disk=disk)
    saved = await save(store, "a")
    for text in ("b", "aa", "bb", "aaa"):
        with store.lock(saved, is_leaving=True):
            restored, saved = saved, await save(store, text)
            restored.is_stale = True
        assert held(store) == [text]
    assert store.written[Tier.DISK] == 0


async def test_a_quiet_snapshot_is_written_once_and_one_whose_conversation_goes_on_is_not(open_store, monkeypatch):
    monkeypatch.setattr(module, "QUIET_SECONDS", 0)
    monkeypatch.setattr(module, "SWEEP_SECONDS", 0.01)
    store = await open_store(memory=1000, disk=1000)
    _, quiet = await save(store, "a", is_stale=True), await save(store, "b")
    await eventually(lambda: quiet.tier is Tier.DISK)
    await asyncio.sleep(0.05)
    assert await is_intact(store, quiet)
    assert (store.sizes[Tier.MEMORY], store.written[Tier.DISK]) == (100, 100)


async def test_the_newest_that_fit_survive_a_restart_with_their_resume_points(open_store):
    store = await open_store(memory=10_000, disk=250)
    for letter in "abc":
        last = await save(store, letter, is_branch=True, content={"tail": 1, "checkpoints": (Point(1, 1),)})
    await store.close()
    reopened = await open_store(memory=10_000, disk=250)
    assert held(reopened) == ["b", "c"]
    assert all([await is_intact(reopened, snapshot) for snapshot in list(reopened.snapshots)])
    assert (last.content, True) in [(one.content, one.is_branch) for one in reopened.snapshots]


async def test_a_later_turn_supersedes_an_earlier_one_but_no_branch_point_or_sibling(open_store):
    store = await open_store(memory=1000, disk=0)
    await save(store, "system", is_branch=True)
    await save(store, "system bob reply", content={"tail": 5})
    for text in ("system ann reply", "system ann REPLY more reply", "system ann REPLY more reply and reply"):
        await save(store, text, content={"tail": 5})
    assert held(store) == ["system", "system ann REPLY more reply and reply", "system bob reply"]


@pytest.mark.parametrize("reported", [0, 200, None])
async def test_a_save_that_fell_short_or_was_never_made_leaves_nothing(open_store, tmp_path, reported):
    store = await open_store(memory=0, disk=1000)
    with store.reserve(described("a")) as snapshot:
        assert reported is None or not store.commit(snapshot, reported)
    await store.close()
    assert (held(store), store.sizes.total(), list(tmp_path.rglob("*.kv"))) == ([], 0, [])


async def test_old_snapshots_make_way_on_a_disk_that_is_smaller_than_its_budget(open_store, tmp_path, monkeypatch):
    def usage(_):
        return SimpleNamespace(total=400, free=400 - sum(one.stat().st_size for one in tmp_path.glob("snap*/*/*.kv")))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    store = await open_store(memory=0, disk=10**9)
    for letter in "abcde":
        await save(store, letter)
        await store.files.settled()
    assert held(store) == ["c", "d", "e"]  # A fourth would leave nothing free.


async def test_a_file_that_cannot_be_opened_just_now_is_not_taken_for_damaged(open_store, monkeypatch):
    def refuse(_):
        raise OSError(errno.EMFILE, "Too many open files")

    store = await open_store(memory=1000, disk=0)
    snapshot = await save(store, "a")
    with monkeypatch.context() as patch:
        patch.setattr(files, "checksum", refuse)
        assert not await is_intact(store, snapshot)
    assert await is_intact(store, snapshot)


async def test_any_flipped_bit_of_a_manifest_is_a_miss(open_store, tmp_path):
    await save(store := await open_store(memory=0, disk=1000), "a")
    await store.close()
    (manifest,) = tmp_path.rglob("*.json")
    good = manifest.read_bytes()
    for at in range(len(good)):
        manifest.write_bytes(good[:at] + bytes([good[at] ^ 1 << at % 7]) + good[at + 1 :])
        assert DiskTier(tmp_path).read() == []
    manifest.write_bytes(orjson.dumps(orjson.loads(good)))
    assert len(DiskTier(tmp_path).read()) == 1


async def test_a_snapshot_from_the_future_is_not_kept_for_ever(open_store, tmp_path):
    await save(store := await open_store(memory=0, disk=200), "a")
    await store.close()
    os.utime(next(tmp_path.rglob("*.json")), (time.time() + 10**8,) * 2)
    store = await open_store(memory=0, disk=200)
    for letter in "bc":
        await save(store, letter)
    assert held(store) == ["b", "c"]


async def test_folders_that_were_removed_are_made_again(open_store, tmp_path):
    store = await open_store(memory=100, disk=1000)
    for folder in (store.folder.parent, tmp_path / "snapshots"):
        shutil.rmtree(folder)
    assert [(await save(store, letter)).tier for letter in "ab"] == [Tier.MEMORY, Tier.DISK]


async def test_files_are_removed_and_described_off_the_event_loop(open_store, monkeypatch):
    threads = []
    for name in ("remove", "write_manifest"):
        monkeypatch.setattr(DiskTier, name, lambda *_: threads.append(threading.current_thread()))
    store = await open_store(memory=0, disk=100)
    store.discard(await save(store, "a"))
    await store.close()
    assert (len(threads), threading.current_thread() in threads) == (2, False)


def test_the_scope_that_holds_most_loses_its_snapshots_first():
    def owned(scope, seconds):
        content = Prefix(scope, b"text", 1)
        return Snapshot(content, model="m", fingerprint="f", size=100, seconds=seconds, used=0)

    ann, bobs = owned("ann", 1), [owned("bob", seconds) for seconds in (7, 5, 6)]
    assert list(eviction_order([ann, *bobs], now=0))[:2] == [bobs[1], bobs[2]]
