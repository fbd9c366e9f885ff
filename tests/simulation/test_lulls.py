"""What is saved and restored while nobody waits, on a virtual clock."""

import asyncio
import random
import statistics
from collections import Counter

import pytest

from tests.simulation.test_staged import backend, chat, stage
from tests.support.snapshots import listed
from warmslot.cache.transfer import Transfer
from warmslot.llamacpp.capabilities import Resume
from warmslot.scheduler import clearing
from warmslot.slots.lulls import Lulls

PAUSE = 6
KINDS = [Resume.ANYWHERE, Resume.CHECKPOINTS]


class Chat:
    def __init__(self, world, name, tokens=300):
        self.world = world
        self.texts = [f"{name:4}" * tokens]

    async def turn(self, **fields):
        """Returns the transfers that it waited for. A later turn must be warm."""
        before = Counter(events(self.world))
        reply = await chat(self.world, *self.texts, **fields)
        assert len(self.texts) == 1 or reply.prompt_tokens - reply.cached_tokens < 20
        self.texts += [reply.content, "More"]
        return set(events(self.world) - before) & {"save", "restore"}


def events(world):
    return backend(world).slots.events


@pytest.mark.parametrize("resume", KINDS)
def test_chats_that_take_turns_find_themselves_in_the_slot(resume):
    async def script(world):
        chats = [Chat(world, "ann"), Chat(world, "bob")]
        waits = []
        for turn in range(7):
            waits.append(await chats[turn % 2].turn(thoughts=2))
            await asyncio.sleep(PAUSE)
        assert waits == [set(), {"save"}, {"restore"}, set(), set(), set(), set()]

    stage(script, slots=1, resume=resume)


def test_chats_that_take_turns_in_a_full_unified_cache_wait_for_nothing():
    async def script(world):
        chats = [Chat(world, "ann", 600), Chat(world, "bob", 600)]
        for turn in range(6):
            waited = await chats[turn % 2].turn()
            assert turn < 3 or not waited
            await asyncio.sleep(PAUSE)

    stage(script, layout={"slots": 4, "shared_context": 1024})


def test_a_swap_is_made_ahead_when_memory_holds_only_one_of_the_two():
    async def script(world):
        chats = [Chat(world, "ann"), Chat(world, "bob")]
        for turn in range(6):
            waited = await chats[turn % 2].turn()
            assert turn < 3 or not waited
            await asyncio.sleep(PAUSE)
            status = world.store.status()
            assert status["memory"]["bytes"] <= 30_000
            assert not status["disk"]["written"]

    stage(script, slots=1, cache={"memory": 30_000, "disk": 10**6})


@pytest.mark.parametrize(
    "earlier", [[], ["bob", "bob", "ann", "ann"]], ids=["at once", "after a new chat that went on"]
)
def test_a_chat_is_back_after_each_title(earlier):
    async def script(world):
        backend(world).slots.costs.restore = Transfer(guess=1e-6)  # So that size counts for more than a call.
        main = Chat(world, "ann", 900)
        chats = {"ann": main, "bob": Chat(world, "bob", 900)}
        for name in [*earlier, "ann"]:
            await chats[name].turn()
        for number in range(3):
            await Chat(world, f"t{number}", 20).turn()
            await asyncio.sleep(PAUSE)
            assert not await main.turn()

    stage(script, slots=1)


def test_a_lone_chat_is_never_saved_early():
    async def script(world):
        lone = Chat(world, "ann")
        for _ in range(4):
            await lone.turn()
            await asyncio.sleep(PAUSE)
        await chat(world, lone.texts[0], "Another reply.", "An edit")
        await asyncio.sleep(PAUSE)
        assert not events(world)["early_save"]

    stage(script, slots=1)


def test_a_chat_that_has_had_the_slot_to_itself_for_a_while_is_no_longer_saved_early():
    async def script(world):
        await Chat(world, "ann").turn()
        later = Chat(world, "bob")
        for _ in range(6):
            await later.turn()
            await asyncio.sleep(PAUSE)
        assert (events(world)["early_save"], events(world)["early_restore"]) == (1, 0)

    stage(script, slots=1)


def test_a_save_waits_until_the_quiet_has_outlasted_it():
    async def script(world):
        for name in ("ann", "bob"):
            await Chat(world, name).turn()
        costs = backend(world).slots.costs
        costs.save = Transfer(guess=3 / costs.snapshot_bytes(backend(world).held()[0]))
        await asyncio.sleep(2.9)
        assert not events(world)["early_save"]
        await asyncio.sleep(1)
        assert events(world)["early_save"] == 1

    stage(script, slots=1)


