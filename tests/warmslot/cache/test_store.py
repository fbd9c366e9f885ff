import asyncio
import contextlib
import errno
import os
import shutil
import threading
import time
from types import SimpleNamespace

import orjson
import pytest

from tests.support.in_process import eventually
from tests.support.snapshots import described, listed, restored, texts
from warmslot import checksums
from warmslot.cache.folder import SnapshotFolder
from warmslot.cache.retention import eviction_order
from warmslot.llamacpp.capabilities import Resume
from warmslot.prefix.prefix import Point, Prefix

GB = 1024**3


async def save(store, text, size=100, **fields):
    with store.insert(described(text, size, **fields), exactly=True) as insertion:
        if insertion.is_new:
            await store.until_room(insertion.snapshot)
            insertion.path.write_bytes(text.encode().ljust(size))
            assert store.commit(insertion, size)
    return insertion.snapshot


async def test_of_equals_the_least_recently_used_is_evicted(open_store):
    store = await open_store(memory=300, disk=0)
    first, *_ = [await save(store, letter) for letter in "abc"]
    assert await restored(store, first)
    await save(store, "d")
    assert (texts(store), await save(store, "e", size=301)) == (["a", "c", "d"], None)
    await store.close()
    assert sum(path.stat().st_size for path in store.folder.iterdir()) == 300


async def test_what_saves_fewest_seconds_for_its_bytes_is_evicted_first(open_store):
    store = await open_store(memory=300, disk=0)
    for letter, seconds in zip("abcd", (9, 5, 1, 5), strict=True):
        await save(store, letter, seconds=seconds)
    assert texts(store) == ["a", "b", "d"]


async def test_a_locked_snapshot_is_not_evicted(open_store):
    store = await open_store(memory=100, disk=0)
    with store.lock(await save(store, "a")):
        assert await save(store, "b") is None
    assert await save(store, "b")


async def test_an_insertion_gives_the_snapshot_that_covers_its_text_and_makes_it_fresh(open_store):
    store = await open_store(memory=1000, disk=0)
    longer = await save(store, "abc", is_stale=True)
    with store.insert(described("ab", 100), exactly=False) as insertion:
        assert (insertion.snapshot, insertion.is_new, longer.is_stale) == (longer, False, False)
    with store.insert(described("ab", 100), exactly=True) as insertion:
        assert insertion.is_new


@pytest.mark.parametrize("disk", [0, 1000])
async def test_two_conversations_that_swap_need_the_memory_of_one_and_no_disk_or_checksum(
    open_store, monkeypatch, disk
):
    store = await open_store(memory=170, disk=disk)
    saved = await save(store, "a")
    with monkeypatch.context() as patch:
        patch.delattr(checksums, "hasher")
        for text in ("b", "aa", "bb", "aaa"):
            with store.lock(saved, is_leaving=True):
                leaving, saved = saved, await save(store, text)
                assert await restored(store, leaving)
                leaving.is_stale = True
            assert texts(store) == [text]
    assert store.status()["disk"]["written"] == 0


@pytest.mark.parametrize(("is_stale", "left"), [(True, ["ab", "c"]), (False, ["a", "ab", "c"])])
async def test_only_a_stale_turn_goes_before_its_next_one_is_written(open_store, is_stale, left):
    store = await open_store(memory=1000, disk=0)
    await save(store, "a", is_stale=is_stale, returns=2)
    await save(store, "c", is_stale=True)
    with store.insert(described("ab", 100), exactly=True) as insertion:
        assert texts(store) == left
        insertion.path.write_bytes(b"ab".ljust(100))
        assert store.commit(insertion, 100)
    assert (texts(store), insertion.snapshot.returns) == (["ab", "c"], 2)


async def test_a_file_in_memory_that_is_written_to_is_a_miss_though_its_date_is_put_back(open_store):
    store = await open_store(memory=1000, disk=0)
    snapshot = await save(store, "a")
    (path,) = store.folder.iterdir()
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(b"b" * 100)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (await restored(store, snapshot), texts(store)) == (None, [])


