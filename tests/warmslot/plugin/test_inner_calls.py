"""Hooks that embed and chat."""

import asyncio
import contextlib

import pytest

from benchmarks.support.templates import user
from tests.support.in_process import eventually
from warmslot.models import swap_policy
from warmslot.plugin import ModelCard, Plugin, RequestError, hook, rewrite_text
from warmslot.testing import Harness

MODELS = ["chat", ModelCard(name="embed", outputs=("embeddings",))]
ONE_MODEL = {"max_loaded_models": 1}
KEY = {"Authorization": "Bearer secret-key"}


@pytest.fixture(autouse=True)
def _quick_swaps(monkeypatch):
    monkeypatch.setattr(swap_policy, "MAX_GRACE_SECONDS", 0)


def asking_in(name, ask):
    async def method(self, request):
        self.got = await ask(self, request)

    return type("Asker", (Plugin,), {name: hook(method)})


async def embedding(plugin, request):
    return await plugin.embed(request, ["one", "two"])


async def chatting(plugin, request):
    return await plugin.chat(request, request.messages, max_tokens=3)


@pytest.mark.parametrize("name", ["request_started", "choose_model", "answer_request", "rewrite_request"])
def test_it_needs_no_second_place_in_memory_slot_or_limit_and_is_the_callers(name):
    async def both(plugin, request):
        return await asyncio.gather(embedding(plugin, request), chatting(plugin, request))

    keys = [{"key": "secret-key", "name": "ann", "admin": True, "max_concurrent": 1, "requests_per_minute": 1}]
    config = ONE_MODEL | {"api_keys": keys, "models": {"chat": {"slots": 1}}}
    harness = Harness(asking_in(name, both), models=MODELS, config=config)
    outcomes = harness.post("/v1/chat/completions", {"model": "chat", "messages": [user("Hi")]}, headers=KEY).outcomes
    vectors, reply = harness.plugin.got
    assert (len(vectors), reply.content, outcomes[0].reply.content) == (2, "OK", "OK")
    assert len({one.record.scope for one in outcomes}) == 1
    rows = harness.get("/admin/usage", headers=KEY).json["data"]
    assert {(row["name"], row["model"]): row["requests"] for row in rows} == {("ann", "chat"): 2, ("ann", "embed"): 1}


def test_the_hooks_model_works_after_it_has_made_way(caplog):
    class Asker(Plugin):
        loads = 0

        @hook
        def model_started(self):
            self.loads += 1

        @hook
        async def rewrite_request(self, request, model):
            await embedding(self, request)
            request.notes["tokens"] = len(await model.tokenize("one"))

    harness = Harness(Asker, models=MODELS, config=ONE_MODEL)
    assert (harness.chat("Hi").request.notes["tokens"], harness.plugin.loads) == (1, 2)
    assert "Traceback" not in caplog.text


def test_a_request_goes_on_after_its_hook_gave_up_waiting():
    async def impatiently(plugin, request):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.001):
                await embedding(plugin, request)

    harness = Harness(asking_in("rewrite_request", impatiently), models=MODELS, config=ONE_MODEL)
    assert harness.chat("Hi").reply.content == "OK"


def test_a_hook_that_cannot_let_go_of_its_model_is_told_so_at_once():
    assert Harness(asking_in("watch_reply", embedding), models=MODELS).chat("Hi").reply.content == "OK"
    with pytest.raises(RequestError, match=r"`embed`.*no room.*`request_started`"):
        Harness(asking_in("watch_reply", embedding), models=MODELS, config=ONE_MODEL).chat("Hi")


def test_a_turn_that_has_ended_can_be_followed_up():
    class Follower(Plugin):
        @hook
        async def turn_ended(self, turn):
            self.got = await self.chat(turn.request, [*turn.request.messages, turn.reply.message, user("Sum up")])

    harness = Harness(Follower)
    harness.chat("Hi")
    assert harness.plugin.got.content == "OK"


def test_it_meets_every_plugin_but_those_that_led_to_it():
    class Shouting(Plugin):
        @hook
        def request_started(self, request):
            rewrite_text(request, lambda text: text + "!")

    harness = Harness([asking_in("request_started", chatting), asking_in("rewrite_request", chatting), Shouting])
    outcomes = harness.post("/v1/chat/completions", {"messages": [user("Hi")]}).outcomes
    asked = [(len(one.request.made_by), one.request.messages[0]["content"]) for one in outcomes]
    assert asked == [(0, "Hi!"), (1, "Hi!"), (2, "Hi!!"), (1, "Hi!!"), (2, "Hi!!")]


def test_deleting_a_response_erases_what_plugins_stored_for_its_hooks_chat():
    class Keeper(Plugin):
        @hook
        def turn_ended(self, turn):
            self.storage.put(turn.request.scope, str(len(turn.request.made_by)), "A secret")

    harness = Harness([Keeper, asking_in("request_started", chatting)])
    identity = harness.post("/v1/responses", {"input": "A secret"}).json["id"]
    assert len(harness.plugin.storage.get_many("", ["0", "1"])) == 2
    assert harness._run(harness._call("DELETE", f"/v1/responses/{identity}")).status == 200
    assert not harness.plugin.storage.get_many("", ["0", "1"])


async def test_a_drain_lets_a_hook_ask_for_a_request_that_has_begun(serve):
    is_draining = asyncio.Event()

    async def late(plugin, request):
        await is_draining.wait()
        await chatting(plugin, request)

    proxy = await serve({}, [asking_in("request_started", late)])
    chat = proxy.send("Hi")
    await eventually(lambda: proxy.engine.in_flight)
    asyncio.get_running_loop().call_soon(is_draining.set)
    await proxy.engine.drain()
    await chat
    await eventually(lambda: len(proxy.engine.request_log.recent) == 2)
    assert [record.status for record in proxy.engine.request_log.recent] == [200, 200]


def test_mistakes_name_their_cause():
    with pytest.raises(RequestError, match="needs an embedding model"):
        Harness(asking_in("request_started", embedding)).chat("Hi")
    with pytest.raises(RequestError, match="messages"):
        Harness(asking_in("request_started", lambda plugin, request: plugin.chat(request, []))).chat("Hi")
