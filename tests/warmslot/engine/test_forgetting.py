"""What an erase, a deletion and an unload do to snapshots and slots."""

import pytest

from benchmarks.support import models
from benchmarks.support.talk import prose
from tests.support.in_process import eventually, slot_states
from tests.support.searching import files_that_hold

SECRET = 'The "code" of the safe\nin the cellar is heliotrope 4711'
OTHER = prose("other", 100)


def files_with(text, *folders):
    return [name for name in files_that_hold(text, *folders) if name.endswith((".kv", ".json"))]


def secret_files(proxy):
    return files_with("heliotrope", proxy.folder / "state", proxy.engine.resources.store.folder)


async def is_warm(proxy, *texts, **fields):
    status, answer = await proxy.chat(*texts, **fields)
    assert status == 200, answer
    return answer["timings"]["cache_n"] > 100


@pytest.mark.parametrize("has_paused", [False, True])
async def test_an_erase_deletes_its_conversations_snapshots_and_spares_those_that_only_open_alike(serve, has_paused):
    """A pause lets the next turn's start be evaluated, with a reply that the client then replaces."""
    proxy = await serve({"slots": 1})
    await proxy.chat("Hi", "Hello", f"{SECRET} {OTHER}")
    if has_paused:
        await proxy.until(lambda status: status["events"].get("idle_slice") and not status["prefills"])
    await proxy.post("/admin/unload", {})
    await proxy.chat("Hi", "Hello", OTHER)
    assert await is_warm(proxy, "Hi", "Hello", f"{SECRET} {OTHER}", "Noted", "Thanks")
    assert secret_files(proxy)
    assert (await proxy.post("/admin/erase", {}))[0] == 200
    assert not secret_files(proxy)
    assert await is_warm(proxy, "Hi", "Hello", OTHER)


@pytest.mark.parametrize("place", ["slot", "running", "memory", "disk"])
async def test_a_deleted_response_is_in_no_snapshot_and_is_not_saved_again(serve, place):
    proxy = await serve({"slots": 1})
    await proxy.chat(OTHER)
    question = f"{SECRET}. {prose('question', 100)}"
    _, response = await proxy.post("/v1/responses", {"input": question, "max_output_tokens": 16})
    if place == "running":
        running = proxy.send(question, "Noted", "Go on", max_tokens=1000, fake_pause=0.01)
        await proxy.until(lambda status: slot_states(status) == ["decode"])
    elif place == "memory":
        await proxy.chat(prose("stranger", 100))
    elif place == "disk":
        await proxy.post("/admin/unload", {})
    assert bool(secret_files(proxy)) == (place in ("memory", "disk"))

    async with proxy.client.delete(f"/v1/responses/{response['id']}") as deleted:
        assert deleted.status == 200
    assert not secret_files(proxy)
    if place == "running":
        running.cancel()
    assert await is_warm(proxy, OTHER)
    await proxy.stop()
    assert not secret_files(proxy)


async def test_a_slot_that_was_busy_at_a_deletion_reuses_none_of_the_text(serve):
    proxy = await serve({"slots": 1})
    _, response = await proxy.post("/v1/responses", {"input": OTHER, "max_output_tokens": 16})
    running = proxy.send(OTHER, "Noted", "Go on", max_tokens=1000, fake_pause=0.01)
    await proxy.until(lambda status: slot_states(status) == ["decode"])
    async with proxy.client.delete(f"/v1/responses/{response['id']}") as deleted:
        assert deleted.status == 200
    running.cancel()
    assert not await is_warm(proxy, OTHER)


async def test_an_unload_writes_only_its_own_models_snapshots_to_disk(serve):
    model = {"slots": 1, "context": 2048}
    both = {"chat": model | {"model": models.one_layer_model()}, "other": model | {"model": models.tiny_model()}}
    proxy = await serve(models=both)
    for name, text in (("chat", SECRET), ("chat", "Next"), ("other", OTHER)):
        await proxy.chat(text, model=name)
    await proxy.post("/admin/unload", {"model": "other"})
    await eventually(lambda: len(files_with(OTHER, proxy.folder / "state")) == 2)
    assert not files_with("heliotrope", proxy.folder / "state")
    assert secret_files(proxy)
