import asyncio
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.support.templates import assistant, call, result, system, user
from tests.support.stage import Stage
from warmslot.plugin import RequestError
from warmslot_plugins.canonicalize import Canonicalize

IRREGULAR = [
    [system("Aa"), user("Bb"), system("Cc")],
    [user("Aa"), user("Bb")],
    [system("Aa"), assistant("Bb"), user("Cc")],
    [user("Aa"), assistant("Bb"), assistant("Cc"), user("Dd")],
    [user("Aa"), assistant("", tool_calls=[call("{}")]), user("Bb")],
    [user("Aa"), assistant("", tool_calls=[call("{}")]), result("Bb"), user("Cc")],
]


@pytest.mark.parametrize("history", IRREGULAR)
def test_a_template_that_copes_gets_the_history_as_it_is(history):
    stage = Stage("steady", Canonicalize)
    assert stage.prompt(history) == asyncio.run(stage.model.render({"messages": history}))


@pytest.mark.parametrize("history", IRREGULAR)
def test_a_strict_template_refuses_it_unless_it_is_repaired(history):
    with pytest.raises(RequestError):
        Stage("strict", Canonicalize, repair_roles=False).prompt(history)
    stage = Stage("strict", Canonicalize)
    assert stage.prompt([*history, assistant("Yy"), user("Zz")]).startswith(stage.prompt(history))


def test_a_late_system_message_that_the_template_would_lose_is_kept_in_its_place():
    prompt = Stage("moving", Canonicalize).prompt([user("Aa"), assistant("Bb"), system("Cc"), user("Dd")])
    assert prompt.index("Bb") < prompt.index("[System message]\nCc") < prompt.index("Dd")


def _step(kind, number):
    text, calls = f"W{number}w", [call(f'{{"x": "W{number}{which}w"}}', f"call_{number}_{which}") for which in "ab"]
    results = [result(f"W{number}{which}rw", one["id"]) for which, one in zip("ab", calls, strict=True)]
    return {
        "round": [assistant("", tool_calls=calls[:1]), results[0]],
        "two calls": [assistant("", tool_calls=calls), *results[::-1]],
        "half answered": [assistant("", tool_calls=calls), results[1], user(text)],
        "unanswered": [assistant("", tool_calls=calls[:1]), user(text)],
        "cut": [assistant("", tool_calls=[call(f'{{"x": "{text}', "c")]), result("", "c")],
        "empty": [assistant(""), user(text)],
    }.get(kind) or [{"role": kind, "content": text}]


KINDS = ["system", "developer", "user", "assistant", "tool", "human", "narrator"]
KINDS += ["round", "two calls", "half answered", "unanswered", "cut", "empty"]
STAGES = {name: Stage(name, Canonicalize) for name in ("picky", "strict", "moving")}


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from(list(STAGES)), st.lists(st.sampled_from(KINDS), max_size=6))
def test_any_history_is_taken_whole_and_repaired_alike_on_the_next_turn(template, kinds):
    history = [message for number, kind in enumerate([*kinds, "user"]) for message in _step(kind, number)]
    first = STAGES[template].prompt(history)
    assert all(mark in first for mark in re.findall(r"W\w+w", str(history)))
    if template != "moving":
        assert STAGES[template].prompt([*history, assistant("Yy"), user("Zz")]).startswith(first)


def test_a_good_history_is_not_rendered_for_the_sake_of_repairs():
    stage, renderings = Stage("steady", Canonicalize), []
    render = stage.model.render
    stage.model.render = lambda body: renderings.append(body) or render(body)

    def trials(history):
        renderings.clear()
        stage.prompt(history)
        return [body["messages"] == history for body in renderings].count(False)

    chat = [system("Aa"), user("Bb"), assistant("Cc"), user("Dd")]
    loop = [*chat, *_step("round", 1), *_step("two calls", 2)]
    later = [*loop, assistant("Ee", reasoning_content="Hm"), user("Ff")]
    assert [trials(chat), trials(loop), trials(loop), trials(later)] == [0, 2, 0, 0]


def test_a_result_that_was_added_to_end_a_request_stays_where_the_template_would_not_need_it():
    stage, history = Stage("steady", Canonicalize), [user("Aa"), assistant("", tool_calls=[call("{}")])]
    later, render = [*history, assistant("Yy"), user("Zz")], stage.model.render

    async def as_the_server_does(body):
        if body["messages"][-1].get("tool_calls"):
            raise RequestError("Cannot continue a message with calls.")
        return await render(body)

    stage.model.render = as_the_server_does
    assert "did not run" not in stage.prompt(later)
    first = stage.prompt(history)
    assert stage.prompt(later).startswith(first)
