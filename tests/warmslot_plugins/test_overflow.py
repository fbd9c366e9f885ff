import copy

import pytest

from benchmarks.support.templates import assistant, call, result, system, user
from tests.support.stage import Stage
from warmslot.plugin import IN_HISTORY, definition_of
from warmslot_plugins.overflow import Overflow


def window(start, end, *head):
    turns = [(user(f"Question {n} {'.' * 150}"), assistant(f"Answer {n}.")) for n in range(start, end)]
    return [system("Narrate."), *head, *(message for turn in turns for message in turn)][:-1]


@pytest.fixture
def stage():
    return Stage("steady", Overflow, policy="trim")


@pytest.mark.parametrize("head", [[], [assistant("[Start]")]])
@pytest.mark.parametrize("step", [1, 2])
def test_a_sliding_window_gets_one_deep_cut_that_holds_until_the_window_passes_it(stage, step, head):
    last, cold = "", []
    for start in range(0, 20, step):
        prompt = stage.prompt(window(start, start + 18, *head))
        cold += [] if prompt.startswith(last) else [start]
        last = prompt
        assert prompt.startswith("<|system|>\nNarrate.<|end|>\n")
        assert prompt.count("Question") >= 7
    assert len(cold) == 2
    assert cold[0] == step


def test_by_default_a_sliding_window_is_left_alone():
    stage = Stage("steady", Overflow)
    assert [stage.prompt(window(start, start + 18)).count("Question") for start in range(3)] == [18] * 3


@pytest.mark.parametrize(
    "later",
    [
        window(3, 19, user("So far, the two of them have crossed the river, and have lost the map and one horse.")),
        window(0, 19)[:9] + window(0, 19)[11:],
    ],
    ids=["summary", "deleted turn"],
)
def test_a_history_that_shrinks_in_another_way_is_not_cut(stage, later):
    stage.prompt(window(0, 18))
    stage.prompt(later)
    assert stage.request.messages == later


def test_a_cut_does_not_pass_to_a_history_that_only_ends_alike(stage):
    stage.model.context = 5000
    stage.prompt(window(0, 18, user("x" * 2000), assistant("Read.")))
    assert stage.request.notes
    stage.prompt(window(0, 19, user("Hi"), assistant("Read.")))
    assert not stage.request.notes


@pytest.mark.parametrize("is_agent", [True, False], ids=["agent", "chat"])
def test_a_found_tool_stays_defined_through_every_cut_and_only_cuts_are_cold(stage, is_agent):
    """The long result is a surprise, so its cut comes on top of the one that was chosen between turns."""
    stage.model.context = 4000
    tools = {step: {"type": "function", "function": {"name": f"t{step}"}, IN_HISTORY: True} for step in (1, 2, 20)}
    texts = {step: definition_of(tool) for step, tool in tools.items()} | {22: "." * 2400}
    reply = assistant("", tool_calls=[call("{}")]) if is_agent else assistant("Go on.")
    history = [system("Work."), user("Do the task.")]
    last = ""
    trimmed = [0]
    for step in range(40):
        text = texts.get(step, f"Result {step} {'.' * 150}")
        history += [copy.deepcopy(reply), result(text) if is_agent else user(text)]
        prompt = stage.prompt(history, reply, tools=list(tools.values()))
        trimmed.append(stage.request.notes.get("trimmed_messages", 0))
        assert [prompt.count(definition_of(tool)) for tool in tools.values()] == [found <= step for found in tools]
        assert prompt.startswith(last) or trimmed[-1] > trimmed[-2]
        last = prompt
    assert 3 < len(set(trimmed)) < 10
