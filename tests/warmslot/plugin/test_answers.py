"""Replies that a plugin gives in place of a model."""

import asyncio
import json

import pytest

from benchmarks.support.templates import call
from tests.support import four_apis
from warmslot.plugin import Delta, Plugin, Replacer, Reply, RequestError, Stop, hook
from warmslot.testing import Harness


async def slowly():
    for piece in (Delta(reasoning="Hm"), "A sec", "ret"):
        await asyncio.sleep(0)
        yield piece


def failing():
    yield "A"
    raise KeyError("second piece")


TWO_CALLS = [Delta(tool_calls=[call("{}", f"c{index}", "save") | {"index": index}]) for index in range(2)]
ANSWERS = {
    "text": lambda: "A secret",
    "pieces": lambda: iter(["A s", "ecret"]),
    "slowly": slowly,
    "call": lambda: Reply(
        content="A secret", tool_calls=[{"function": {"name": "save", "arguments": {"a": "secret"}}}]
    ),
    "two calls": lambda: iter(TWO_CALLS),
    "no pieces": lambda: iter([]),
    "long": lambda: iter(["One", "!", "Two"]),
    "failing": failing,
    "wrong": lambda: {"content": "Hi"},
}


class Answering(Plugin):
    @hook
    def answer_request(self, request):
        question = request.messages[-1]["content"] if request.messages else request.body["prompt"]
        return ANSWERS.get(question, lambda: None)()


class Censor(Plugin):
    @hook
    def watch_reply(self):
        return Replacer("secret", "***")


class Brief(Plugin):
    @hook
    def watch_reply(self):
        return lambda delta: Stop("brief") if delta.content == "!" else None


class NeedsItsRewrite(Plugin):
    @hook
    def rewrite_request(self, request):
        request.state[self] = None

    @hook
    def watch_reply(self, request):
        return request.state[self]


@pytest.fixture(scope="module")
def harness():
    return Harness([Answering, Censor, Brief, NeedsItsRewrite])


@pytest.mark.parametrize("api", four_apis.APIS)
@pytest.mark.parametrize("stream", [False, True])
def test_it_is_the_same_in_every_api_and_passes_the_watchers(harness, api, stream):
    for question in ("text", "pieces", "slowly", "call"):
        body = four_apis.body_for(api, question, tool={"type": "object"}, strict=False)
        answer = four_apis.post(harness, api, body, stream=stream)
        assert (answer.ending, answer.content, answer.notes["answered_by"]) == ("normal", "A ***", "Answering")
        assert list(map(json.loads, answer.arguments)) == [{"a": "***"}] * (question == "call")


def test_it_has_a_record_and_loads_no_model():
    harness = Harness(Answering, config={"models": {"chat": {"preload": False}}})
    record = harness.chat("call").record
    assert (record.status, record.finish_reason, record.generated_tokens) == (200, "tool_calls", 0)
    assert [one["id"] for one in harness.get("/admin/requests").json["data"]] == [record.id]
    assert harness.post("/completion", {"prompt": "text"}).json["stop_type"] == "eos"
    assert not harness.sent


def test_with_no_answer_the_model_is_asked(harness):
    assert harness.chat("other").reply.content == harness.chat("no pieces").reply.content == "OK"


def test_a_watcher_can_end_it(harness):
    outcome = harness.chat("long")
    assert (outcome.reply.content, outcome.request.notes["stopped"]) == ("One!", "brief")


@pytest.mark.parametrize("question", ["text", "pieces", "call"])
@pytest.mark.parametrize(
    ("fields", "content", "reason"),
    [({"stop": "sec"}, "A ", "stop"), ({"max_tokens": 1}, "A se", "length"), ({"max_tokens": 0}, "", "length")],
)
def test_it_ends_at_a_stop_string_or_the_limit(harness, question, fields, content, reason):
    reply = harness.chat(question, **fields).reply
    assert (reply.content, reply.tool_calls, reply.finish_reason) == (content, [], reason)


def test_it_is_whole_if_it_just_fits_or_only_starts_a_stop_string(harness):
    reply = harness.chat("pieces", max_tokens=2, stop="retry").reply
    assert (reply.content, reply.finish_reason) == ("A ***", "stop")


def test_an_api_that_names_the_stop_string_is_told_which(harness):
    body = {"messages": [{"role": "user", "content": "text"}], "max_tokens": 9, "stop_sequences": ["sec"]}
    assert harness.post("/v1/messages", body).json["stop_sequence"] == "sec"
    native = harness.post("/completion", {"prompt": "text", "stop": ["sec"]}).json
    assert (native["content"], native["stop_type"], native["stopping_word"]) == ("A ", "word", "sec")


@pytest.mark.parametrize("question", ["two calls", "for the model"])
def test_without_parallel_calls_it_ends_in_its_first_call_as_a_models_reply_does(harness, question):
    tools = [{"type": "function", "function": {"name": "save", "parameters": {"type": "object"}}}]
    reply = harness.chat(question, TWO_CALLS, tools=tools, parallel_tool_calls=False).reply
    assert ([one["id"] for one in reply.tool_calls], reply.finish_reason) == (["c0"], "tool_calls")


def test_it_is_held_to_a_strict_schema(harness):
    form = {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": {"type": "object"}}}
    with pytest.raises(RequestError, match="breaks"):
        harness.chat("text", response_format=form)


def test_a_mistake_is_the_plugins(harness):
    with pytest.raises(KeyError, match="second piece"):
        harness.chat("failing")
    with pytest.raises(TypeError, match=r"answer_request.*dict"):
        harness.chat("wrong")
