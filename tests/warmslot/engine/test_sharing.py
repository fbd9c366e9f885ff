"""Several keys on one slot: their order, their places in the queue, and their tokens a day."""

import asyncio

from tests.support.in_process import eventually, slot_states

KEYS = [{"key": "boss-secret", "admin": True}, *({"key": f"{name}-secret", "name": name} for name in ("ann", "bob"))]
ENDLESS = {"max_tokens": 1000, "fake_pause": 0.01}


def key(name):
    return {"x-api-key": f"{name}-secret"}


async def occupied(serve, keys=KEYS, **settings):
    """Warmslot, and the request that holds its only slot."""
    proxy = await serve({"slots": 1}, api_keys=keys, **settings)
    proxy.client.session.headers.update(key("boss"))
    running = proxy.send("First", **ENDLESS)
    await proxy.until(lambda status: slot_states(status) == ["decode"])
    return proxy, running


async def queued(proxy, count, *calls):
    tasks = [asyncio.create_task(call) for call in calls]
    await proxy.until(lambda status: status["waiting"] == count)
    return tasks


def callers(proxy):
    return [record.caller for record in proxy.engine.request_log.recent if record.status == 200]


async def test_many_prompts_in_a_call_neither_fill_the_queue_nor_go_first(serve):
    proxy, running = await occupied(serve, limits={"queue": 16})
    body = {"prompt": [f"Prompt {number}" for number in range(8)], "max_tokens": 1}
    (older,) = await queued(proxy, 8, proxy.post("/v1/completions", body, key("ann")))
    (newer,) = await queued(proxy, 16, proxy.post("/v1/completions", body, key("ann")))
    assert (await proxy.chat("One more", headers=key("ann")))[0] == 429
    assert (await proxy.post("/tokenize", {"content": "a"}, key("bob")))[0] == 200

    short = proxy.send("Hi", headers=key("bob"))
    status, answer = await newer
    assert (status, answer["error"]["code"], "gave way" in answer["error"]["message"]) == (429, "queue_full", True)
    await proxy.until(lambda status: status["waiting"] == 9)
    running.cancel()
    assert [(await call)[0] for call in (short, older)] == [200, 200]
    assert "bob" in callers(proxy)[:2]
    await eventually(lambda: not proxy.deployment.admitted)


async def test_a_user_gives_way_only_within_its_key_and_equals_not_at_all(serve):
    proxy, running = await occupied(serve, limits={"queue": 3})
    await queued(proxy, 1, proxy.chat("Hi", headers=key("bob")))
    batch = await queued(proxy, 3, *(proxy.chat("Hi", headers=key("ann"), user="batch") for _ in range(2)))
    assert (await proxy.chat("Hi", headers=key("bob"), user="other"))[0] == 429
    person = proxy.send("Hi", headers=key("ann"), user="person")
    await asyncio.wait(batch, return_when=asyncio.FIRST_COMPLETED)
    running.cancel()
    assert [status for status, _ in await asyncio.gather(person, *batch)] in ([200, 200, 429], [200, 429, 200])


async def test_a_quiet_key_saves_up_no_credit_beside_a_shared_prompt(serve, tmp_path):
    (tmp_path / "shared.txt").write_text("Be brief. " * 50)
    proxy = await serve({"slots": 1, "shared_prompts": ["shared.txt"]}, api_keys=KEYS)
    proxy.client.session.headers.update(key("boss"))
    await eventually(lambda: proxy.engine.resources.store.status()["count"])

    def ask(name, letter):
        return proxy.chat(letter * 2000, headers=key(name))

    for letter in "abcdefghij":
        await ask("ann", letter)
    running = proxy.send("First", **ENDLESS)
    await proxy.until(lambda status: slot_states(status) == ["decode"])
    calls = await queued(proxy, 12, *(ask(name, letter) for letter in "klmnop" for name in ("bob", "ann")))
    running.cancel()
    await asyncio.gather(*calls)
    assert "ann" in callers(proxy)[10:14]


async def test_a_long_list_to_embed_is_charged_batch_by_batch(serve):
    proxy, running = await occupied(serve)
    inputs = {"input": ["word " * 40] * 640}
    calls = await queued(proxy, 1, proxy.post("/v1/embeddings", inputs, key("ann")))
    calls += await queued(proxy, 9, *(proxy.chat(f"{n}" * 400, headers=key("bob")) for n in range(8)))
    running.cancel()
    assert {status for status, _ in await asyncio.gather(*calls)} == {200}
    await eventually(lambda: len(callers(proxy)) == 9)
    assert callers(proxy) == [*["bob"] * 8, "ann"]


async def test_a_full_queue_makes_room_in_front_of_a_remote_worker(in_process):
    proxy = await in_process.start({"urls": [await in_process.bare_server()]}, api_keys=KEYS, limits={"queue": 0})
    never = asyncio.Event()

    async def wait_at_worker(path, body, listener, headers):
        if "Batch" in str(body):
            await never.wait()
        await stream(path, body, listener, headers)

    (worker,) = proxy.deployment.backend.router.workers.values()
    stream, worker.stream = worker.stream, wait_at_worker
    batch = [proxy.send(f"Batch {number}", headers=key("ann")) for number in range(proxy.deployment.slots)]
    await eventually(lambda: sum(bool(ctx.lease) for ctx in proxy.deployment.admitted) == len(batch))
    assert (await proxy.chat("Hi", headers=key("bob")))[0] == 200
    never.set()
    assert sorted(status for status, _ in await asyncio.gather(*batch)) == [200, 200, 200, 429]


async def test_tokens_a_day_stop_what_is_queued_too(serve):
    proxy, running = await occupied(serve, [*KEYS[:2], KEYS[2] | {"tokens_per_day": 150}])
    calls = await queued(proxy, 6, *(proxy.chat(f"{n}" * 400, headers=key("bob")) for n in range(6)))
    running.cancel()
    statuses = [status for status, _ in await asyncio.gather(*calls)]
    assert statuses.count(200) in (2, 3)  # A slot may pass on before the count is in.
    async with proxy.client.post("/v1/embeddings", json={"input": "a"}, headers=key("bob")) as response:
        assert (response.status, (await response.json())["error"]["code"]) == (429, "token_limit_exceeded")
        assert 0 < int(response.headers["Retry-After"]) <= 24 * 3600
    assert (await proxy.chat("Hi", headers=key("ann")))[0] == 200
    assert (await proxy.get("/v1/usage", key("bob")))[1]["totals"]["requests"] == statuses.count(200)


async def test_background_requests_neither_fill_the_queue_nor_go_first(serve):
    night = {"key": "night-secret", "name": "night", "background": True}
    proxy = await serve({"slots": 1}, api_keys=[*KEYS, night], limits={"queue": 1})
    proxy.client.session.headers.update(key("boss"))
    running = proxy.send("First", headers=key("night"), grammar='root ::= "a"+', **ENDLESS)
    await proxy.until(lambda status: slot_states(status) == ["decode"])
    (waiting,) = await queued(proxy, 1, proxy.chat("Second", headers=key("night")))
    first = proxy.send("Hi", headers=key("ann"))
    assert (await waiting)[0] == 429
    (second,) = await queued(proxy, 2, proxy.chat("Hi", headers=key("bob")))
    assert (await proxy.chat("Third", headers=key("ann")))[0] == 429
    running.cancel()
    assert [(await call)[0] for call in (first, second)] == [200, 200]
