"""A long background prompt gives way to a person, and then ends."""

import asyncio

import pytest

from tests.simulation.process import SCOPE
from tests.simulation.test_staged import backend, chat, stage
from tests.simulation.traffic import NIGHT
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
