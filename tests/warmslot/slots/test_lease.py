"""A slot's lifetime, with races staged on the in-process fixture."""

import asyncio
import threading

import pytest

from tests.support.in_process import eventually, slot_states
from tests.support.snapshots import listed
from warmslot.cache.folder import SnapshotFolder
from warmslot.slots.snapshot_manager import SnapshotManager

ANN, BOB = "ann " * 200, "bob " * 200
SLOW = {"max_tokens": 1000, "fake_pause": 0.01}


def reused(outcome):
    status, answer = outcome
    assert status == 200, answer
    return answer["timings"]["cache_n"]


@pytest.fixture
def held_save(monkeypatch):
    """Saves wait for `go`, once `reached` is set."""
    reached, go, save = asyncio.Event(), asyncio.Event(), SnapshotManager.save

    async def held(self, client, slot, insertion):
        if insertion.is_new and not reached.is_set():
            reached.set()
            await go.wait()
        await save(self, client, slot, insertion)

    monkeypatch.setattr(SnapshotManager, "save", held)
    return reached, go


async def test_a_lease_that_outlives_its_server_never_reaches_the_next_one(serve, monkeypatch):
    proxy = await serve({"slots": 1})
    for text in (ANN, BOB):
        await proxy.chat(text)
    await proxy.engine.resources.store.flush("chat")
    reached = threading.Event()
    go = threading.Event()
    join = SnapshotFolder.join

    def slow(*arguments):
        reached.set()
        go.wait(20)
        join(*arguments)

    monkeypatch.setattr(SnapshotFolder, "join", slow)
    returning = proxy.send(ANN, "Yes", "More")
    await eventually(reached.is_set)
    (server,) = proxy.deployment.servers
    server.process.kill()
    await eventually(lambda: server.restarts and server.up)
    stranger = proxy.send("Hello", max_tokens=50, fake_pause=0.01)
    await proxy.until(lambda status: slot_states(status) == ["decode"])
    go.set()
    # The fake aborts if a request is pinned to a busy slot.
    assert ((await stranger)[0], reused(await returning) > 190, server.restarts) == (200, True, 1)


async def test_a_lease_that_is_cancelled_before_its_save_holds_up_no_shutdown(serve, held_save):
    proxy = await serve({"slots": 1}, limits={"drain_seconds": 0})
    proxy.engine.resources.patience = 0.05
    await proxy.chat(ANN)
    evicting = proxy.send(BOB)
    await held_save[0].wait()
    await proxy.stop()
    assert (await evicting)[1]["error"]["code"] == "shutting_down"
    assert [b"ann" in path.read_bytes() for path in proxy.folder.rglob("*.kv")] == [True]


async def test_a_client_that_leaves_during_an_eviction_loses_nobody_their_state(serve, held_save):
    proxy = await serve({"slots": 1})
    await proxy.chat(ANN)
    leaving = proxy.send(BOB)
    await held_save[0].wait()
    leaving.cancel()
    await proxy.until(lambda status: not status["in_flight"])
    held_save[1].set()
    assert (await proxy.record(2)).status == 499
    assert reused(await proxy.chat(ANN, "Yes", "More")) > 190


@pytest.mark.parametrize("quirks", ["", "window"])
async def test_a_request_that_is_cancelled_at_its_grant_gives_everything_back(in_process, quirks):
    in_process.quirks.write_text(quirks)
    proxy = await in_process.start({"slots": 1})
    await proxy.chat(ANN)
    backend = proxy.deployment.local
    await eventually(lambda: not backend.slots.idle_work and backend.slots.scheduler.has_idle_slots)
    make = backend._lease

    def cancelled_at_once(ctx, grant):
        backend._lease = make
        asyncio.current_task().cancel()
        return make(ctx, grant)

    backend._lease = cancelled_at_once
    await proxy.chat(BOB)
    assert (slot_states(await proxy.status()), listed(proxy.engine.resources.store)) == (["idle"], [])
    assert reused(await proxy.chat(ANN, "Yes", "More")) > 190


async def test_a_client_that_leaves_the_queue_takes_no_slot(serve):
    proxy = await serve({"slots": 1})
    running = proxy.send(ANN, **SLOW)
    await proxy.until(lambda status: slot_states(status) == ["decode"])
    waiting = proxy.send(BOB)
    await proxy.until(lambda status: status["waiting"])
    for count, client in enumerate((waiting, running), 1):
        client.cancel()
        record = await proxy.record(count)
        assert (record.status, record.slot, record.generated_tokens > 0) == (499, (None, 0)[count - 1], count == 2)
    assert slot_states(await proxy.status()) == ["idle"]


async def test_a_server_that_hangs_while_starting_is_replaced(serve):
    proxy = await serve({"hang_seconds": 1})
    proxy.quirks.write_text("hang_at_start")
    (server,) = proxy.deployment.servers
    server.process.kill()
    status, answer = await proxy.chat("Hello")
    assert (status, "no progress" in answer["error"]["message"]) == (503, True)
    proxy.quirks.write_text("")
    await eventually(lambda: server.up)
    assert (await proxy.chat("Hello"))[0] == 200


async def test_embeddings_evict_conversations_without_losing_them(serve):
    proxy = await serve()
    for text in (ANN, BOB):
        await proxy.chat(text)
    inputs = ["x" * length for length in range(1, 200)]
    status, answer = await proxy.post("/v1/embeddings", {"input": inputs})
    assert (status, [one["embedding"] for one in answer["data"]]) == (200, [[len(text)] for text in inputs])
    assert all([reused(await proxy.chat(text, "Yes", "More")) > 190 for text in (ANN, BOB)])


async def test_an_embedding_that_kills_the_server_is_refused_in_the_end(serve):
    proxy = await serve()
    statuses = [(await proxy.post("/v1/embeddings", {"input": ["fake_crash"]}))[0] for _ in range(3)]
    assert statuses == [502, 422, 422]
