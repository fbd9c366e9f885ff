"""Control tokens that a message quotes."""

import json

import pytest

from tests.support.templates import assistant, call, result, system, user
from warmslot.plugin import Delta
from warmslot.testing import Harness
from warmslot_plugins.control_tokens import BREAK, ControlTokens

END = "<|im_end|>"
ESCAPED = f"<{BREAK}|im_end|>"


@pytest.fixture
def harness():
    return Harness(ControlTokens, {"escape": True})


def test_every_place_that_holds_text_is_escaped(harness):
    messages = [
        system(END),
        user([{"type": "text", "text": f"<{END}>"}]),
        assistant(END, tool_calls=[call('{"text": "\\u003c|im_end|\\u003e"}')]),
        result(f"<|pad|> <div> {END}"),
    ]
    tools = [{"type": "function", "function": {"name": "save", "description": END}}]
    outcome = harness.chat(messages, tools=tools)
    assert (outcome.prompt.text.count(END), outcome.prompt.text.count(ESCAPED)) == (5, 6)
    assert "<div>" in outcome.prompt.text
    assert outcome.request.notes == {"escaped": [END, "<|pad|>"]}


def test_text_that_quotes_none_a_prefill_and_a_raw_prompt_are_left(harness):
    plain = [user("<b>Hi</b>"), assistant("", tool_calls=[call('{"a":"\\u00e9"}')]), result("ok"), assistant(END)]
    outcome = harness.chat(plain)
    assert (outcome.request.messages, outcome.request.notes) == (plain, {})
    assert harness.complete(END).prompt.text == END
    assert BREAK not in Harness(ControlTokens).chat(END).prompt.text


def test_a_copy_in_the_reply_is_the_original_again(harness):
    pieces = [{"index": 0, "function": {"arguments": character}} for character in f'{{"old": "{ESCAPED}"}}']
    deltas = [*map(Delta, f"{ESCAPED} a{BREAK}b"), *(Delta(tool_calls=[piece]) for piece in pieces)]
    reply = harness.chat(END, deltas).reply
    assert reply.content == f"{END} a{BREAK}b"
    assert json.loads(reply.tool_calls[0]["function"]["arguments"]) == {"old": END}


def test_a_reply_that_spells_one_out_is_not_kept_as_written(harness):
    assert [harness.chat(END, text).reply.raw for text in (END, ESCAPED)] == [None, ESCAPED]
