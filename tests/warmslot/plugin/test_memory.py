import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.support.templates import assistant, call, result, user
from tests.support.stage import LONG, storage
from warmslot.plugin import ConversationMemory, Plugin, Request
from warmslot.plugin.equivalence import meaning
from warmslot.plugin.memory import MAX_RIVALS

HI, HELLO, NEXT = user("Hi"), assistant("Hello."), user("Next.")
VALUES = st.recursive(
    st.none() | st.integers(-2, 2) | st.text("aé1 ", max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("ab", max_size=1), inner, max_size=2),
    max_leaves=4,
)


@pytest.fixture
def memory():
    return ConversationMemory(storage(Plugin))


def recall(memory, history):
    return asyncio.run(memory.recall_for(Request(body={"messages": history})))


def remember(memory, history, reply, data, private=None):
    memory.remember(recall(memory, history), reply, data, private=private)


def recalled(memory, history):
    return [turn.data for turn in recall(memory, history).turns]


def calling(arguments):
    return meaning(assistant("", tool_calls=[call(arguments)]), {})


@given(VALUES, VALUES)
def test_arguments_mean_the_same_exactly_when_their_values_are_equal(one, other):
    spelled = calling(json.dumps({"x": one}, indent=1, sort_keys=True))
    assert spelled == calling(json.dumps({"x": one}, ensure_ascii=False))
    assert (spelled == calling(json.dumps({"x": other}))) == (one == other)


@pytest.mark.parametrize(
    ("one", "other"),
    [("1", "true"), ("1", '"1"'), ("10", "1"), ("0.10000000000000000001", "0.1"), ('1, "x": 2', '2, "x": 1')],
)
def test_near_values_differ(one, other):
    assert calling(f'{{"x": {one}}}') != calling(f'{{"x": {other}}}')


def test_ids_count_only_for_which_result_answers_which_call(memory):
    def history(first, second, answered):
        return [HI, assistant("", tool_calls=[call("[1]", first), call("[2]", second)]), result("Done.", answered)]

    remember(memory, history("a", "b", "a"), HELLO, "data")
    assert recalled(memory, [*history("x", "y", "x"), HELLO, NEXT]) == ["data"]
    assert recalled(memory, [*history("x", "y", "y"), HELLO, NEXT]) == []


def test_a_prefill_is_not_a_reply(memory):
    remember(memory, [HI], HELLO, "data")
    assert (recalled(memory, [HI, HELLO]), recalled(memory, [HI, HELLO, NEXT])) == ([], ["data"])


def test_look_alikes_are_recalled_only_once_something_tells_them_apart(memory):
    for name in ("Ada", "Bob"):
        remember(memory, [HI], assistant("Hello.", reasoning_content=name), name)
    assert recalled(memory, [HI, HELLO, NEXT]) == []
    assert recalled(memory, [HI, assistant("Hello.", reasoning="Bob"), NEXT]) == ["Bob"]
    assert recalled(memory, [HI, assistant("Hello.", reasoning="Eve"), NEXT]) == []


def test_a_crowd_never_leaves_a_survivor_that_passes_for_the_only_one(memory):
    for number in range(3 * MAX_RIVALS):
        remember(memory, [HI], HELLO, number, private=number)
        assert recalled(memory, [HI, HELLO, NEXT]) == ([] if number else [0])


def calls(identity):
    return assistant("", tool_calls=[call("{}", identity)])


async def proofs(memory, said, sent_back, first=None, later=None):
    """Whether each of the replies that were `said` is proved, once they are `sent_back`."""

    def request(replies, fields):
        messages = [HI, *(message for reply in replies for message in (reply, NEXT))]
        return Request(body={"messages": messages, **(fields or {})})

    for number, reply in enumerate(said):
        memory.remember(await memory.recall_for(request(said[:number], first)), reply, None)
    return [turn.is_proved for turn in (await memory.recall_for(request(sent_back, later))).turns]


@pytest.mark.parametrize(
    ("said", "sent_back", "proved"),
    [
        ([HELLO, assistant(LONG), HELLO], None, [False, True, True]),
        ([calls("a" * 32), HELLO], None, [True, True]),
        ([calls("a" * 32)], [calls("b" * 32)], [False]),
        ([calls("functions.look_up_the_weather:0")], None, [False]),
        ([assistant("Hello.", reasoning="Ann."), assistant(LONG)], [HELLO, assistant(LONG)], [False, False]),
    ],
)
async def test_turns_are_proved_from_the_first_reply_that_no_other_could_hold(memory, said, sent_back, proved):
    assert await proofs(memory, said, sent_back or said) == proved


@pytest.mark.parametrize(
    ("first", "later", "proved"),
    [
        ({"tools": ["a", "b"]}, {"tools": ["b", "a"]}, True),
        ({"tools": ["ann"]}, {"tools": ["bob"]}, False),
        ({"user": "ann"}, {"user": "bob"}, False),
        ({"chat_template_kwargs": {"name": "Ann"}}, {}, False),
        ({"chat_template_kwargs": {"enable_thinking": True}}, {}, True),
    ],
)
async def test_a_proof_needs_the_same_setting(memory, first, later, proved):
    assert await proofs(memory, [assistant(LONG)], [assistant(LONG)], first, later) == [proved]


async def test_ids_find_their_own_reasoning_in_a_crowd(memory):
    replies = [calls(str(number) * 32) | {"reasoning_content": "Hm."} for number in range(MAX_RIVALS + 1)]
    for reply in replies:
        await proofs(memory, [reply], [])
    assert await proofs(memory, [], replies[-2:-1]) == [True]


def test_memory_is_bounded_and_forgets_the_oldest():
    memory = ConversationMemory(storage(Plugin, limit=20_000))
    for number in range(100):
        remember(memory, [user(str(number))], HELLO, "x" * 1000)
    known = [number for number in range(100) if recalled(memory, [user(str(number)), HELLO, NEXT])]
    assert 0 < len(known) < 20
    assert known == list(range(100 - len(known), 100))
