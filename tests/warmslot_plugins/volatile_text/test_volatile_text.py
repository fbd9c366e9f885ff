import pytest

from tests.support.templates import Stage, assistant, system, user
from warmslot_plugins.volatile_text import VolatileText
from warmslot_plugins.volatile_text.clocks import CLOCK

HELLO = assistant("Hello.")


def two_turns(before, after, **settings):
    """Whether the second prompt extends the first, and its text: after the first, if it does."""
    stage = Stage("steady", VolatileText, **settings)
    first = stage.prompt(before, HELLO) + "Hello."
    second = stage.prompt([*after, HELLO, user("Next.")])
    return second.startswith(first), second.removeprefix(first)


@pytest.mark.parametrize(
    "clock",
    ["2031-04-02T23:59:50Z", "Wed Apr 2 2031", "Wednesday, April 2, 2031 at 9:05 PM", "02/04/2031", "23:59 UTC"],
)
def test_a_clock_is_found_whole(clock):
    assert CLOCK.findall(f"It is {clock}. Be brief.") == [clock]


def test_by_default_a_clock_is_left_alone():
    extends, prompt = two_turns([system("It is 10:00."), user("Hi")], [system("It is 10:05."), user("Hi")])
    assert not extends
    assert prompt.startswith("<|system|>\nIt is 10:05.")


def test_only_the_value_that_changed_is_stated():
    before, after = ([system(f"Deadline: 2031-05-01. Time: {time}."), user("Hi")] for time in ("10:00", "10:05"))
    assert two_turns(before, after, clocks=True) == (
        True,
        "<|end|>\n<|user|>\nNext.\n\n[Now: Time: 10:05]<|end|>\n<|assistant|>\n",
    )


def test_a_value_that_changes_back_is_stated_again():
    stage, history = Stage("steady", VolatileText, patterns=[r"(?<=Mode: )\w+"]), []
    for mode in ("plan", "build", "build", "plan"):
        prompt = stage.prompt([system(f"Mode: {mode}"), *history, user("Go.")], HELLO)
        history += [user("Go."), HELLO]
    assert [note.partition("]")[0] for note in prompt.split("[Now: ")[1:]] == ["Mode: build", "Mode: plan"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([system("Be brief. It is 10:00."), user("Hi")], [system("Be thorough. It is 10:05."), user("Hi")]),
        ([user("Meet me at 10:00.")], [user("Meet me at 11:00.")]),
        ([user("Tidy up.<notes>a</notes>")], [user("Clean up.")]),
    ],
)
def test_a_real_edit_reaches_the_model_in_its_place(before, after):
    _, prompt = two_turns(before, after, clocks=True, tags=["notes"])
    assert prompt.startswith(f"<|{after[0]['role']}|>\n{after[0]['content']}<|end|>")


@pytest.mark.parametrize(
    ("now", "stated"), [("Help. <notes>Sold it.</notes>", "<notes>Sold it.</notes>"), ("Help.", "no longer applies")]
)
def test_a_block_that_changes_or_goes_is_stated(now, stated):
    before = [system("Help. <notes>Owns a kayak.</notes>"), user("Hi")]
    extends, added = two_turns(before, [system(now), user("Hi")], tags=["notes"])
    assert extends
    assert stated in added


def test_a_nonce_is_neutralised_in_system_messages_only():
    text = "x-anthropic-billing-header: cc_version=1; cch=7b7b7;Be brief."
    parts = [{"type": "text", "text": text}]
    assert Stage("steady", VolatileText).prompt([system(text), system(parts), user(text)]).count("7b7b7") == 1
    assert "7b7b7" in Stage("steady", VolatileText, nonces=False).prompt([system(text), user("Hi")])