def test_nothing_is_saved_early_without_a_folder_in_ram():
    async def script(world):
        world.store._is_in_ram = False
        for name in ("ann", "bob"):
            await Chat(world, name).turn()
        await asyncio.sleep(PAUSE)
        assert len(world.saved) == 1

    stage(script, slots=1)


def test_an_early_copy_is_the_first_to_go_until_its_slot_is_taken():
    async def script(world):
        for name in ("ann", "bob"):
            await Chat(world, name).turn()
        await asyncio.sleep(PAUSE)
        assert [snapshot.is_stale for snapshot in listed(world.store)] == [False, True]
        assert not await Chat(world, "cat").turn()
        assert [snapshot.is_stale for snapshot in listed(world.store)] == [False, False]

    stage(script, slots=1)


def test_the_last_chat_is_restored_after_a_start_and_that_is_no_use_of_it():
    async def script(world):
        chats = [Chat(world, "ann"), Chat(world, "bob")]
        for one in chats:
            await one.turn()
        await world.shut_down()
        await world.start()
        used = [snapshot.used for snapshot in listed(world.store)]
        await asyncio.sleep(PAUSE)
        assert [snapshot.used for snapshot in listed(world.store)] == used
        assert not await chats[1].turn()

    stage(script, slots=1)


def test_a_request_that_comes_during_an_early_save_stays_in_its_slot():
    async def script(world):
        backend(world).slots.costs.save = Transfer(guess=1e-5)  # Or bob would evict ann, to reuse one token.
        chats = [Chat(world, name) for name in ("ann", "bob", "cat")]
        for one in chats:
            await one.turn()
        await world.clock.until("save", PAUSE)
        assert "restore" not in await chats[1].turn()
        assert events(world)["early_save"] == 1

    stage(script, transfer_seconds=0.5)


@pytest.mark.parametrize(("cell_seconds", "held"), [(0, 4), (2e-6, 1)])
def test_idle_slots_are_emptied_for_a_newcomer_only_if_they_slow_it(cell_seconds, held):
    async def script(world):
        chats = [Chat(world, name, 700) for name in ("ann", "bob", "cat", "dan")]
        for one in chats:
            await one.turn()
            await world.rest()
        assert len(backend(world).held()) == held
        for one in chats:
            await one.turn()

    stage(script, layout={"slots": 4, "shared_context": 4096}, token_seconds=0.001, cell_seconds=cell_seconds)


def test_large_idle_slots_are_emptied_until_replies_have_shown_that_they_cost_nothing(monkeypatch):
    monkeypatch.setattr(clearing, "MIN_TRIAL_BYTES", 1000)

    async def script(world):
        chats = [Chat(world, name, 700) for name in ("ann", "bob", "cat", "dan")]
        for one in chats[:3]:
            await one.turn()
            assert len(backend(world).held()) == 1
        for one in chats:
            await world.rest()
            await one.turn()
        assert len(backend(world).held()) == 4

    stage(script, layout={"slots": 4, "shared_context": 8192}, token_seconds=0.001, cell_seconds=0)


def test_a_reply_is_not_paused_for_the_room_of_one_that_has_ended():
    async def script(world):
        chats = [Chat(world, name, 700) for name in ("ann", "bob", "cat", "dan")]
        for one in chats * 4:
            await one.turn()
        assert not events(world)["pause"]

    stage(script, layout={"slots": 4, "shared_context": 8192}, token_seconds=0.001)


def waits_under_random_arrivals(seed):
    waits = []

    async def script(world):
        arrivals = random.Random(seed)
        chats = [Chat(world, f"c{number}", 100) for number in range(2 + seed)]
        for _ in range(60):
            await asyncio.sleep(arrivals.expovariate(1 / 3))
            started = world.clock.now
            await arrivals.choice(chats).turn()
            waits.append(world.clock.now - started)

    stage(script, slots=1, transfer_seconds=0.5, token_seconds=0.02)
    return waits[10:]


@pytest.mark.parametrize("seed", range(2))
def test_under_random_arrivals_lulls_make_the_95th_percentile_no_worse(seed, monkeypatch):
    with_lulls = waits_under_random_arrivals(seed)
    monkeypatch.setattr(Lulls, "run", lambda self: asyncio.sleep(0))
    without = waits_under_random_arrivals(seed)
    assert statistics.quantiles(with_lulls, n=20)[-1] <= 1.01 * statistics.quantiles(without, n=20)[-1]
    assert statistics.mean(with_lulls) < statistics.mean(without)
