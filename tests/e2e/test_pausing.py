"""Replies that each fit the context never fail each other: one that is in the way is paused, and arrives whole."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.support import models
from benchmarks.support.forcing import scripted_file
from benchmarks.support.serving import Warmslot, wait_for
from benchmarks.support.talk import ENDLESS, prose, user
from warmslot.cli.template_check import scripted_model

CHAT = "/v1/chat/completions"
POOL = 2048
OPENING = "<|end|>\n<|assistant|>\n"
LETTERS = {"ignore_eos": True, "temperature": 0, "logit_bias": [["x", 1000]]}
SAVE = {"name": "save", "parameters": {"type": "object", "properties": {"text": {"type": "string"}}}}
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
WORDS = " ".join(f"word{number}" for number in range(55))

# In place of a neighbour that outgrows the pool, it pauses a reply at chosen lengths. Or it hides a reply's growth.
PAUSER = """
from warmslot.plugin import Plugin
from warmslot.slots.lease import SlotLease

generating = SlotLease.generating

def pausing(lease, tokens):
    request = lease.ctx.request
    generating(lease, min(tokens, 1) if request.body.get("unnoticed") else tokens)
    lengths = request.state.setdefault("pause_at", list(request.body.get("pause_at", ())))
    if lengths and tokens >= lengths[0] and not lease.grant.must_pause.is_set():
        lengths.pop(0)
        lease.grant.must_pause.set()

SlotLease.generating = pausing

class Pauser(Plugin):
    pass
"""


def together(work, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items))


def pauser(folder):
    (folder / "pauser.py").write_text(PAUSER)
    return {"pauser": {"path": folder / "pauser.py"}}


def serving(folder, template):
    keys = {"model": scripted_file(folder, template), "shared_context": POOL, "args": scripted_model.ARGS}
    return Warmslot(folder, keys, plugins=pauser(folder) | {"loop_guard": False})


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("reasoning"), "steady") as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Its template has no reasoning."""
    with serving(tmp_path_factory.mktemp("plain"), "tagged") as endpoint:
        yield endpoint


def cued(reply, **fields):
    return {"messages": [user(scripted_model.cue(reply, OPENING))], "temperature": 0, **fields}


def streamed(warmslot, body):
    """What a client puts together from the chunks."""
    events = list(warmslot.events(CHAT, body | {"stream_options": {"include_usage": True}}))
    assert not any("error" in event for event in events), events[-1]
    choices = [choice for event in events for choice in event["choices"]]
    deltas = [choice["delta"] for choice in choices]
    calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
    usage = events[-1]["usage"]
    return warmslot.record(events[-1])["pauses"], {
        "reasoning": "".join(delta.get("reasoning_content") or "" for delta in deltas),
        "content": "".join(delta.get("content") or "" for delta in deltas),
        "ids": [call["index"] for call in calls if call.get("id")],
        "calls": "".join(text for call in calls for text in call["function"].values()),
        "scored": [one["token"] for choice in choices for one in (choice.get("logprobs") or {}).get("content", ())],
        "finish": [choice["finish_reason"] for choice in choices if choice["finish_reason"]],
        "tokens": (usage["prompt_tokens"], usage["completion_tokens"]),
    }


def streamed_with_pauses(warmslot, body):
    """So fast a model may end its reply before a busy machine has paused it."""

    def paused():
        pauses, reply = streamed(warmslot, body)
        return pauses and reply

    return wait_for(paused, "a pause")


def answered_with_pauses(warmslot, route, body):
    before = warmslot.status()["events"].get("pause", 0)

    def paused():
        answer = warmslot.ok(route, body)
        return warmslot.status()["events"].get("pause", 0) > before and answer

    return wait_for(paused, "a pause")


def call_of(text):
    return "<call>" + json.dumps({"name": "save", "arguments": {"text": text}}) + "</call>"


