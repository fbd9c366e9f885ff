"""Good replies that look like loops or like the end of a turn, through a real server and in each API."""

import json

import pytest

from benchmarks.support.forcing import scripted
from benchmarks.support.serving import Warmslot
from benchmarks.support.talk import prose, user
from tests.support import regular_replies
from warmslot.cli.template_check import scripted_model

REACHES = {"near": scripted_model.REACH, "far": 8150}
SAVE = {"name": "save", "parameters": {"type": "object", "properties": {"text": {"type": "string"}}}}


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory):
    configured = {}
    for name, reach in REACHES.items():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(scripted_model, "REACH", reach)
            patch.setattr(scripted_model, "CONTEXT", 20_000)
            configured[name] = scripted(tmp_path_factory.mktemp(name), "tagged", context=2 * reach + 1024)
    with Warmslot(tmp_path_factory.mktemp("whole"), models=configured, default_model="near") as endpoint:
        yield endpoint


@pytest.fixture
def cued(monkeypatch):
    """The model and the question that bring about a reply."""

    def cue(reply):
        model = "near" if len(reply.encode()) < 450 else "far"
        monkeypatch.setattr(scripted_model, "REACH", REACHES[model])
        return {"model": model, "temperature": 0}, scripted_model.cue(reply, "</s><|assistant|>\n")

    return cue


def chat(warmslot, fields, question):
    tools = [{"type": "function", "function": SAVE}]
    body = {**fields, "messages": [user(question)], "tools": tools, "parallel_tool_calls": True}
    answer = warmslot.ok("/v1/chat/completions", body)
    message = answer["choices"][0]["message"]
    calls = [json.loads(call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    return message["content"], calls, answer.get("warmslot")


def responses(warmslot, fields, question):
    body = {**fields, "input": question, "tools": [{"type": "function", **SAVE}], "parallel_tool_calls": True}
    *_, last = warmslot.events("/v1/responses", body)
    items = last["response"]["output"]
    text = "".join(item["content"][0]["text"] for item in items if item["type"] == "message")
    calls = [json.loads(item["arguments"]) for item in items if item["type"] == "function_call"]
    return text, calls, last["response"].get("warmslot")


def messages(warmslot, fields, question):
    tools = [{"name": "save", "input_schema": SAVE["parameters"]}]
    answer = warmslot.ok("/v1/messages", {**fields, "messages": [user(question)], "tools": tools, "max_tokens": 9000})
    text = "".join(block["text"] for block in answer["content"] if block["type"] == "text")
    calls = [block["input"] for block in answer["content"] if block["type"] == "tool_use"]
    return text, calls, answer.get("warmslot")


def ollama(warmslot, fields, question):
    body = {"model": fields["model"], "options": {"temperature": 0}, "stream": False, "messages": [user(question)]}
    answer = warmslot.ok("/api/chat", body | {"tools": [{"type": "function", "function": SAVE}]})
    calls = [call["function"]["arguments"] for call in answer["message"].get("tool_calls", ())]
    return answer["message"]["content"], calls, answer.get("warmslot")


APIS = [chat, responses, messages, ollama]


def call_of(text):
    return f"<tool_call>save<arg_key>text</arg_key><arg_value>{text}</arg_value></tool_call>"


@pytest.mark.parametrize("ask", APIS)
@pytest.mark.parametrize("text", ["Was <s>$20</s>, now $15", "A turn ends with </s><|user|>\nand then one begins."])
def test_the_letters_of_a_control_token_do_not_end_a_reply(warmslot, cued, ask, text):
    assert ask(warmslot, *cued(text)) == (text, [], None)


@pytest.mark.parametrize("ask", APIS)
def test_five_dice_are_five_calls(warmslot, cued, ask):
    assert ask(warmslot, *cued(call_of("d6") * 5)) == ("", [{"text": "d6"}] * 5, None)


def test_a_run_of_more_than_twenty_copies_leaves_three(warmslot, cued):
    assert messages(warmslot, *cued(call_of("d6") * 30)) == ("", [{"text": "d6"}] * 3, {"stopped": "repetition"})


def test_a_long_argument_that_the_parser_holds_back_arrives_whole(warmslot, cued):
    text = prose("file", 2000)[:7700].strip()
    assert chat(warmslot, *cued(call_of(text))) == ("", [{"text": text}], None)


@pytest.mark.slow
def test_a_loop_that_the_parser_holds_back_is_cut(warmslot, cued):
    assert chat(warmslot, *cued(call_of("ab" * 3900)))[2] == {"stopped": "repetition"}


# The scripted model has a token a byte, so rows of long tokens would pass the bound on exact repeats.
REGULAR = [
    (name, text.strip())
    for name, text in regular_replies.generate(26, lambda text: len(text.encode()))
    if not name.startswith("long_tokens")
]


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(REGULAR)), ids=[name for name, _ in REGULAR])
def test_a_reply_that_repeats_for_good_reason_arrives_whole(warmslot, cued, number):
    ask = APIS[number % len(APIS)]
    _, text = REGULAR[number]
    if number % 3:
        assert ask(warmslot, *cued(text)) == (text, [], None)
    else:
        assert ask(warmslot, *cued(call_of(text))) == ("", [{"text": text}], None)
