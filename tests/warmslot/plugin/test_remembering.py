"""What is remembered of a reply that a watcher has changed."""

import json

import pytest

from benchmarks.support.templates import assistant, path_of, result, user
from warmslot.plugin import Delta, Plugin, hook, rewrite_text
from warmslot.testing import Harness

TOOLS = [{"type": "function", "function": {"name": "save", "parameters": {"type": "object"}}}]
CALL = {"index": 0, "id": "a" * 32, "type": "function", "function": {"name": "save", "arguments": "{}"}}


def masking_in(name):
    """With a watcher of its own, and none of the helpers."""

    def hide(self, request):
        rewrite_text(request, lambda text: text.replace("Ann", "X1"))

    def watch(delta):
        delta.content = delta.content.replace("X1", "Ann").replace("secret", "")
        delta.reasoning = delta.reasoning.replace("X1", "Ann").replace("secret", "")

    hooks = {
        name: hide,
        "watch_reply": lambda self: watch,
        "turn_ended": lambda self, turn: vars(self).update(turn=turn),
    }
    plugin = type("Mask", (Plugin,), {name: hook(method) for name, method in hooks.items()})
    return Harness(plugin, template=path_of("thinker"))


@pytest.fixture(scope="module", params=["request_started", "rewrite_request"])
def harness(request):
    return masking_in(request.param)


def go_on(harness, question, reasoning):
    """A loop with a tool, by a client that drops reasoning."""
    first = harness.chat(question, [Delta(reasoning=reasoning), Delta("For X1"), Delta(tool_calls=[CALL])], tools=TOOLS)
    remembered = harness.plugin.turn.reply
    history = [
        user(question),
        assistant(first.reply.content, tool_calls=first.reply.tool_calls),
        result("Ok", CALL["id"]),
    ]
    return first, remembered, harness.chat(history, tools=TOOLS)


def test_where_it_only_undid_a_mask_the_models_own_text_is_remembered(harness):
    first, remembered, second = go_on(harness, "I am Ann", "X1 asks")
    assert (first.reply.reasoning, first.reply.content) == ("Ann asks", "For Ann")
    assert (remembered.reasoning, remembered.content, "X1 asks" in remembered.raw) == ("X1 asks", "For X1", True)
    assert second.prompt.text.startswith(first.prompt.text + remembered.raw)
    assert "Ann" not in json.dumps(harness.sent)


def test_what_it_took_out_stays_out_and_the_rest_stays_masked(harness):
    _, remembered, second = go_on(harness, "This is Ann", "X1 has a secret plan")
    assert (remembered.reasoning, remembered.raw) == ("X1 has a  plan", None)
    assert "X1 has a  plan" in second.prompt.text


def test_a_forced_answer_goes_on_from_the_masked_reasoning(harness):
    replies = iter([[Delta(reasoning="X1 asks")], "For X1"])
    reply = harness.chat("Ann here", lambda _: next(replies)).reply
    assert (reply.reasoning, reply.content, "Ann" in json.dumps(harness.sent)) == ("Ann asks", "For Ann", False)


@pytest.mark.parametrize("kind", ["chat", "complete"])
def test_a_second_ask_quotes_the_masked_reply(harness, kind):
    replies = iter([[Delta('"X1"')], [Delta('["X1"]')]])
    form = {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": {"type": "array"}}}
    reply = getattr(harness, kind)("List Ann", lambda _: next(replies), response_format=form).reply
    assert (reply.content, "Ann" in json.dumps(harness.sent)) == ('["Ann"]', False)