THOUGHT = "<think>Hm.</think>"
TOOLS = {"tools": [{"type": "function", "function": SAVE}], "parallel_tool_calls": True}
CASES = {
    "reasoning": (f"<think>{WORDS}</think>Done, at last.", {}),
    "limit": (THOUGHT + WORDS, {"max_tokens": 350}),
    "stop": (THOUGHT + WORDS + " and the rest", {"stop": [WORDS[30:] + " and"]}),
    "characters": (THOUGHT + "".join(chr(0x1F600 + number) + "é " for number in range(60)), {}),
    "schema": (THOUGHT + json.dumps({"text": WORDS}), {"response_format": {"type": "json_object", "schema": SCHEMA}}),
    "calls": (THOUGHT + call_of(WORDS[:200]) + call_of(WORDS[200:280]), TOOLS),
    "logprobs": (THOUGHT + WORDS, {"logprobs": True, "top_logprobs": 1}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_paused_reply_equals_the_unpaused_one(scripted, case):
    reply, fields = CASES[case]
    body = cued(reply, **fields)
    _, alone = streamed(scripted, body)
    assert alone["tokens"][1] > 300
    assert streamed_with_pauses(scripted, body | {"pause_at": [9, 60, 150, 260]}) == alone


def test_a_long_chat_that_is_sent_as_exact_text_is_paused_too(scripted):
    body = cued(THOUGHT + WORDS, pause_at=[9, 100])
    body["messages"][:0] = [user("Hi <think>"), {"role": "assistant", "content": "Yes"}] * 5
    reply = streamed_with_pauses(scripted, body)
    assert (reply["reasoning"], reply["content"]) == ("Hm.", WORDS)


def test_a_paused_reply_that_is_not_streamed_has_its_calls_and_counts(scripted):
    body = cued(THOUGHT + call_of(WORDS), **TOOLS)
    alone = scripted.ok(CHAT, body)
    paused = answered_with_pauses(scripted, CHAT, body | {"pause_at": [9, 100]})
    (call,) = paused["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"text": WORDS}
    assert paused["usage"]["total_tokens"] == alone["usage"]["total_tokens"]
    record = scripted.record(paused)
    assert record["pauses"]
    assert record["generated_tokens"] == alone["usage"]["completion_tokens"]
    assert not scripted.status()["lost"]


@pytest.mark.parametrize("text", [WORDS, "naïve 😀 " * 30], ids=["by-ids", "by-text"])
def test_a_paused_completion_equals_the_unpaused_one(scripted, text):
    body = {"prompt": scripted_model.cue(text + " END more", ""), "temperature": 0, "stop": [" END"], "n_predict": 480}
    alone = scripted.ok("/completion", body)
    paused = answered_with_pauses(scripted, "/completion", body | {"pause_at": [9, 100, 200]})
    assert alone["content"] == text
    for field in ("content", "prompt", "tokens_predicted", "tokens_evaluated", "stop_type"):
        assert paused[field] == alone[field]


@pytest.mark.parametrize("thought", [THOUGHT, ""], ids=["paused", "promised"])
def test_scripted_replies_that_outgrow_the_pool_together_are_exact(scripted, thought):
    texts = [f"{name} {WORDS}" for name in ("Ann", "Bob", "Cat", "Dan")]
    replies = together(lambda text: streamed(scripted, cued(thought + text))[1], texts)
    assert [reply["content"] for reply in replies] == texts


@pytest.mark.parametrize(("fields", "event"), [({}, "pause"), ({"unnoticed": True}, "pool_overflow")])
def test_two_streams_that_outgrow_the_pool_both_arrive_whole(plain, fields, event):
    bodies = [{"messages": [user(letter * 400)], **LETTERS, "max_tokens": 900, **fields} for letter in "ab"]
    before = plain.status()["events"].get(event, 0)

    def have_met():
        """So fast a model may end one reply before the other has got far."""
        plain.ok("/admin/erase", {})
        replies = together(lambda body: streamed(plain, body)[1], bodies)
        assert [(reply["tokens"][1], len(reply["content"])) for reply in replies] == [(900, 900)] * 2
        return plain.status()["events"].get(event, 0) > before

    wait_for(have_met, "the replies to outgrow the pool")


def test_a_short_chat_passes_a_large_prompt_that_waits_for_room(tmp_path):
    with Warmslot(tmp_path, {"shared_context": POOL, "args": "-t 1"}) as warmslot, ThreadPoolExecutor() as pool:
        ann = warmslot.events(CHAT, {"messages": [user(prose("ann", 300))], **ENDLESS})
        next(ann)
        cat = pool.submit(warmslot.chat, [user(prose("cat", 1500))])
        wait_for(lambda: warmslot.status()["waiting"], "the large prompt to queue")
        warmslot.chat([user("Hi")])
        assert warmslot.status()["waiting"] == 1
        ann.close()
        assert cat.result()["usage"]["prompt_tokens"] > 1500


def test_replies_that_each_fit_the_context_never_fail_each_other(plain):
    draw = random.Random(0)
    kinds = [{}, {"stream": True}, {"seed": 1, "temperature": 0.8}, {"grammar": "root ::= [a-z ]+"}]

    def request(number):
        text = str(number) * draw.randrange(20, 500)
        route, fields = draw.choice([(CHAT, {"messages": [user(text)]}), ("/v1/completions", {"prompt": text})])
        return route, {**fields, **LETTERS, "max_tokens": draw.randrange(500, 1100), **kinds[number % 6 % 4]}

    def generated(request):
        route, body = request
        if not body.get("stream"):
            return plain.ok(route, body)["usage"]["completion_tokens"]
        *_, last = plain.events(route, body | {"stream_options": {"include_usage": True}})
        return last["usage"]["completion_tokens"]

    requests = [request(number) for number in range(6)]
    before = plain.status()["events"].get("pause", 0)
    assert together(generated, requests) == [body["max_tokens"] for _, body in requests]
    assert plain.status()["events"]["pause"] > before
    assert not plain.status()["lost"]


def test_a_hybrid_model_goes_on_after_a_pause(tmp_path):
    keys = {"model": models.hybrid_model(), "shared_context": POOL, "args": "-t 1"}
    with Warmslot(tmp_path, keys, plugins=pauser(tmp_path)) as warmslot:
        body = {"messages": [user(prose("hybrid", 100))], **ENDLESS, "max_tokens": 60, "pause_at": [5, 15, 25]}
        reply = streamed_with_pauses(warmslot, body)
        assert reply["tokens"][1] == len(reply["content"].split()) == 60
        assert not warmslot.status()["lost"]
