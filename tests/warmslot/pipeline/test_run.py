"""The steps of a request, which are the same wherever its model runs."""

import asyncio
import threading
from typing import ClassVar

import pytest

from tests.support.in_process import eventually
from warmslot.plugin import Plugin, RequestError, Stop, hook, rewrite_text
from warmslot.provision.weights import Weights

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("read", "write")]


@pytest.fixture(params=["local", "remote"])
async def anywhere(request, in_process):
    async def start(*classes):
        model = {"urls": [await in_process.bare_server()]} if request.param == "remote" else {}
        return await in_process.start(model, classes)

    return start


@pytest.fixture
def witness():
    class Witness(Plugin):
        calls: ClassVar = []
        turns: ClassVar = []

        @hook
        def request_started(self):
            self.calls.append("request_started")

        @hook
        def rewrite_request(self, request):
            self.calls.append("rewrite_request")
            rewrite_text(request, lambda text: text.replace("secret", "x"))

        @hook
        def turn_ended(self, turn):
            self.calls.append("turn_ended")
            self.turns.append(turn)

        @hook
        def request_ended(self):
            self.calls.append("request_ended")

    return Witness


async def test_infill_meets_the_hooks(anywhere, witness):
    proxy = await anywhere(witness)
    _, answer = await proxy.post("/infill", {"input_prefix": "secret" * 4, "input_suffix": "", "n_predict": 1})
    await eventually(lambda: "request_ended" in witness.calls)
    assert answer["tokens_evaluated"] == 1
    assert witness.calls == ["request_started", "rewrite_request", "turn_ended", "request_ended"]


async def test_embeddings_start_and_end_but_generate_nothing(anywhere, witness):
    proxy = await anywhere(witness)
    await proxy.post("/v1/embeddings", {"input": ["abcd"] * 100})
    assert (await proxy.record(1)).prompt_tokens == 100
    assert witness.calls == ["request_started", "request_ended"]


async def test_a_stream_whose_client_leaves_is_counted_and_ends_its_turn(anywhere, witness):
    proxy = await anywhere(witness)
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1000, "fake_pause": 0.01, "stream": True}
    async with proxy.client.post("/v1/chat/completions", json=body) as response:
        await response.content.readuntil(b'"content":" ')
        response.close()
    record = await proxy.record(1)
    assert (record.status, record.prompt_tokens > 0, 0 < record.generated_tokens < 1000) == (499, True, True)
    assert [turn.reply.finish_reason for turn in witness.turns] == [None]


async def test_a_stop_sequence_ends_a_turn_as_the_client_saw_it(anywhere, witness):
    proxy = await anywhere(witness)
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}
    first, second, *_ = (await proxy.post("/v1/messages", body))[1]["content"][0]["text"].split()
    _, answer = await proxy.post("/v1/messages", body | {"stop_sequences": [second]})
    record, reply = await proxy.record(2), witness.turns[-1].reply
    assert (answer["stop_sequence"], answer["content"][0]["text"]) == (second, f" {first} ")
    assert (reply.content, reply.finish_reason, record.status, record.error) == (f" {first} ", "stop", 200, None)


async def test_only_its_own_conversation_waits_for_a_turn_to_settle(anywhere):
    go, order = asyncio.Event(), []

    class Slow(Plugin):
        @hook
        def rewrite_request(self, request):
            order.append(request.messages[-1]["content"])

        @hook
        async def turn_ended(self, turn):
            if turn.request.messages[-1]["content"] == "Ann 1":
                await go.wait()
                order.append("settled")

    proxy = await anywhere(Slow)
    reply = (await proxy.chat("Ann 1"))[1]["choices"][0]["message"]["content"]
    following = [proxy.send("Ann 1", "Another reply", "Ann 2"), proxy.send("Ann 1, rewritten", reply, "Ann 2")]
    await proxy.until(lambda status: status["in_flight"] == 2)
    async with asyncio.timeout(10):
        await proxy.chat("Bob 1", "Hello", "Bob 2")
    go.set()
    await asyncio.gather(*following)
    assert order == ["Ann 1", "Bob 2", "settled", "Ann 2", "Ann 2"]


@pytest.mark.parametrize(("refuses", "status"), [(False, 200), (True, 451)])
async def test_a_forced_answer_is_joined_to_its_reasoning_and_its_failure_is_told(anywhere, refuses, status):
    class Impatient(Plugin):
        @hook
        def watch_reply(self):
            def watch(delta):
                if delta.content and refuses:
                    raise RequestError("No.", status=451)
                return Stop("budget", then_answer=True) if delta.reasoning else None

            return watch

    got, answer = await (await anywhere(Impatient)).chat("Hi", max_tokens=4, fake_think=True)
    assert got == status
    if not refuses:
        message = answer["choices"][0]["message"]
        assert (len(message["reasoning_content"]), len(message["content"])) == (4, 12)
        assert answer["warmslot"] == {"reasoning_stopped": "budget"}


async def test_what_a_plugin_writes_in_the_body_takes_effect(anywhere, witness):
    class Writer(Plugin):
        @hook
        def rewrite_request(self, request):
            choice = {"type": "function", "function": {"name": "write"}}
            request.body |= {"max_tokens": 3, "tool_choice": choice, "repeat_last_n": -1, "id_slot": 99}

    proxy = await anywhere(Writer, witness)
    _, answer = await proxy.chat("Hi", max_tokens=9, tools=TOOLS)
    request = (await eventually(lambda: witness.turns))[0].request
    assert (answer["usage"]["completion_tokens"], request.allowed_tools) == (3, ["write"])
    assert (request.body["tool_choice"], request.body["repeat_last_n"] > 0) == ("required", True)


async def test_a_plugin_that_writes_nonsense_is_named(serve):
    class Writer(Plugin):
        @hook
        def rewrite_request(self, request):
            request.body["max_tokens"] = "many"

    status, answer = await (await serve(classes=[Writer])).chat("Hi")
    assert (status, "`Writer`" in answer["error"]["message"]) == (500, True)


async def test_the_queue_is_bounded_while_a_model_downloads(serve, monkeypatch):
    go, fetch = threading.Event(), Weights.fetch
    monkeypatch.setattr(Weights, "fetch", lambda *names: go.wait(20) and fetch(*names))
    proxy = await serve({"slots": 1, "preload": False}, limits={"queue": 1})
    chats = [proxy.send(f"Hello {number}") for number in range(5)]
    await eventually(lambda: sum(chat.done() for chat in chats) == 3)
    assert (await proxy.status())["in_flight"] == 2
    go.set()
    assert sorted(status for status, _ in await asyncio.gather(*chats)) == [200, 200, 429, 429, 429]


async def test_a_stray_timeout_is_not_taken_for_a_shutdown(serve, monkeypatch):
    async def time_out(*_):
        raise TimeoutError

    proxy = await serve()
    monkeypatch.setattr("warmslot.prompts.renderer.Renderer._render", time_out)
    for path in ("/v1/chat/completions", "/apply-template"):
        _, answer = await proxy.post(path, {"messages": [{"role": "user", "content": "Hi"}]})
        assert answer["error"]["code"] == "internal_error"