async def test_a_quiet_snapshot_is_written_once_and_one_whose_conversation_goes_on_is_not(open_store):
    store = await open_store(memory=1000, disk=1000)
    store.quiet_seconds = 0.005
    await save(store, "a", is_stale=True)
    quiet = await save(store, "b")
    await eventually(lambda: store.status()["disk"]["written"])
    await asyncio.sleep(0.05)
    assert await restored(store, quiet)
    assert (store.status()["memory"]["written"], store.status()["disk"]["written"]) == (200, 100)


async def test_the_newest_that_fit_survive_a_restart_with_their_resume_points(open_store):
    store = await open_store(memory=10_000, disk=250)
    content = {"tail": 1, "checkpoints": (Point(1, 1),), "account": "team"}
    for letter in "abc":
        last = await save(store, letter, is_branch=True, content=content)
    await store.close()
    reopened = await open_store(memory=10_000, disk=250)
    assert [(await restored(reopened, snapshot)).strip() for snapshot in listed(reopened)] == [b"b", b"c"]
    found = listed(reopened)[-1]
    assert (found.content, found.content.account, found.is_branch) == (last.content, "team", True)


async def test_a_match_costs_a_fetch_only_while_it_has_no_file(open_store):
    store = await open_store(memory=1000, disk=1000)
    snapshot = await save(store, "abc")
    await store.flush("m")
    (on_disk,) = store.match("f", Prefix("", b"abd", 3), Resume.ANYWHERE)
    await restored(store, snapshot)
    (in_memory,) = store.match("f", Prefix("", b"abd", 3), Resume.ANYWHERE)
    assert (on_disk.start, on_disk.fetch_seconds > 0, in_memory.fetch_seconds) == (Point(2, 2), True, 0)


async def test_a_later_turn_supersedes_an_earlier_one_but_no_branch_point_or_sibling(open_store):
    store = await open_store(memory=1000, disk=0)
    await save(store, "system", is_branch=True)
    await save(store, "system bob reply", content={"tail": 5})
    for text in ("system ann reply", "system ann REPLY more reply", "system ann REPLY more reply and reply"):
        await save(store, text, content={"tail": 5})
    assert texts(store) == ["system", "system ann REPLY more reply and reply", "system bob reply"]


@pytest.mark.parametrize("reported", [0, 200, None])
async def test_a_save_that_fell_short_or_was_never_made_leaves_nothing(open_store, tmp_path, reported):
    store = await open_store(memory=0, disk=1000)
    with store.insert(described("a", 100), exactly=True) as insertion:
        assert reported is None or not store.commit(insertion, reported)
    await store.close()
    assert (texts(store), list(tmp_path.rglob("*.kv"))) == ([], [])


async def test_a_snapshot_that_is_forgotten_while_its_server_writes_leaves_nothing(open_store, tmp_path):
    store = await open_store(memory=1000, disk=1000)
    with store.insert(described("a", 100), exactly=True) as insertion:
        forgetting = asyncio.create_task(store.forget(lambda content: True))
        await eventually(lambda: not texts(store))
        insertion.path.write_bytes(b"a" * 100)
        assert not store.commit(insertion, 100)
    await forgetting
    assert list(tmp_path.rglob("*.kv")) == []


async def test_old_snapshots_make_way_on_a_disk_that_is_smaller_than_its_limit(open_store, tmp_path, monkeypatch):
    def usage(_):
        used = 0
        for file in tmp_path.glob("snap*/*/*.kv"):
            with contextlib.suppress(FileNotFoundError):  # A tier's thread removes files meanwhile.
                used += file.stat().st_size
        return SimpleNamespace(total=400, free=400 - used)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    store = await open_store(memory=100, disk=10**9)
    for letter in "abcde":
        await save(store, letter)
        await store.flush("m")
        await store.forget(lambda content: False)
    assert texts(store) == ["c", "d", "e"]  # A fourth would leave nothing free.


