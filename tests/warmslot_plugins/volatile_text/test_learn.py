import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.support.templates import assistant, system, user
from tests.support.stage import Stage
from warmslot_plugins.overflow import Overflow
from warmslot_plugins.volatile_text import VolatileText

RULES = [f"Rule number {number} says that every change must be read twice before it is made.\n" for number in range(30)]
NOTE = "[Keep the tone light.]"


def agent(folder, date="2031-04-02", status=()):
    environment = f"<env>\nFolder: /work/{folder}\nPlatform: linux\nDate: {date}\n</env>\n"
    return system("".join([*RULES[:20], environment, *RULES[20:], f"On {folder}-branch\n", *status]))


def shared(prompt):
    return prompt.partition("<|user|>")[0]


def turns(count, start=0):
    return [one for n in range(start, count) for one in (user(f"Question {n} {'.' * 80}"), assistant(f"Answer {n}."))]


@pytest.fixture
def stage():
    return Stage("steady", VolatileText, learn=True)


def test_from_the_third_folder_on_the_system_prompt_is_shared(stage):
    preambles = [agent("apple"), agent("birch"), agent("cedar", "2031-04-03", ["M a.py\n", "M b.py\n"])]
    first, second, third = (stage.prompt([preamble, user("Hi")]) for preamble in preambles)
    assert preambles[0]["content"] in first
    assert shared(second) == shared(third)
    assert all(rule in shared(third) for rule in RULES)
    assert "Folder: /work/cedar\nPlatform: linux\nDate: 2031-04-03" in third
    assert "apple" not in third
    assert "birch" not in third


def test_sessions_in_one_folder_share_their_notes_too(stage):
    stage.prompt([agent("apple"), user("Hi")])
    one, other = (stage.prompt([agent("birch"), user(question)]) for question in ("One?", "Other?"))
    assert one.partition("One?")[0] == other.partition("Other?")[0]


def test_a_newcomer_never_changes_a_running_conversation(stage):
    last = dict.fromkeys(("apple", "birch", "cedar"), "")
    for count in range(3):
        for folder, before in last.items():
            last[folder] = stage.prompt([agent(folder), *turns(count), turns(count + 1)[-2]])
            assert last[folder].startswith(before)


def test_nothing_is_learnt_from_another_scope_or_another_prompt(stage):
    stage.prompt([agent("apple"), user("Hi")], scope="ann")
    stage.prompt([system("".join(RULES[:10]) + "Write a title. " * 100), user("Hi")])
    assert agent("birch")["content"] in stage.prompt([agent("birch"), user("Hi")])


def test_lore_that_comes_and_goes_costs_only_the_newest_turn(stage):
    prompts = []
    for count, lore in enumerate([[], ["Dragons sleep."], ["Elves sing.", "Orcs march."], [], ["Dragons sleep."]]):
        preamble = [system("".join(RULES[:20])), *map(system, lore), system("".join(RULES[20:]))]
        prompts.append(stage.prompt([*preamble, *turns(count + 1)[:-1]]))
        assert all(entry in prompts[-1].rpartition("Question")[2] for entry in lore)
    for before, after in itertools.pairwise(prompts[1:]):
        assert after.startswith(before.rpartition("Question")[0])


@settings(max_examples=25)
@given(st.lists(st.dictionaries(st.integers(0, 29), st.sampled_from(["", "\n", "New. ", "A: b\n"])), max_size=4))
def test_every_line_of_a_prompt_reaches_the_model_once(edits):
    stage = Stage("steady", VolatileText, learn=True)
    for edit in edits:
        text = "".join(edit.get(number, rule) for number, rule in enumerate(RULES))
        prompt = stage.prompt([system(text), user("Hi")])
        for line in (*RULES, "New.", "A: b"):
            assert prompt.count(line.strip()) == text.count(line.strip())


