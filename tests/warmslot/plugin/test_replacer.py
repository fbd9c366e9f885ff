"""Replacing text across a stream's chunks."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.streams import cut
from warmslot.pipeline.accumulator import DeltaAccumulator
from warmslot.plugin import Delta, Replacer
from warmslot.plugin.replacer import MAX_HELD_CHARS

PATTERNS = [
    "ab|abab|b@",
    r"\d+",
    r"\bab\b",
    r"[\w.]+@[\w.]*\w",
    r"(?<=\.)a(?!b1)",
    r'\S*"\S*',
    "^a",
    "b*",
    "é😀",
    re.compile(r"A \w  # a comment", re.IGNORECASE | re.VERBOSE | re.ASCII),
]
TEXTS = st.lists(st.sampled_from(["a", "b", "ab", "1", "@", ".", " ", '"', "\\", "\n", "é", "😀"]), max_size=14)
SIZES = st.lists(st.integers(1, 7), min_size=1, max_size=5)


def piece_of(arguments, index=0, **fields):
    return Delta(tool_calls=[{"index": index, "function": {"arguments": arguments, **fields}}])


def watched(replacer, deltas):
    accumulator = DeltaAccumulator(chat=True)
    for delta in [*deltas, Delta(finish_reason="stop")]:
        replacer(delta)
        accumulator.add(delta)
    return accumulator.close()


def quoted(text):
    return text and f'<"{text}\n>'


@pytest.mark.parametrize("pattern", PATTERNS, ids=str)
@given(TEXTS.map("".join), SIZES, st.booleans())
def test_the_result_is_that_of_the_whole_text_however_it_is_cut(pattern, text, sizes, is_ascii):
    expected = re.sub(pattern, lambda match: quoted(match[0]), text)
    arguments = json.dumps({text: [text, 11]}, ensure_ascii=is_ascii)
    pieces = cut(text, sizes)
    deltas = [*(Delta(reasoning=one) for one in pieces), *map(Delta, pieces), *map(piece_of, cut(arguments, sizes))]
    reply = watched(Replacer(pattern, quoted), deltas)
    assert reply.reasoning == reply.content == expected
    assert json.loads(reply.tool_calls[0]["function"]["arguments"]) == {expected: [expected, 11]}


@pytest.mark.parametrize("arguments", ['{"a": "\\u00E9\\/ \\ud83d\\ude00", "b" : 1.10}', '{"a": "\\q \\ud83d x\\u00'])
def test_arguments_keep_their_spelling_even_if_they_are_broken(arguments):
    reply = watched(Replacer(r"\S+@\S+", "?"), map(piece_of, arguments))
    assert reply.tool_calls[0]["function"]["arguments"] == arguments


def test_of_fixed_texts_the_longest_wins_and_none_is_a_pattern():
    replacer = Replacer.of({"a.1": "one", "a.12": r"\twelve"})
    assert watched(replacer, map(Delta, "a.12 a.1 ax1 a.")).content == r"\twelve one ax1 a."
    assert watched(Replacer.of({}), [Delta("a")]).content == "a"


def test_only_a_possible_start_waits_and_not_past_the_start_of_a_call():
    replacer = Replacer.of({"secret": "x"})
    deltas = [Delta("A sec"), piece_of("", name="secret"), piece_of('"sec'), piece_of("", 1, name="next")]
    for delta in deltas:
        replacer(delta)
    assert [(delta.content, delta.call_text) for delta in deltas] == [
        ("A ", ""),
        ("sec", "x"),
        ("", '"'),
        ("", "secnext"),
    ]


def test_what_is_held_back_is_bounded():
    delta = Delta("a" * 1100)
    Replacer("a+@", "")(delta)
    assert len(delta.content) == 1100 - MAX_HELD_CHARS
