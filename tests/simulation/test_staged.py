"""Races that the simulation has found, each staged by itself."""

import asyncio
import os
from dataclasses import replace

import pytest

from tests.simulation.process import SCOPE
from tests.simulation.scenario import CONTEXT, SYSTEM_PROMPTS
from tests.simulation.world import World
from tests.support.snapshots import listed
from warmslot.errors import RequestError
from warmslot.llamacpp.capabilities import Feature, Resume
from warmslot.pipeline.context import Endpoint
from warmslot.plugin import Request

ANN, BOB = "ann " * 100, "bob " * 100


def stage(script, *, slots=2, lost=(), resume=Resume.ANYWHERE, **settings):
    """Every invariant of a seed's run holds here too."""
    world = World(0)
    lost = dict.fromkeys([Feature.EXACT_PROMPTS, *lost], "simulated")
    capabilities = replace(world.scenario.capabilities, lost=lost, live=resume, saved=resume, blocks=True)
    plain = {"models": ("first",), "shared_prompts": [], "hook_seconds": 0, "patience": 60, "quiet_seconds": 120}
    plain |= {"layout": {"slots": slots, "context": CONTEXT}, "cache": {"memory": 10**6, "disk": 10**6}}
    world.scenario = replace(world.scenario, capabilities=capabilities, **plain | settings)
    assert not world.run(lambda: script(world)).failure, "\n".join(world.trace)


async def chat(world, *texts, tokens=1, model="first", **fields):
    """The texts are the user's and the assistant's by turns."""
    SCOPE.set("")
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return await world.engine.answer(Request(body={"messages": messages, "tokens": tokens} | fields, model=model))


def backend(world):
    return world.engine.deployments["first"].local


def test_no_request_is_pinned_to_a_slot_that_the_server_has_given_to_another():
    async def script(world):
        reply = await chat(world, ANN)
        await world.rest()
        for slot in world.processes[0].server.slots:
            slot.used = -len(slot.state.text)  # So the server takes Ann's slot next, where we expect the empty one.
        stranger = asyncio.create_task(chat(world, BOB, tokens=20))
        await world.clock.until("batch", 1)
        assert (await chat(world, ANN, reply.content, "More")).cached_tokens > 100
        await stranger

    stage(script, lost=[Feature.SNAPSHOTS])


def test_a_turn_waits_for_a_checkpoint_in_a_slot_that_is_doing_idle_prefill():
    async def script(world):
        await chat(world, ANN, thoughts=3)
        await world.clock.until("batch", 1)
        assert backend(world).slots.idle_work
        assert (await chat(world, ANN, "Another reply.", "More")).cached_tokens > 90

    stage(script, resume=Resume.CHECKPOINTS, token_seconds=0.02)


def test_an_edit_waits_for_a_checkpoint_in_a_slot_whose_reply_is_about_to_end():
    async def script(world):
        await chat(world, BOB, tokens=9)  # So that the rates are known.
        await world.rest()
        first = asyncio.create_task(chat(world, ANN * 3, tokens=9))
        slots = backend(world).slots.scheduler.replicas[0].slots
        while not any(slot.grant and slot.grant.generated for slot in slots):
            await world.clock.until("batch", 1)
        assert (await chat(world, f"{ANN * 3}PS")).cached_tokens > 250
        await first

    stage(script, resume=Resume.CHECKPOINTS, token_seconds=0.02)


@pytest.mark.parametrize("ending", [b"", b"!!"])
def test_a_snapshot_that_changes_after_its_save_is_a_miss(ending):
    async def script(world):
        await chat(world, ANN)
        await chat(world, BOB)
        (path,) = world.snapshot_files()
        path.write_bytes(path.read_bytes()[:-2] + ending)
        os.utime(path, (0, 0))
        assert (await chat(world, ANN, "Yes.", "More")).cached_tokens == 0

    stage(script, slots=1)


