"""A long background prompt gives way to a person, and then ends."""

import asyncio
import os

import pytest

from tests.simulation.process import SCOPE
from tests.simulation.test_staged import backend, chat, stage
from tests.simulation.traffic import NIGHT
from warmslot.errors import RequestError
from warmslot.plugin import Request


@pytest.mark.parametrize("slots", [1, 2])
def test_a_long_prompt_waits_for_a_person_s_reply(slots):
    async def script(world):
        await chat(world, "ann " * 100, tokens=3)  # So that the rates are known.
        await world.rest()
        SCOPE.set("")
        request = Request(body={"messages": [{"role": "user", "content": "job " * 800}], "tokens": 1}, caller=NIGHT)
        batch = asyncio.create_task(world.engine.answer(request))
        await asyncio.sleep(1)
        (grant,) = backend(world).slots.scheduler.replicas[0].running
        left = grant.unevaluated
        await chat(world, "Hi", tokens=12)
        assert grant.unevaluated >= left - 64 > 500  # The step that had begun.
        assert grant.must_pause.is_set() == (slots == 1)
        await batch

    stage(script, slots=slots, token_seconds=0.02)


def test_a_call_to_a_model_that_has_been_unloaded_fails_and_does_not_wait():
    async def script(world):
        await chat(world, "Hi")
        model = backend(world).model
        await world.engine.registry.unload(world.engine.deployments["first"])
        with pytest.raises(RequestError, match="unloaded"):
            await asyncio.wait_for(model.tokenize("Hi"), 100)

    stage(script)


def job(world, text, tokens):
    SCOPE.set("")
    body = {"messages": [{"role": "user", "content": text}], "tokens": tokens, "thoughts": 3}
    return asyncio.create_task(world.engine.answer(Request(body=body, model="first", caller=NIGHT)))


@pytest.mark.parametrize("ending", ["goes on", "leaves", "gets more slots", "is changed"])
def test_a_batch_lets_its_model_go_for_a_person_s_and_waits_until_that_is_quiet(ending):
    async def script(world):
        batch = [job(world, name * 20, 100) for name in ("a ", "b ", "c ")]
        await asyncio.sleep(1)
        for _ in range(5):
            await chat(world, "Hey!", model="second")
            await asyncio.sleep(5)
            assert not backend(world)
            assert not any(one.done() for one in batch)
        assert world.engine.deployments["second"].events["load"] == 1
        if ending == "leaves":
            batch.pop(0).cancel()
        elif ending == "gets more slots":
            world.scenario.layout = world.scenario.layout | {"slots": 3}
            await world.engine.reconfigure(world.scenario.config(world.folder))
        elif ending == "is changed":
            os.utime(world.engine.deployments["first"].config.model, (1, 1))
        replies = await asyncio.gather(*batch, return_exceptions=True)
        if ending == "is changed":
            assert [error.status for error in replies] == [503] * 3
        else:
            again = await job(world, "b " * 20, 100)
            assert (replies[-2].reasoning, replies[-2].content) == (again.reasoning, again.content)

    stage(script, models=("first", "second"), token_seconds=0.02)
