"""What is deleted is in no file, and what was refused never reaches one."""

import base64

import pytest
from typer.testing import CliRunner

from benchmarks.support import models
from benchmarks.support.talk import prose
from tests.support.searching import files_that_hold
from warmslot.cli import app
from warmslot.plugin import Plugin, hook, rewrite_text, text_of

ANN, BOB = ({"x-api-key": name} for name in ("ann", "bob"))


class Diary(Plugin):
    """It stores text under keys of its own, both before a reply and after it."""

    @hook
    def rewrite_request(self, request):
        self.storage.put(request.scope, f"before {request.id}", [text_of(one) for one in request.messages])

    @hook
    def turn_ended(self, turn):
        self.storage.put(turn.request.scope, text_of(turn.request.messages[-1])[:40], True)
        self.storage.put(turn.request.scope, "turns", (self.storage.get(turn.request.scope, "turns") or 0) + 1)


def holders(proxy, word):
    return files_that_hold(word, proxy.folder / "state", proxy.engine.resources.paths.runtime.path)


def attached(text):
    data = "data:text/plain;base64," + base64.b64encode(text.encode()).decode()
    return {"type": "input_file", "filename": "a.txt", "file_data": data}


async def respond(proxy, word, headers=None, **fields):
    content = [{"type": "input_text", "text": f"{word} {prose(word, 150)}"}, attached(f"{word} is in the file too")]
    body = {"input": [{"role": "user", "content": content}], "max_output_tokens": 2} | fields
    status, answer = await proxy.post("/v1/responses", body, headers)
    assert status == 200, answer
    return answer


async def delete(proxy, answer):
    async with proxy.client.delete(f"/v1/responses/{answer['id']}") as response:
        return response.status


async def test_a_deleted_response_is_in_no_file_and_other_conversations_stay_warm(serve):
    model = {"slots": 1, "context": 8192, "args": "--threads 1"}
    proxy = await serve(model, [Diary], llama_server=models.llama_server())
    secret = await respond(proxy, "zqsecret", instructions=prose("zqsecret rule", 300) + " zqsecret")
    await respond(proxy, "zqlater", previous_response_id=secret["id"])
    other = await respond(proxy, "zqother")
    await proxy.engine.resources.store.flush("chat")
    assert {name.rpartition(".")[2] for name in holders(proxy, "zqsecret")} >= {"json", "sqlite-wal"}

    assert [await delete(proxy, secret), await delete(proxy, secret)] == [200, 404]
    assert holders(proxy, "zqsecret") == []
    assert not [turn for turn in proxy.deployment.local.past_turns if b"zqsecret" in turn.encoded]
    assert proxy.engine.resources.database.read(("chat", "Diary", ""), [f"before {other['id'][5:]}"])
    went_on = await respond(proxy, "zqmore", previous_response_id=other["id"])
    assert went_on["usage"]["input_tokens_details"]["cached_tokens"] >= other["usage"]["input_tokens"] - 1

    # Deleted the moment that it is answered, while it is still in its slot.
    assert await delete(proxy, await respond(proxy, "zqhasty")) == 200
    await respond(proxy, "zqnext")
    await proxy.engine.registry.unload(proxy.deployment)
    assert holders(proxy, "zqhasty") == []


async def test_a_response_whose_text_a_plugin_masked_is_found_in_its_snapshot(serve):
    class Masking(Plugin):
        @hook
        def request_started(self, request):
            rewrite_text(request, lambda text: text.replace("Ann", "someone"))

    proxy = await serve(classes=[Masking])
    body = {"instructions": prose("rule", 150), "input": "Tell Ann of zqsecret", "max_output_tokens": 1}
    status, secret = await proxy.post("/v1/responses", body)
    assert status == 200, secret
    await proxy.record(1)
    await proxy.post("/admin/unload", {})
    assert [name for name in holders(proxy, "zqsecret") if name.endswith(".kv")]
    assert await delete(proxy, secret) == 200
    assert holders(proxy, "zqsecret") == []


@pytest.mark.parametrize("answer", [None, "Noted"])
async def test_what_the_first_hooks_stored_goes_with_its_own_conversation_alone(serve, answer):
    class Early(Plugin):
        @hook
        def answer_request(self, request):
            self.storage.put(request.scope, request.id, text_of(request.messages[-1]))
            return answer

    proxy = await serve(classes=[Early])
    kept, secret = [await respond(proxy, word) for word in ("zqkept", "zqsecret")]
    assert await delete(proxy, secret) == 200
    assert holders(proxy, "zqsecret") == []
    assert proxy.engine.resources.database.read(("chat", "Early", ""), [kept["id"][5:]])


async def test_a_response_whose_list_of_plugin_values_was_evicted_is_erased_all_the_same(serve):
    proxy = await serve(classes=[Diary])
    kept, secret = [await respond(proxy, word) for word in ("zqkept", "zqsecret")]
    await proxy.record(2)
    proxy.engine.resources.database.write(("", ":places", ""), secret["id"][5:], 1, None)
    assert await delete(proxy, secret) == 200
    assert holders(proxy, "zqsecret") == []
    assert proxy.engine.resources.database.read(("chat", "Diary", ""), ["turns"]) == [("turns", 1, b"2")]
    assert (await proxy.get(f"/v1/responses/{kept['id']}"))[0] == 200


@pytest.mark.parametrize("headers", [ANN, BOB], ids=["her own", "another's"])
async def test_refused_requests_store_nothing_and_evict_nothing(serve, headers):
    proxy = await serve(classes=[Diary], api_keys=["ann", "bob"], cache={"plugins": "1MB"})
    kept = await respond(proxy, "zqkept", ANN)
    for number in range(8):
        body = {"input": [{"role": "user", "content": [attached(f"zqrefused {number} " * 15_000)]}]}
        assert (await proxy.post("/v1/responses", body, headers))[0] == 400
    assert (await proxy.get(f"/v1/responses/{kept['id']}", ANN))[0] == 200
    await proxy.stop()
    assert holders(proxy, "zqrefused") == []


async def test_a_key_cannot_evict_anothers_responses_from_many_narrowed_scopes(serve):
    proxy = await serve(classes=[Diary], api_keys=["ann", "bob"], cache={"plugins": "1MB"})
    kept = await respond(proxy, "zqkept", ANN)
    for number in range(14):
        body = {"input": [{"role": "user", "content": [attached(f"{number} " + "word " * 20_000)]}]}
        status, _ = await proxy.post("/v1/responses/input_tokens", body, BOB | {"X-Warmslot-Scope": str(number)})
        assert status == 200
    assert proxy.engine.resources.database.size > 800_000
    assert (await proxy.get(f"/v1/responses/{kept['id']}", ANN))[0] == 200


async def test_clearing_one_model_leaves_none_of_its_text_and_all_of_anothers(serve):
    model = {"model": models.one_layer_model(), "context": 2048}
    proxy = await serve(models={"m": model, "n": model}, classes=[Diary])
    for name in "mn":
        await respond(proxy, f"zqword{name}", model=name)
    await proxy.stop()
    result = CliRunner().invoke(app, ["cache", "clear", "--model", "m", "-c", str(proxy.folder / "warmslot.yaml")])
    assert result.exit_code == 0, result.output
    assert holders(proxy, "zqwordm") == []
    assert "plugins.v3.sqlite" in holders(proxy, "zqwordn")
