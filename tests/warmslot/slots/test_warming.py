"""Conversations are evaluated again in idle time when their snapshots no longer suit the servers."""

import asyncio

import pytest

from tests.support.in_process import eventually
from tests.support.snapshots import listed
from warmslot.slots import warming

NEW_SETTINGS = {"env": {"RELEASE": "next"}}
ANN = {"X-Warmslot-Scope": "ann"}


def story(name):
    return f"{name} walks past the mill. " * 60


@pytest.fixture(autouse=True)
def short_lulls(monkeypatch):
    monkeypatch.setattr(warming, "LULL_SECONDS", 0.02)


@pytest.fixture
def ended(monkeypatch):
    """An entry for each load whose warming has ended."""
    loads = []
    run = warming.Warming.run

    async def noted(self):
        await run(self)
        loads.append(self)

    monkeypatch.setattr(warming.Warming, "run", noted)
    return loads


async def change(warmslot, keys):
    """The model is loaded with these keys, though nothing is cached by that."""
    await warmslot.reload(models={"chat": warmslot.config["models"]["chat"] | keys})
    await warmslot.post("/tokenize", {"content": "Hello"})


async def is_warm(warmslot, name, headers=None):
    _, answer = await warmslot.chat(story(name), "Yes", "And then?", headers=headers)
    return answer["timings"]["cache_n"] > 300


def current(warmslot):
    fingerprint = warmslot.deployment.local.launched.fingerprint
    return [one for one in listed(warmslot.engine.resources.store) if one.fingerprint == fingerprint]


async def test_only_plain_text_is_warmed_in_its_own_scope_and_keeps_its_date(serve, ended):
    warmslot = await serve()
    await warmslot.chat(story("Ann"), headers=ANN)
    await warmslot.post("/completion", {"prompt": [70, 71] * 200, "n_predict": 1})
    await warmslot.post("/completion", {"prompt": story("Shifted"), "n_cache_reuse": 16, "n_predict": 1})
    await change(warmslot, NEW_SETTINGS)
    await eventually(lambda: len(ended) == 2)

    (new,) = current(warmslot)
    old = next(one for one in listed(warmslot.engine.resources.store) if one.content.scope == new.content.scope)
    assert old is not new
    assert (new.used, new.returns) == (old.used, old.returns)
    assert not await is_warm(warmslot, "Ann")
    assert await is_warm(warmslot, "Ann", ANN)


async def test_the_most_valuable_come_first_and_the_budget_ends_it(serve, ended, monkeypatch):
    monkeypatch.setattr(warming, "MAX_CONVERSATIONS", 1)
    warmslot = await serve({"slots": 1})
    for name in ("Ann", "Bob", "Cat"):
        await warmslot.chat(story(name))
    await eventually(lambda: len(current(warmslot)) == 2)
    next(one for one in current(warmslot) if b"Bob" in one.content.text).seconds = 1000
    await change(warmslot, NEW_SETTINGS)
    await eventually(lambda: len(ended) == 2)
    assert [await is_warm(warmslot, name) for name in ("Ann", "Bob", "Cat")] == [False, True, False]

    monkeypatch.setattr(warming, "BUDGET_SECONDS", 0)
    await change(warmslot, {"env": {}, "slots": 2})
    await eventually(lambda: len(ended) == 3)
    assert not current(warmslot)


async def test_nothing_is_warmed_under_another_template(serve, ended):
    warmslot = await serve()
    await warmslot.chat(story("Ann"))
    await change(warmslot, NEW_SETTINGS | {"args": ["--chat-template", "{{ messages[0].content }}!"]})
    await eventually(lambda: len(ended) == 2)
    assert not current(warmslot)


async def test_no_model_is_loaded_for_it(serve):
    warmslot = await serve({"preload": False})
    await warmslot.chat(story("Ann"))
    await warmslot.post("/admin/unload", {})
    await warmslot.reload(models={"chat": warmslot.config["models"]["chat"] | NEW_SETTINGS})
    await asyncio.sleep(10 * warming.LULL_SECONDS)
    assert warmslot.deployment.events["load"] == 1


@pytest.mark.parametrize("is_deleted", [False, True])
async def test_it_gives_way_after_one_step_and_goes_on_unless_the_text_was_deleted(
    serve, ended, monkeypatch, is_deleted
):
    warmslot = await serve({"slots": 1})
    await warmslot.chat(story("Ann"))
    monkeypatch.setattr(warming, "STEP_SECONDS", 0)
    in_step, may_go_on = asyncio.Event(), asyncio.Event()

    class HeldPrefill(warming.Prefill):
        async def run(self, must_stop):
            in_step.set()
            await may_go_on.wait()
            return await super().run(must_stop)

    monkeypatch.setattr(warming, "Prefill", HeldPrefill)
    await change(warmslot, NEW_SETTINGS)
    await in_step.wait()
    monkeypatch.setattr(warming, "LULL_SECONDS", 2)
    request = warmslot.send("Hello")
    await eventually(lambda: warmslot.deployment.local.slots.scheduler.waiting)
    may_go_on.set()
    assert (await request)[0] == 200
    events = warmslot.deployment.events
    assert (events["warmed_tokens"], current(warmslot)) == (warming.LEAST_STEP_TOKENS, [])

    if is_deleted:
        await warmslot.engine.resources.store.forget(lambda content: b"Ann" in content.text)
    warmslot.engine.resources.store.quiet_seconds = 0
    monkeypatch.setattr(warming, "LULL_SECONDS", 0.02)
    await eventually(lambda: len(ended) == 2)
    assert await is_warm(warmslot, "Ann") != is_deleted


async def test_measured_rates_outlast_a_restart(serve):
    warmslot = await serve({"slots": 1})
    for name in ("Ann", "Bob", "Ann"):
        await warmslot.chat(story(name))
    await warmslot.record(3)
    costs = warmslot.deployment.local.slots.costs
    await warmslot.stop()
    assert costs.can_price_restores

    warmslot = await serve({"slots": 1, **NEW_SETTINGS})
    await warmslot.post("/tokenize", {"content": "Hello"})
    recalled = warmslot.deployment.local.slots.costs
    assert (recalled.prefill.value, recalled.restore.samples) == (costs.prefill.value, costs.restore.samples)
    assert not recalled.prefill.is_measured  # The watchdog must not take a slower setting for a hang.
