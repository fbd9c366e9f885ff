"""What the disk holds of files whose layout is known."""

import asyncio

import pytest

from tests.support.slot_files import rows_of, slot_file
from tests.support.snapshots import described, own_files, restored, texts
from warmslot.cache.folder import SnapshotFolder
from warmslot.prefix.prefix import SHARED_SCOPE, Point

SYSTEM = "s" * 256 + "t" * 256
ROOM = {"memory": 10**6, "disk": 10**6}
CHECKPOINTS = [(100, b"first"), (200, b"second"), (300, b"third")]


def file_of(text, **form):
    return slot_file(rows_of(text), **form)


async def stored(store, text, data=None, **fields):
    data = data or file_of(text)
    with store.insert(described(text, len(data), can_cut=True, **fields), exactly=True) as insertion:
        insertion.path.write_bytes(data)
        assert store.commit(insertion, len(data))
    await store.flush("m")
    return insertion.snapshot


def blocks_with(folder, letter):
    return [path for path in folder.glob("snapshots/v1/*.kv") if bytes([ord(letter), 1] * 8) in path.read_bytes()]


async def test_a_block_is_shared_within_a_scope_or_from_a_shared_prompt(open_store, tmp_path):
    store = await open_store(**ROOM)
    await stored(store, SYSTEM[:256], scope=SHARED_SCOPE, is_branch=True)
    for scope, question in [("ann", "a"), ("ann", "b"), ("bob", "c")]:
        snapshot = await stored(store, SYSTEM + question, scope=scope)
        assert await restored(store, snapshot) == file_of(SYSTEM + question)
    assert [len(blocks_with(tmp_path, letter)) for letter in "st"] == [1, 2]


async def test_forgetting_leaves_only_the_blocks_that_others_need(open_store, tmp_path):
    store = await open_store(**ROOM)
    kept = await stored(store, SYSTEM + "a" * 300)
    await stored(store, SYSTEM + "b" * 300)
    await store.forget(lambda content: b"b" in content.text)
    assert {path.name for path in tmp_path.glob("snapshots/*/*")} == own_files(store)
    assert (blocks_with(tmp_path, "b"), await restored(store, kept)) == ([], file_of(SYSTEM + "a" * 300))
    await store.forget(lambda content: True)
    assert (list(tmp_path.rglob("*.kv")), store.status()["disk"]["bytes"]) == ([], 0)


async def test_a_conversation_that_has_grown_writes_only_its_end_even_on_a_full_disk(open_store, tmp_path):
    first = await open_store(**ROOM)
    await stored(first, SYSTEM)
    store = await open_store(memory=10**6, disk=first.status()["disk"]["bytes"] + 100)
    await stored(store, SYSTEM + "a")
    disk = store.status()["disk"]
    assert (texts(store), disk["written"]) == ([SYSTEM + "a"], disk["bytes"] - 4 * len(SYSTEM))


@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
async def test_damage_to_any_block_is_a_miss_and_the_next_save_mends_it(open_store, tmp_path, damage):
    store = await open_store(**ROOM)
    data = file_of(SYSTEM, state=b"now", checkpoints=CHECKPOINTS)
    for number in range(7):
        snapshot = await stored(store, SYSTEM, data)
        twin = await stored(store, "The same bytes", data)
        path = sorted(tmp_path.glob("snapshots/v1/*.kv"))[number]
        good = path.read_bytes()
        path.write_bytes(good[:-1] + bytes([good[-1] ^ 1] * (damage == "flip")))
        if damage == "remove":
            path.unlink()
        assert (await restored(store, snapshot), snapshot in store) == (None, False)
        await stored(store, SYSTEM, data)
        assert await restored(store, twin) == data
        await store.forget(lambda content: True)


async def test_a_file_of_an_unknown_layout_is_stored_whole(open_store, tmp_path):
    store = await open_store(**ROOM)
    snapshot = await stored(store, SYSTEM, data := file_of(SYSTEM, version=5))
    assert [path.read_bytes() for path in tmp_path.glob("snapshots/v1/*.kv")] == [data]
    assert await restored(store, snapshot) == data


@pytest.mark.parametrize("is_in_memory", [False, True])
async def test_a_conversation_that_goes_on_alone_gets_only_the_checkpoints_that_it_needs(open_store, is_in_memory):
    store = await open_store(**ROOM)
    points = tuple(Point(tokens, tokens) for tokens, _ in CHECKPOINTS)
    whole = file_of(SYSTEM, state=b"now", checkpoints=CHECKPOINTS)
    snapshot = await stored(store, SYSTEM, whole, content={"checkpoints": points})
    with store.lock(snapshot):
        assert await restored(store, snapshot, points[1:2]) == whole
    if not is_in_memory:
        await store.flush("m")
    assert await restored(store, snapshot, points[1:2]) == file_of(SYSTEM, state=b"now", checkpoints=CHECKPOINTS[1:2])
    assert snapshot.content.checkpoints == points[1:2]


@pytest.mark.parametrize("memory", [0, 10**6])
async def test_requests_share_one_join_which_outlasts_the_one_that_began_it(open_store, memory):
    store = await open_store(memory=memory, disk=10**6)
    snapshot = await stored(store, SYSTEM)
    before = store.status()
    first, *others = (asyncio.create_task(restored(store, snapshot)) for _ in range(3))
    await asyncio.sleep(0)
    first.cancel()
    assert await asyncio.gather(*others) == [file_of(SYSTEM)] * 2
    written = sum(store.status()[tier]["written"] - before[tier]["written"] for tier in ("memory", "disk"))
    assert written == len(file_of(SYSTEM))


async def test_clearing_one_model_keeps_the_blocks_that_another_needs(open_store, tmp_path):
    store = await open_store(**ROOM)
    await stored(store, SYSTEM + "a" * 20)
    await stored(store, SYSTEM + "b" * 20, model="other", fingerprint="other")
    await store.close()
    assert SnapshotFolder(tmp_path).clear("other") == 1
    assert ([one.model for one in SnapshotFolder(tmp_path).read()], blocks_with(tmp_path, "b")) == (["m"], [])


@pytest.mark.parametrize("memory", [0, 10**6])
async def test_with_no_folder_in_ram_the_servers_own_file_is_kept_and_given_back(open_store, tmp_path, memory):
    store = await open_store(memory=memory, disk=10**6, is_in_ram=False)
    points = tuple(Point(tokens, tokens) for tokens, _ in CHECKPOINTS)
    whole = file_of(SYSTEM, state=b"now", checkpoints=CHECKPOINTS)
    with store.insert(described(SYSTEM, len(whole), can_cut=True), exactly=True) as insertion:
        insertion.path.write_bytes(whole)
        written = insertion.path.stat()
        assert store.commit(insertion, len(whole))
    snapshot = insertion.snapshot
    await store.flush("m")
    (block,) = blocks_with(tmp_path, "s")
    with store.lock(snapshot):
        async with store.materialize(snapshot) as path:
            assert path.stat().st_ino == block.stat().st_ino == written.st_ino
    assert await restored(store, snapshot, points[1:2]) == block.read_bytes() == whole

    await store.flush("m")
    block.write_bytes(whole[::-1])
    assert (await restored(store, snapshot), texts(store)) == (None, [])
