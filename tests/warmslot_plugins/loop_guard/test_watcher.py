"""Good replies arrive whole, and loops end, wherever in a reply they stand."""

import json
import random

import pytest

from benchmarks.support.talk import prose
from tests.support import regular_replies
from warmslot.plugin import Delta
from warmslot_plugins.loop_guard.watcher import LimitWatcher, LoopWatcher


def in_answer(tokens):
    return (Delta(piece, generated=count) for count, piece in enumerate(tokens, 1) if piece)


def in_reasoning(tokens):
    return (Delta(reasoning=piece, generated=count) for count, piece in enumerate(tokens, 1) if piece)


def in_call(tokens):
    for count, piece in enumerate(tokens, 1):
        if piece:
            yield Delta(tool_calls=[{"index": 0, "function": {"arguments": piece}}], generated=count)


def held_by_parser(tokens):
    """As the server's slot shows them, a few times a second."""
    for start in range(0, len(tokens), 50):
        yield Delta(generated=start + 50, unparsed="".join(tokens[start : start + 50]))


def first_stop(deltas):
    watcher = LoopWatcher(LimitWatcher(None, None))
    return next(((delta.generated, stop) for delta in deltas if (stop := watcher(delta))), None)


@pytest.mark.parametrize("count", [13, pytest.param(260, marks=pytest.mark.slow)])
def test_replies_that_repeat_for_good_reason_are_never_cut(tokens_of, count):
    cut = []
    for name, text in regular_replies.generate(count, lambda text: len(tokens_of(text))):
        tokens = tokens_of(text)
        argument = ['{"text": "', *(json.dumps(piece)[1:-1] for piece in tokens), '"}']
        places = (in_answer(tokens), in_call(argument), held_by_parser(tokens))
        cut += [(name, stop) for deltas in places if (stop := first_stop(deltas))]
    assert cut == []


@pytest.mark.parametrize("place", [in_answer, in_call, held_by_parser])
@pytest.mark.parametrize(
    "unit",
    [" the", "0", "0, ", "我不知道。", "The answer is 42. ", prose("paragraph", 700) + ".\n\n"],
    ids=["word", "digit", "numbers", "chinese", "sentence", "paragraph"],
)
def test_an_exact_loop_ends_after_4000_tokens(tokens_of, place, unit):
    lead = tokens_of(prose("lead", 300) + ".\n")
    cycle = tokens_of(unit)
    count, stop = first_stop(place(lead + cycle * (5000 // len(cycle))))
    assert stop.reason == "repetition"
    assert 3990 <= count - len(lead) <= 4100


@pytest.mark.parametrize("place", [in_answer, in_reasoning, in_call, held_by_parser])
def test_blank_tokens_end_a_reply_after_300(place):
    blanks = random.Random(1).choices([" ", "\n", "\t", "\n\n", "\u200b"], k=300)
    assert first_stop(place(["Yes", *blanks[:299]] * 2)) is None
    count, stop = first_stop(place(["Yes"] * 50 + blanks))
    assert (count, stop.reason) == (350, "whitespace")


def test_tokens_that_spell_nothing_end_a_reply_after_300():
    count, stop = first_stop(held_by_parser([""] * 1000))
    assert (count, stop.reason) == (300, "empty_tokens")


def test_tokens_whose_text_is_unknown_go_on_to_the_limit():
    assert first_stop(Delta(generated=count) for count in range(0, 100_000, 50)) is None


def test_a_counter_is_a_loop_only_in_reasoning(tokens_of):
    tokens = tokens_of("".join(f"Step {n}: check it again.\n" for n in range(1, 600)))
    assert first_stop(in_answer(tokens)) is None
    count, stop = first_stop(in_reasoning(tokens))
    assert (stop.reason, stop.then_answer) == ("counter", True)
    assert count <= 1000