def test_a_snapshot_that_ends_the_server_twice_is_not_restored_again():
    async def script(world):
        for text in (ANN, BOB):
            await chat(world, text)
        ((name, (model, state, files)),) = world.saved.items()
        world.saved[name] = model, state, [files[0] + b"To the server the file seems cut."]
        with pytest.raises(RequestError, match="stopped answering"):
            await chat(world, ANN, "Yes.", "More")
        assert (await chat(world, ANN, "Yes.", "Once more")).cached_tokens == 0

    stage(script, slots=1)


def test_a_save_that_an_unload_cancels_leaves_no_file():
    async def script(world):
        await chat(world, ANN)
        await world.clock.until("save", 9)
        await world.engine.registry.unload(world.engine.deployments["first"])
        await world.rest()
        assert (len(world.saved), len(listed(world.store))) == (2, 1)

    stage(script, quiet_seconds=1, transfer_seconds=0.05)


def test_a_shared_prompt_is_made_ready_once_an_outage_is_over():
    async def script(world):
        world.faults.bad_starts = 1
        world.processes[0].crash()
        await asyncio.sleep(60)
        assert [snapshot.content.scope for snapshot in listed(world.store)] == ["shared"]

    stage(script, shared_prompts=[SYSTEM_PROMPTS[2]])


def test_an_erase_waits_for_embeddings_which_may_be_in_any_slot():
    async def script(world):
        request = Request(body={"input": ["text"] * 9}, kind="pooling")
        embedding = asyncio.create_task(world.engine.answer(request, Endpoint.EMBEDDINGS))
        await world.clock.until("batch", 1)
        await backend(world).eraser.erase_slot(0, 0)
        assert embedding.done()

    stage(script)


def test_an_erase_whose_client_leaves_keeps_its_slot_until_the_server_is_done():
    async def script(world):
        erasing = asyncio.create_task(backend(world).eraser.erase_slot(0, 0))
        await world.clock.until("call", 1)
        erasing.cancel()
        await asyncio.wait([erasing])
        assert not backend(world).slots.scheduler.has_idle_slots

    stage(script, slots=1)


def test_a_snapshot_that_is_discarded_while_others_are_adopted_leaves_no_manifest():
    async def script(world):
        for text in (ANN, BOB):
            await chat(world, text)
        await world.engine.registry.unload(world.engine.deployments["first"])
        await world.rest()
        first, last = listed(world.store)
        adopting = asyncio.create_task(world.store.adopt(first.fingerprint, "another"))
        await world.clock.until("thread", 1)
        world.store.evict(last)
        await adopting

    stage(script)


def test_a_shared_prompt_makes_do_with_the_snapshot_of_a_slot_that_held_it():
    async def script(world):
        await asyncio.sleep(10)
        await world.engine.registry.unload(world.engine.deployments["first"])
        await world.rest()
        (snapshot,) = listed(world.store)
        snapshot.is_branch = False  # As when a slot is saved after the prompt's own save has failed.
        await chat(world, ANN)
        await asyncio.sleep(10)
        assert snapshot in world.store._inventory.locks

    stage(script, shared_prompts=[SYSTEM_PROMPTS[2]])


def test_a_request_that_ends_before_its_tokens_are_counted_leaves_the_estimates_alone():
    async def script(world):
        leaving = asyncio.create_task(chat(world, ANN * 5, tokens=20))
        await world.clock.until("batch", 1)
        leaving.cancel()
        await world.rest()
        assert backend(world).slots.costs.tokens_per_byte.value == pytest.approx(1 / 4, rel=0.01)

    stage(script, lost=[Feature.PROGRESS])


def test_a_load_that_fails_during_a_reload_is_not_held_against_the_new_settings():
    async def script(world):
        failing = asyncio.create_task(chat(world, ANN, model="second"))
        await world.clock.until("call", 1)
        world.processes[-1].freeze()
        world.scenario.layout["slots"] += 1
        await world.engine.reconfigure(world.scenario.config(world.folder))
        await asyncio.gather(failing, return_exceptions=True)
        assert (await chat(world, ANN, model="second")).content

    stage(script, models=("first", "second"))
