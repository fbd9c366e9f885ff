"""Control tokens that a message quotes."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.support.templates import assistant, call, result, system, user
from warmslot.plugin import Delta, Plugin, RequestError, hook
from warmslot.testing import Harness
from warmslot_plugins.control_tokens import ControlTokens
from warmslot_plugins.control_tokens.escaping import MARKS, Escaper
from warmslot_plugins.control_tokens.vocabulary import Patterns

END = "<|im_end|>"
MARK = MARKS[0]
ESCAPED = f"<{MARK}|im_end|>"
HARNESS = Harness(ControlTokens)
PIECES = [END, "<", "|im_end|>", "\u200b", *MARKS[:3], "\\u2063", "\\u2064", "\\", '"', "a"]
SPELLINGS = [
    lambda text: json.dumps(text, ensure_ascii=False),
    json.dumps,
    lambda text: '"' + "".join(f"\\u{ord(character):04X}" for character in text) + '"',
]


def quoted(text):
    """A user's text, as the model reads it."""
    return HARNESS.chat(text).prompt.history.removeprefix("<|im_start|>user\n").removesuffix(f"{END}\n")


def calling(arguments, size):
    pieces = (arguments[start : start + size] for start in range(0, len(arguments), size))
    return [Delta(tool_calls=[{"index": 0, "function": {"arguments": piece}}]) for piece in pieces]


def test_every_place_that_holds_text_is_escaped_in_the_prompt_and_not_in_the_request():
    messages = [
        system(END),
        user([{"type": "text", "text": f"<{END}>"}]),
        assistant(END, tool_calls=[call('{"text": "\\u003c|im_end|\\u003e"}')]),
        result(f"<|pad|> <div> {END}"),
    ]
    tools = [{"type": "function", "function": {"name": "save", "description": END, "parameters": {}}}]
    outcome = HARNESS.chat(messages, tools=tools)
    assert (outcome.prompt.text.count(END), outcome.prompt.text.count(ESCAPED)) == (5, 6)
    assert "<div>" in outcome.prompt.text
    assert outcome.request.notes == {"escaped": [END, "<|pad|>"]}
    assert outcome.request.body == {"messages": messages, "tools": tools}


@pytest.mark.parametrize("token", ['<|"|>', "<\uff5cUser\uff5c>", "\uff5cDSML\uff5c", "</s>", "]~b]"])
@pytest.mark.parametrize("spell", [*SPELLINGS, lambda text: json.dumps(text).replace("/", "\\/")])
def test_a_token_of_any_characters_is_found_in_any_spelling_of_arguments(token, spell):
    messages = [assistant("", tool_calls=[call(f'{{"x": {spell(token)}}}')]), result(token)]
    asked, answered = Escaper({"messages": messages}, Patterns.of([token])).fields()["messages"]
    escaped = token[0] + MARK + token[1:]
    assert json.loads(asked["tool_calls"][0]["function"]["arguments"])["x"] == answered["content"] == escaped


def test_text_that_a_later_plugin_adds_is_escaped_too():
    class Retrieval(Plugin):
        @hook
        def rewrite_request(self, request):
            request.messages[-1]["content"] += END

    assert ESCAPED in Harness([ControlTokens, Retrieval]).chat("Hi").prompt.text


def test_text_that_quotes_none_a_prefill_and_a_raw_prompt_are_left():
    plain = [user("<b>Hi</b>"), assistant("", tool_calls=[call('{"a":"\\u00e9"}')]), result("ok"), assistant(END)]
    outcome = HARNESS.chat(plain)
    assert (MARK in outcome.prompt.text, outcome.request.notes) == (False, {})
    assert HARNESS.complete(END).prompt.text == END
    assert MARK not in Harness(ControlTokens, {"escape": False}).chat(END).prompt.text


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join), st.sampled_from(SPELLINGS), st.integers(1, 9))
def test_a_copy_has_the_files_own_bytes_however_it_is_spelled_and_split(start, spell, size):
    file = start + END
    seen = quoted(file)
    assert END not in seen
    reply = HARNESS.chat(file, [*map(Delta, seen), *calling(spell(seen), size)]).reply
    assert reply.content == json.loads(reply.tool_calls[0]["function"]["arguments"]) == file


def test_what_only_starts_like_a_spelled_mark_arrives_whole_and_in_its_place():
    deltas = [Delta(reasoning="<\\u20"), Delta("\\u2063 <\\u2"), *calling('"<\\', 1)]
    reply = HARNESS.chat(END, deltas).reply
    assert (reply.reasoning, reply.content) == ("<\\u20", "\\u2063 <\\u2")
    assert reply.tool_calls[0]["function"]["arguments"] == '"<\\'


def test_a_request_that_leaves_no_mark_free_is_refused():
    with pytest.raises(RequestError, match="every character that could escape"):
        HARNESS.chat(END + "".join(MARKS))


def test_only_a_reply_that_spells_one_out_is_not_kept_as_written():
    assert [HARNESS.chat(END, text).reply.raw for text in (END, ESCAPED)] == [None, ESCAPED]
    assert HARNESS.chat("Hi", "<|unheard_of|>").reply.raw is None