@pytest.mark.parametrize(("role", "depth"), [(system, 0), (system, 1), (system, 4), (user, 1), (user, 4)])
@pytest.mark.parametrize("start", [1, 5])
def test_a_message_that_moves_each_turn_stays_where_it_was(stage, role, depth, start):
    last = ""
    for count in range(start, start + 5):
        chat = turns(count)[:-1]
        chat.insert(max(len(chat) - depth, 0), role(NOTE))
        prompt = stage.prompt([system("Narrate."), *chat])
        assert prompt.startswith(last)
        assert prompt.count(NOTE) == 1
        last = prompt
    assert stage.request.notes == {"volatile_text": {"moved_messages": 1}}


def test_a_message_that_is_said_again_or_was_absent_is_not_moved(stage):
    for count, nudge in enumerate(["As Ann.", "As Bob.", "As Ann."], 1):
        assert stage.prompt([*turns(count)[:-1], system(nudge)]).endswith(f"{nudge}<|end|>\n<|assistant|>\n")
    history = []
    for _ in range(3):
        history += [user("Go."), system(NOTE)]
        assert stage.prompt(history).endswith(f"{NOTE}<|end|>\n<|assistant|>\n")
        history.append(assistant("Done."))


@pytest.mark.parametrize("window", [100, 24])
def test_a_trim_keeps_the_notes_and_holds_its_cut(window):
    stage = Stage("steady", VolatileText, [(Overflow, {"policy": "trim"})], learn=True, clocks=True)
    stage.model.context = 7000
    stage.prompt([agent("apple"), user("Hi")])
    last, cold = "", []
    for count in range(1, 37):
        chat = turns(count, max(count - window, 0))
        reply = chat.pop()
        prompt = stage.prompt([agent("birch"), *chat[:-4], system(NOTE), *chat[-4:]], reply)
        assert [prompt.count(text) for text in ("/work/birch", "2031-04-02", NOTE)] == [1, 1, 1]
        last, cold = prompt, cold + [count] * (not prompt.startswith(last))
    assert stage.request.notes["trimmed_messages"]
    assert len(cold) == 1


def session(folder, question, *later):
    """As coding agents open: the folder is in the system prompt, among blocks, and in instructions that come last."""
    status = f"Current branch: {folder}\n" + f" M {folder}.py, a file with changes\n" * 9 + f"5b96e10 Start {folder}\n"
    memory = f"Use /home/ann/.agent/-home-ann-{folder}. <p>Keep /etc/hosts out of the working directory.</p>\n"
    blocks = f"<r>In /home/ann/{folder}</r>\n<skills>{RULES[29]}</skills>\n<r>{RULES[28]}</r>\n"
    environment = f"Working directory: /home/ann/{folder}\n" + "".join(RULES[14:28])
    preamble = "".join([*RULES[:5], memory, *RULES[5:10], status, *RULES[10:14]])
    return [system(preamble), user(blocks + question), system(environment), *later]


def test_the_second_folder_shares_all_that_is_not_about_the_first(stage):
    first = stage.prompt(session("apple", "One?"))
    assert stage.request.notes == {"volatile_text": {"notes": 3, "joined_messages": 1, "moved_blocks": 1}}
    lead, before_question = stage.request.shared_ends
    assert first.partition(before_question)[2].startswith("One?")
    second = stage.prompt(session("birch", "Other?"))
    common = "".join(first.partition(lead)[:2])
    assert second.startswith(common)
    assert all(text in common for text in [*RULES, "/etc/hosts"])
    assert (second.count("apple"), second.count("birch")) == (0, str(session("birch", "")).count("birch"))


def test_a_session_goes_on_from_its_rearranged_opening(stage):
    first = stage.prompt(session("apple", "One?"))
    reminder = system("".join(RULES))
    second = stage.prompt(session("apple", "One?", assistant("Yes."), user("Two?"), reminder))
    assert second.startswith(first)
    assert second.index("Two?") < second.rindex(RULES[0])