@pytest.mark.parametrize(
    ("disk", "size", "free", "limit"), [(None, 1, 900, 20), (None, 5, 905, 80), (None, 5, 105, 50), (9 * GB, 5, 905, 9)]
)
async def test_the_default_limit_suits_the_model_and_the_free_space(open_store, monkeypatch, disk, size, free, limit):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1000 * GB, free=free * GB))
    store = await open_store(memory=0, disk=disk)
    with store.insert(described("a", size * GB), exactly=True):
        assert store.status()["disk"]["limit"] == limit * GB


async def test_a_file_that_cannot_be_opened_just_now_is_not_taken_for_damaged(open_store, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    store = await open_store(memory=1000, disk=1000)
    snapshot = await save(store, "a")
    await store.flush("m")
    with monkeypatch.context() as patch:
        patch.setattr(SnapshotFolder, "_open", refuse)
        assert not await restored(store, snapshot)
    assert await restored(store, snapshot)


async def test_any_flipped_bit_of_a_manifest_is_a_miss(open_store, tmp_path):
    await save(store := await open_store(memory=0, disk=1000), "a")
    await store.close()
    (manifest,) = tmp_path.rglob("*.json")
    good = manifest.read_bytes()
    for at in range(len(good)):
        manifest.write_bytes(good[:at] + bytes([good[at] ^ 1 << at % 7]) + good[at + 1 :])
        assert not SnapshotFolder(tmp_path).read()
    manifest.write_bytes(orjson.dumps(orjson.loads(good)))
    assert len(SnapshotFolder(tmp_path).read()) == 1


async def test_a_snapshot_from_the_future_is_not_kept_for_ever(open_store, tmp_path):
    await save(store := await open_store(memory=1000, disk=200), "a")
    await store.close()
    os.utime(next(tmp_path.rglob("*.json")), (time.time() + 10**8,) * 2)
    store = await open_store(memory=1000, disk=200)
    for letter in "bc":
        await save(store, letter)
    await store.close()
    assert texts(store) == ["b", "c"]


async def test_folders_that_were_removed_are_made_again(open_store, tmp_path):
    store = await open_store(memory=100, disk=1000)
    for folder in (store.folder.parent, tmp_path / "snapshots"):
        shutil.rmtree(folder)
    for letter in "ab":
        await save(store, letter)
    await store.close()
    assert len(SnapshotFolder(tmp_path).read()) == 2


async def test_the_disk_is_read_and_written_off_the_event_loop(open_store, monkeypatch):
    threads = {}

    def watched(name, method):
        return lambda *arguments: (threads.setdefault(name, threading.current_thread()), method(*arguments))[1]

    for name in ("read", "write_blocks", "write_manifest", "join", "remove"):
        monkeypatch.setattr(SnapshotFolder, name, watched(name, getattr(SnapshotFolder, name)))
    store = await open_store(memory=100, disk=100)
    snapshot = await save(store, "a")
    await store.flush("m")
    await restored(store, snapshot)
    await store.forget(lambda content: True)
    assert (len(threads), threading.current_thread() in threads.values()) == (5, False)


def test_the_scope_that_holds_most_loses_its_snapshots_first():
    ann = described("text", 100, scope="ann")
    bobs = [described("text", 100, scope="bob", seconds=seconds) for seconds in (7, 5, 6)]
    assert list(eviction_order([ann, *bobs], time.monotonic()))[:2] == [bobs[1], bobs[2]]


def test_a_key_gains_no_room_by_narrowing_its_scope():
    anns = [described("text", 100, scope="ann") for _ in range(2)]
    bobs = [described("text", 100, scope=f"bob {n}", seconds=9, content={"account": "bob"}) for n in range(20)]
    assert set(list(eviction_order([*anns, *bobs], time.monotonic()))[:17]) < set(bobs)
