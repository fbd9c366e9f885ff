"""How leases evict, copy and try again, each staged by itself."""

import asyncio

from tests.simulation.scenario import CONTEXT
from tests.simulation.test_staged import ANN, BOB, backend, chat, stage
from warmslot.pipeline.context import Endpoint
from warmslot.plugin import Request
from warmslot.slots.snapshot_manager import SnapshotManager


def avoid_slot_of(world, text):
    """Has the next requests shun the slot that holds `text`, so that they must copy it."""
    (replica,) = backend(world).slots.scheduler.replicas
    (holder,) = (slot for slot in replica.slots if slot.content and text.encode() in slot.content.text)
    hooks = backend(world).model.hooks
    score = hooks.score_slot
    hooks.score_slot = lambda request, option: score(request, option) + 100 * (option.slot == holder.id)


def test_no_request_starts_on_room_that_a_growing_reply_is_still_clearing(monkeypatch):
    save = SnapshotManager.save

    async def script(world):
        async def slow_save(*arguments):
            world.clock.announce("eviction")
            await asyncio.sleep(1)
            await save(*arguments)

        await chat(world, ANN * 4)
        growing = asyncio.create_task(chat(world, "Go on.", tokens=600))
        await asyncio.sleep(1)
        monkeypatch.setattr(SnapshotManager, "save", slow_save)
        await world.clock.until("eviction", 60)
        monkeypatch.undo()
        await chat(world, BOB * 2, max_tokens=1)
        await growing
        assert not world.counts["slots dropped by a server"]
        assert (await chat(world, ANN * 4, "Yes.", "More")).cached_tokens > 400

    stage(script, layout={"slots": 3, "shared_context": CONTEXT}, token_seconds=0.001)


def test_a_copy_of_a_slot_restores_the_snapshot_that_covers_it_already():
    async def script(world):
        reply = await chat(world, ANN)
        await chat(world, ANN, reply.content, BOB * 6)
        await world.engine.registry.unload(world.engine.deployments["first"])
        await chat(world, ANN)
        await world.rest()
        backend(world).slots.costs.restore.guess = 1e-5  # The long snapshot now looks dearer than a copy.
        backend(world).slots.costs.restore._samples.clear()
        avoid_slot_of(world, ANN)
        assert (await chat(world, f"{ANN}PS")).cached_tokens >= 100

    stage(script, token_seconds=0.02)


def test_a_copy_that_the_store_has_no_room_for_is_not_blamed_on_a_snapshot():
    async def script(world):
        await chat(world, ANN * 3)
        await world.rest()
        avoid_slot_of(world, ANN)
        await chat(world, f"{ANN * 3}PS")
        await world.rest()
        miss = world.engine.request_log.recent[-1].miss
        assert "snapshot" not in miss.detail
        assert not backend(world).slots.events["misprediction"]

    stage(script, cache={"memory": 100, "disk": 0})


def test_each_batch_of_embeddings_has_a_second_try_of_its_own():
    async def script(world):
        request = Request(body={"input": ["text"] * 200}, kind="pooling")
        embedding = asyncio.create_task(world.engine.answer(request, Endpoint.EMBEDDINGS))
        await world.clock.until("batch", 1)
        world.processes[-1].crash()
        for _ in range(3):  # The second try, the next batch, and the one after it.
            await world.clock.until("grant", 60)
        await world.clock.until("batch", 1)
        world.processes[-1].crash()
        assert len((await embedding).extra["results"]) == 200

    stage(script)
