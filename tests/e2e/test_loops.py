"""Replies that would never end."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.support import models
from benchmarks.support.forcing import saying, scripted
from benchmarks.support.serving import Bare, Warmslot
from benchmarks.support.talk import ENDLESS, QUICK, prose, reused, user
from warmslot.cli.template_check import scripted_model

HELLO = [user("Hello")]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "save",
            "parameters": {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
        },
    }
]


def shifts(log):
    return log.read_text().count("slot context shift")


def endless(grammar):
    return {"grammar": f"root ::= {grammar}", "ignore_eos": True, "max_tokens": -1}


def test_a_bare_server_shifts_its_context_for_ever(tmp_path):
    log = tmp_path / "log"
    with Bare(
        tmp_path, models.one_layer_model(), "-c", 256, "-np", 1, "-t", 1, "--context-shift", "--log-file", log
    ) as bare:
        for event in bare.events("/completion", {"prompt": "Go", **ENDLESS, "max_tokens": -1}):
            assert not event["stop"]
            if event["tokens_predicted"] > 700:
                break
    assert shifts(log) >= 4


def test_shifts_are_capped_and_a_shifted_slot_is_not_trusted(tmp_path):
    log = tmp_path / "log"
    model = {"slots": 1, "context": 256, "args": ["-t", 1, "--log-file", log]}
    with Warmslot(tmp_path, model, plugins={"loop_guard": {"max_context_shifts": 2}}) as warmslot:
        answer = warmslot.ok("/completion", {"prompt": prose("start", 50), **ENDLESS, "max_tokens": -1})
        assert answer["warmslot"] == {"stopped": "max_context_shifts"}
        warmslot.settle()
        assert warmslot.status()["servers"][0]["slots"][0]["tokens"] == 0
        status, refusal = warmslot.call("/completion", {"prompt": "Go", "n_discard": 100_000})
        assert (status, refusal["error"]["param"]) == (400, "n_discard")
        assert warmslot.chat(HELLO)["usage"]["completion_tokens"] == 1
    assert shifts(log) == 2


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loops")
    chat = QUICK | {"model": models.one_layer_model()}
    configured = {
        "chat": chat,
        "capped": chat | {"context": 256, "plugins": {"loop_guard": {"max_tokens": 5}}},
        "timed": chat | {"plugins": {"loop_guard": {"max_seconds": 0.01}}},
        "puppet": scripted(folder, "forgetful", context=8192) | {"slots": 2},
    }
    with Warmslot(folder, models=configured) as endpoint:
        yield endpoint


@pytest.mark.parametrize(
    ("grammar", "reasons", "within"),
    [
        ('"[]" [ \\n]*', {"whitespace"}, 1500),
        ('"The end. "+', {"repetition"}, 4100),
        ("<[504]> <[3]>+", {"empty_tokens"}, 1500),
    ],
    ids=["whitespace", "phrase", "empty"],
)
def test_each_kind_of_loop_is_cut(warmslot, grammar, reasons, within):
    model = "puppet" if "repetition" in reasons else "chat"  # The puppet is many times faster.
    answer = warmslot.chat(HELLO, model=model, **endless(grammar))
    assert answer["choices"][0]["finish_reason"] == "length"
    assert answer["warmslot"]["stopped"] in reasons
    assert answer["usage"]["completion_tokens"] <= within


@pytest.mark.parametrize(
    ("text", "reason", "within"),
    [
        ((prose("paragraph", 60) + ". ") * 20, "repetition", 4100),
        ("<think>" + "".join(f"Step {n}: look again. " for n in range(150)), "counter", 1000),
    ],
    ids=["paragraph", "counter"],
)
def test_long_loops_are_cut_and_a_neighbour_is_not(warmslot, text, reason, within):
    honest = prose("honest", 400)
    with ThreadPoolExecutor() as pool:
        looping, neighbour = (
            pool.submit(warmslot.chat, HELLO, model="puppet", grammar=f"root ::= {json.dumps(said)}", max_tokens=-1)
            for said in (text, honest)
        )
        assert reason in looping.result()["warmslot"].values()
        message = looping.result()["choices"][0]["message"]
        assert len(message.get("reasoning_content") or message["content"]) <= within
        assert neighbour.result()["choices"][0]["message"]["content"] == honest


def test_a_cut_stream_ends_properly(warmslot):
    body = {"model": "puppet", "messages": HELLO, "stream_options": {"include_usage": True}, **endless('"ab"+')}
    *_, last, usage = warmslot.events("/v1/chat/completions", body)
    assert (last["choices"][0]["finish_reason"], last["warmslot"]) == ("length", {"stopped": "repetition"})
    assert usage["usage"]["completion_tokens"] > 400


@pytest.mark.parametrize("stream", [False, True])
def test_a_reasoning_loop_is_closed_so_that_an_answer_follows(warmslot, stream):
    # The grammar starts again with the second part, which shows in the answer.
    grammar = 'root ::= "<think>" "Maybe six. "+'
    body = {"model": "puppet", "messages": HELLO, "grammar": grammar, "ignore_eos": True, "max_tokens": 480}
    if stream:
        events = list(warmslot.events("/v1/chat/completions", body))
        deltas, notes = [event["choices"][0]["delta"] for event in events], events[-1]["warmslot"]
    else:
        answer = warmslot.ok("/v1/chat/completions", body)
        deltas, notes = [answer["choices"][0]["message"]], answer["warmslot"]
        assert answer["usage"]["completion_tokens"] == 480
    reasoning, content = (
        "".join(delta.get(name) or "" for delta in deltas) for name in ("reasoning_content", "content")
    )
    assert notes == {"reasoning_stopped": "repetition"}
    assert 400 < len(reasoning) < 480
    assert "Maybe six" in content


@pytest.mark.parametrize("cut_after", ['"save"', '{"text": "ab', '"abc"'])
def test_a_call_that_is_cut_off_never_looks_complete(warmslot, cut_after):
    call = '<call>{"name": "save", "arguments": {"text": "abc"}}</call>'
    messages = [user(scripted_model.cue(call, "<|end|>\n<|assistant|>\n"))]
    limit = call.index(cut_after) + len(cut_after)
    choice = warmslot.chat(messages, model="puppet", tools=TOOLS, max_tokens=limit)["choices"][0]
    assert choice["finish_reason"] == "length"
    for made in choice["message"].get("tool_calls", ()):
        assert made["function"]["arguments"]
        with pytest.raises(json.JSONDecodeError):
            json.loads(made["function"]["arguments"])


def test_a_loop_in_a_calls_arguments_is_cut(warmslot):
    call = '<call>{"name": "save", "arguments": {"text": "'
    messages = [user(scripted_model.cue(call + "a" * 440, "<|end|>\n<|assistant|>\n"))]
    answer = warmslot.chat(messages, model="puppet", tools=TOOLS, max_tokens=-1)
    (made,) = answer["choices"][0]["message"]["tool_calls"]
    assert (answer["choices"][0]["finish_reason"], answer["warmslot"]["stopped"]) == ("length", "repetition")
    assert "a" * 440 in made["function"]["arguments"]
    assert answer["usage"]["completion_tokens"] <= len(call) + 440 + 4100


@pytest.mark.parametrize(
    ("said", "kept", "notes"),
    [
        ("Blue.<|end|>\n<|user|>\nAnd red?", "Blue.", {"stopped": "added_stop"}),
        ("Turns end with <|end|>, you see.", "Turns end with <|end|>, you see.", None),
    ],
    ids=["turn", "mention"],
)
def test_a_model_that_lacks_the_templates_tokens_is_stopped_at_the_users_turn(warmslot, said, kept, notes):
    events = list(warmslot.events("/v1/chat/completions", {"model": "puppet", "messages": HELLO, **saying(said)}))
    assert "".join(event["choices"][0]["delta"].get("content") or "" for event in events) == kept
    assert (events[-1]["choices"][0]["finish_reason"], events[-1].get("warmslot")) == ("stop", notes)


def test_a_template_that_does_not_suit_the_model_is_warned_of(warmslot):
    warmslot.chat(HELLO, model="puppet")
    assert "puppet: the chat template's <|end|> and <|user|> is not a special token" in warmslot.log
    assert "chat: the chat template" not in warmslot.log


def test_configured_caps_say_why_they_ended_a_reply(warmslot):
    capped = warmslot.chat(HELLO, model="capped", **ENDLESS)
    assert (capped["usage"]["completion_tokens"], capped["warmslot"]) == (5, {"stopped": "max_tokens"})
    assert "warmslot" not in warmslot.chat(HELLO, model="capped", max_tokens=2)
    timed = warmslot.ok("/completion", {"model": "timed", "prompt": "Go", **ENDLESS})
    assert timed["warmslot"] == {"stopped": "max_seconds"}


def test_a_cut_reply_leaves_its_conversation_warm(warmslot):
    messages = [user(prose("cut", 50))]
    cut = warmslot.chat(messages, model="puppet", **endless('"ab"+'))
    after = warmslot.chat([*messages, cut["choices"][0]["message"], user("Stop that.")], model="puppet")
    assert reused(after) >= cut["usage"]["prompt_tokens"] + 400
