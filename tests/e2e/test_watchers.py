"""What a plugin takes out of a reply is in none of its fields."""

import json
import re

import pytest

from benchmarks.support import models
from benchmarks.support.serving import Warmslot
from benchmarks.support.talk import QUICK, prose, user

PLUGINS = """
from warmslot.plugin import BufferingWatcher, Plugin, hook

class AtTheEnd(BufferingWatcher):
    text = ""

    def __call__(self, delta):
        self.text += delta.content
        delta.content = self.text.replace("secret", "***") if delta.finish_reason else ""

def at_once(delta):
    delta.content = delta.content.replace("secret", "***")

def erasing(delta):
    delta.content = delta.content.replace("secret", "")

class Censor(Plugin):
    @hook
    def rewrite_request(self, request):
        request.raw_stops += ("THE END",)

    @hook
    def watch_reply(self, request):
        return {"buffer": AtTheEnd(), "erase": erasing}.get(request.body.get("user"), at_once)
"""
THE, SECRET, IS, OUT, SUN = 504, 4911, 314, 578, 2388
DETAILS = {"n_probs": 1, "verbose": True, "return_tokens": True}
QUESTION = [user("Tell me.")]
ROUTES = {
    "/v1/chat/completions": {"messages": QUESTION, "logprobs": True, "top_logprobs": 1},
    "/v1/completions": {"prompt": "Tell me.", "logprobs": 1},
    "/completion": {"prompt": "Tell me."},
}


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watchers")
    (folder / "censor.py").write_text(PLUGINS)
    model = QUICK | {"model": models.one_layer_model(), "context": 4096, "slots": 1}
    model["args"] = ["--threads", 1, "--batch-size", 256]
    with Warmslot(folder, model, plugins={"censor": {"path": folder / "censor.py"}}) as endpoint:
        assert endpoint.ok("/tokenize", {"content": "The secret is out sun"})["tokens"] == [THE, SECRET, IS, OUT, SUN]
        yield endpoint


def ask(warmslot, route, tokens, stream=False, **fields):
    grammar = "root ::= " + " ".join(f"<[{token}]>" for token in tokens)
    body = {**ROUTES[route], **DETAILS, "grammar": grammar, "max_tokens": 20, "temperature": 0, **fields}
    return list(warmslot.events(route, body)) if stream else [warmslot.ok(route, body)]


def without_settings(events):
    """The request's own grammar and stop strings come back in these."""
    for event in events:
        event.pop("generation_settings", None)
        event.get("__verbose", {}).pop("generation_settings", None)
    return json.dumps(events)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    "fields", [{}, {"user": "buffer"}, {"stop": [" secret!"]}], ids=["at-once", "buffered", "behind-a-stop-string"]
)
def test_censored_text_is_in_no_field(warmslot, route, stream, fields):
    events = ask(warmslot, route, [THE, SECRET, IS, OUT], stream, **fields)
    sent = without_settings(events)
    assert "***" in sent
    assert "secret" not in sent
    assert not re.search(rf"[ \[]{SECRET}[,\]]", sent)
    assert "logprobs" in events[-1]["warmslot"]["withheld"]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_text_that_is_only_held_back_keeps_its_details(warmslot, route, stream):
    events = ask(warmslot, route, [THE, SUN, IS, OUT], stream, user="buffer")
    sent = json.dumps(events)
    places = [sent.index(f'"id": {token}, "token"') for token in (THE, SUN, IS, OUT)]
    assert places == sorted(places)
    assert "warmslot" not in events[-1]


def test_censored_text_does_not_come_back_in_the_next_prompt(warmslot):
    (first,) = ask(warmslot, "/v1/chat/completions", [SECRET, IS, OUT], user="erase")
    history = [*QUESTION, first["choices"][0]["message"], user("Go on.")]
    (second,) = ask(warmslot, "/v1/chat/completions", [THE, SUN], messages=history, user="buffer")
    assert "is out" in second["__verbose"]["prompt"]
    assert "secret" not in second["__verbose"]["prompt"]


def test_a_stop_string_that_a_plugin_added_is_reported(warmslot):
    answer = warmslot.chat(QUESTION, grammar='root ::= "Blue. THE END Or red."', max_tokens=40)
    assert answer["choices"][0]["message"]["content"] == "Blue. "
    assert answer["warmslot"] == {"stopped": "added_stop"}
    assert "__verbose" not in answer


def test_a_prefill_that_is_left_is_charged_for_what_was_evaluated(warmslot):
    body = {"messages": [user(prose("left", 3500))], "return_progress": True, "max_tokens": 1}
    events = warmslot.events("/v1/chat/completions", body)
    first = next(event for event in events if event.get("prompt_progress", {}).get("processed", 0) > 100)
    events.close()
    left = warmslot.record(first)
    warmslot.settle()
    again = warmslot.chat(body["messages"])
    assert left["prompt_tokens"] < again["usage"]["prompt_tokens"] - 1000
    assert left["prompt_tokens"] == again["timings"]["cache_n"]
