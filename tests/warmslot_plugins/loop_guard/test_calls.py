"""A reply that makes one call again and again."""

import json

import pytest

from warmslot.plugin import Delta
from warmslot.testing import Harness
from warmslot_plugins.loop_guard import LoopGuard


def reply_of(arguments, size=3, settings=None, **fields):
    deltas = []
    for index, text in enumerate(arguments):
        deltas.append(Delta(tool_calls=[{"index": index, "id": f"c{index}", "function": {"name": "run"}}]))
        pieces = (text[start : start + size] for start in range(0, len(text), size))
        deltas += [Delta(tool_calls=[{"index": index, "function": {"arguments": piece}}]) for piece in pieces]
    outcome = Harness(LoopGuard, settings, context=10**5).chat("Go", deltas, **fields)
    made = [call["function"]["arguments"] for call in outcome.reply.tool_calls]
    return made, outcome.reply.finish_reason, outcome.request.notes.get("stopped")


A, B, C, D = (json.dumps({"command": f"{{{letter}}}"}) for letter in "abcd")
LONG = json.dumps({"text": " ".join(str(number**3) + "x" * (number % 7) for number in range(200))})


@pytest.mark.parametrize(
    ("made", "kept"),
    [
        ([A] * 60, 3),
        ([A] * 21, 3),
        ([B, *[A] * 29], 4),
        ([A, B] * 29, 6),
        ([LONG] * 29, 3),
        (['{"a":1,"b":2}', '{"b": 2, "a": 1}'] * 19, 3),
    ],
    ids=["many", "twenty-one", "after-another", "by-turns", "long", "respelled"],
)
@pytest.mark.parametrize("size", [1, 3, 10**6])
def test_copies_are_cut_and_the_rest_can_be_run(made, kept, size):
    assert reply_of(made, size) == (made[:kept], "tool_calls", "repetition")


@pytest.mark.parametrize(
    "made",
    [[A] * 3, [A] * 5, [A] * 20, [A, B] * 9, [*[A] * 20, B, *[A] * 9], [A, A, A, B], [B, A, C, A, D, A, LONG, A]],
)
def test_other_calls_pass_whole(made):
    assert reply_of(made) == (made, "tool_calls", None)


def test_a_held_call_that_runs_into_the_limit_is_sent_as_far_as_it_got():
    assert reply_of([A, A, A, B], 8, max_tokens=14) == ([A, A, A, B[:8]], "length", None)


def test_copies_that_run_into_the_limit_are_not_sent():
    assert reply_of([A] * 9, 99, max_tokens=15) == ([A] * 3, "length", "repetition")


def test_copies_pass_when_loops_are_not_looked_for():
    assert reply_of([A] * 29, settings={"detect_loops": False})[0] == [A] * 29
