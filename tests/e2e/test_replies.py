"""Replies that would leave an agent with nothing, in each dialect."""

import anthropic
import pytest

from benchmarks.support import models
from benchmarks.support.forcing import saying, scripted, witness
from benchmarks.support.serving import Warmslot
from benchmarks.support.talk import QUICK, reused, user
from benchmarks.support.templates import assistant, result
from warmslot.cli.template_check import scripted_model

TOOL = {"name": "f", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": TOOL}]
CALL = '<call>{"name": "f", "arguments": {}}</call>'
# The model ends its turn at the first character, and Warmslot writes the closing tag in place of the others.
EARLY_END = "\0" * len("\n</think>\n\n")


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replies")
    escaping = {"control_tokens": {"escape": True}} | witness(folder)
    configured = {
        "puppet": scripted(folder, "forgetful", tool_calls={"rescue": True}),
        "chat": QUICK | {"model": models.one_layer_model(), "plugins": escaping},
    }
    with Warmslot(folder, models=configured, default_model="puppet") as endpoint:
        yield endpoint


def cued(reply, prefill=""):
    """A question to which the model says `reply`, with its end token for each NUL."""
    nul, end = scripted_model.cue("\0", "")[:2]
    return [user(scripted_model.cue(reply, "<|end|>\n<|assistant|>\n" + prefill).replace(nul, end))]


def chat(warmslot, messages, tools, **fields):
    fields |= {"tools": TOOLS if tools else [], "parallel_tool_calls": True, "stream_options": {"include_usage": True}}
    *events, last = warmslot.events("/v1/chat/completions", {"messages": messages, "temperature": 0, **fields})
    deltas = [event["choices"][0]["delta"] for event in events]
    assert not any("timings" in event for event in events[:-1])
    calls = {piece["index"] for delta in deltas for piece in delta.get("tool_calls", ())}
    text = "".join(delta.get("content") or "" for delta in deltas)
    return text, len(calls), last["usage"]["completion_tokens"], events[-1].get("warmslot")


def messages(warmslot, messages, tools, stop=()):
    client = anthropic.Anthropic(base_url=warmslot.url, api_key="none")
    offered = [{"name": "f", "input_schema": TOOL["parameters"]}] if tools else []
    options = {"tools": offered, "stop_sequences": list(stop), "extra_body": {"temperature": 0}}
    with client, client.messages.stream(model="puppet", messages=messages, max_tokens=600, **options) as stream:
        notes = [getattr(event, "warmslot", None) for event in stream if event.type == "message_delta"]
        answer = stream.get_final_message()
    text = "".join(block.text for block in answer.content if block.type == "text")
    calls = sum(block.type == "tool_use" for block in answer.content)
    assert (answer.stop_reason == "tool_use") == bool(calls)
    return text, calls, answer.usage.output_tokens, notes[0]


def responses(warmslot, messages, tools):
    body = {"input": messages, "tools": [{"type": "function", **TOOL}] if tools else [], "temperature": 0}
    *_, last = warmslot.events("/v1/responses", body | {"parallel_tool_calls": True})
    answer = last["response"]
    assert answer["status"] == "completed"
    text = "".join(item["content"][0]["text"] for item in answer["output"] if item["type"] == "message")
    calls = sum(item["type"] == "function_call" for item in answer["output"])
    return text, calls, answer["usage"]["output_tokens"], answer.get("warmslot")


each_dialect = pytest.mark.parametrize("ask", [chat, messages, responses])


@each_dialect
@pytest.mark.parametrize(("answer", "text", "calls"), [("Six.", "Six.", 0), (CALL, "", 1)], ids=["text", "call"])
def test_a_reply_that_ends_in_its_reasoning_is_asked_for_its_answer(warmslot, ask, answer, text, calls):
    said = ask(warmslot, cued(f"<think>\nHmm.{EARLY_END}{answer}"), tools=True)
    assert said == (text, calls, len(f"<think>\nHmm.{answer}") + 2, {"reasoning_stopped": "no_answer"})


def test_a_model_that_has_no_answer_is_asked_once_and_the_client_is_told(warmslot):
    notes = {"reasoning_stopped": "no_answer", "stopped": "no_answer"}
    assert chat(warmslot, cued("<think>\nHmm."), tools=False) == ("", 0, len("<think>\nHmm.") + 2, notes)
    assert chat(warmslot, cued(""), tools=False) == ("", 0, 1, {"stopped": "no_answer"})


@pytest.mark.parametrize("ask", [chat, messages])
def test_stop_strings_apply_to_the_answer_alone(warmslot, ask):
    reply = "<think>\nAn Observation: follows.\n</think>\n\nAction: tide Observation:"
    assert ask(warmslot, cued(reply + " high"), tools=False, stop=["Observation:"]) == (
        "Action: tide ",
        0,
        len(reply),
        None,
    )
    assert ask(warmslot, cued(CALL), tools=True, stop=["arguments", "{"])[1] == 1


def test_a_stop_string_in_an_echoed_prefill_stops_nothing(warmslot):
    prefill = assistant("One. And")
    opening = warmslot.ok("/apply-template", {"messages": [user(""), prefill]})["prompt"].partition("<|assistant|>\n")[
        2
    ]
    history = [*cued(" two. Three.", opening), prefill]
    choice = warmslot.chat(history, stop=".", max_tokens=50)["choices"][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("One. And two", "stop")


@each_dialect
def test_copies_of_a_call_are_all_sent_and_every_token_is_counted(warmslot, ask):
    text, calls, tokens, notes = ask(warmslot, cued(CALL * 10), tools=True)
    assert (text, calls, notes) == ("", 10, None)
    assert tokens == len(CALL * 10) + 1


@each_dialect
def test_a_call_in_plain_json_is_rescued(warmslot, ask):
    reply = '```json\n{"name": "f", "arguments": {}}\n```'
    assert ask(warmslot, cued(reply), tools=True) == ("", 1, len(reply) + 1, {"rescued_calls": 1})


def test_the_turn_after_a_rescue_is_warm(warmslot):
    question = cued('{"name": "f", "arguments": {}}')
    first = warmslot.chat(question, tools=TOOLS, max_tokens=99)
    message = first["choices"][0]["message"]
    second = warmslot.chat([*question, message, result("ok", message["tool_calls"][0]["id"])], tools=TOOLS)
    assert reused(second) >= first["usage"]["prompt_tokens"]


@pytest.mark.parametrize("token", ["<|im_end|>", "<|endoftext|>", "<file_sep>"])
def test_a_quoted_control_token_stays_text(warmslot, token):
    def controls(answer):
        tokens = warmslot.ok("/tokenize", {"model": "chat", "content": answer["warmslot"]["prompt"]})["tokens"]
        return [one for one in tokens if one < 17]

    question = [user(f"What is {token} in <b>this</b>?")]
    first = warmslot.chat(question, model="chat", **saying("A marker."))
    assert first["warmslot"]["escaped"] == [token]
    assert controls(first) == controls(warmslot.chat([user("Hi")], model="chat"))
    second = warmslot.chat([*question, first["choices"][0]["message"], user("Sure?")], model="chat")
    assert reused(second) >= first["usage"]["prompt_tokens"]
