import pytest

from warmslot.cache.store import SnapshotStore


@pytest.fixture
async def open_store(tmp_path):
    stores = []

    async def make(memory, disk, **options):
        runtime = tmp_path / f"runtime{len(stores)}"
        runtime.mkdir()
        stores.append(store := SnapshotStore(runtime, memory=memory, **options))
        if disk != 0:
            await store.open_disk(tmp_path, disk)
        return store

    yield make
    for store in stores:
        await store.close()
