"""A Warmslot that starts before the one that has its state folder has ended."""

import time

from benchmarks.support import fake_server
from benchmarks.support.talk import prose
from tests.support.in_process import eventually
from warmslot.usage.store import UsageStore

ANN = {"x-api-key": "ann"}


async def respond(proxy, text, **fields):
    status, answer = await proxy.post("/v1/responses", {"input": text, "max_output_tokens": 2} | fields, ANN)
    assert status == 200, answer
    return answer


def spent(proxy):
    return proxy.engine.resources.usage.tokens_today("ann", time.time())


async def test_it_takes_the_folder_over_and_nothing_of_either_is_lost(make_in_process, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setenv("WARMSLOT_HOME", str(tmp_path / "home"))
    binary = fake_server.program(tmp_path)
    monkeypatch.setattr(fake_server, "program", lambda _: binary)

    async def start(name):
        (tmp_path / name).mkdir()
        proxy = make_in_process(tmp_path / name)
        return await proxy.start(state_dir=None, api_keys=[{"key": "ann", "name": "ann"}])

    monkeypatch.setattr("warmslot.usage.store.SAVE_SECONDS", 0.01)
    saved = UsageStore(tmp_path / "home/state")
    old = await start("old")
    first = await respond(old, prose("first", 200))
    await eventually(lambda: saved.read().days)
    new = await start("new")
    before = spent(old)
    assert spent(new) == before > 0
    second, third = await respond(old, "Second"), await respond(new, "Third")
    total = spent(old) + spent(new) - before

    await old.stop()
    await eventually(lambda: "has become free" in caplog.text)
    assert spent(new) == total
    went_on = await respond(new, "And?", previous_response_id=first["id"])
    assert went_on["usage"]["input_tokens_details"]["cached_tokens"] >= first["usage"]["input_tokens"] - 1
    total = spent(new)
    await new.stop()

    last = await start("last")
    assert spent(last) == total
    for answer in (first, second, third, went_on):
        assert (await last.get(f"/v1/responses/{answer['id']}", ANN))[0] == 200
