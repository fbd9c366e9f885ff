import base64
import random
import threading

import pytest

from benchmarks.support.templates import assistant, call, result, system, user
from tests.support.stage import Stage
from warmslot.testing import Harness
from warmslot_plugins.canonicalize import Canonicalize
from warmslot_plugins.volatile_text import VolatileText, scanner
from warmslot_plugins.volatile_text.clocks import CLOCK

HELLO = assistant("Hello.")
PICTURE = {"type": "image_url", "image_url": {"url": "data:,"}}


def two_turns(before, after, **settings):
    stage = Stage("steady", VolatileText, **settings)
    return stage.prompt(before, HELLO), stage.prompt([*after, HELLO, user("Next.")])


@pytest.mark.parametrize(
    "clock",
    ["2031-04-02T23:59:50Z", "Wed Apr 2 2031", "Wednesday, April 2, 2031 at 9:05 PM", "02/04/2031", "23:59 UTC"],
)
def test_a_clock_is_found_whole(clock):
    assert CLOCK.findall(f"It is {clock}. Be brief.") == [clock]


def test_by_default_a_clock_is_left_alone():
    _, prompt = two_turns([system("It is 10:00."), user("Hi")], [system("It is 10:05."), user("Hi")])
    assert prompt.startswith("<|system|>\nIt is 10:05.")


def test_a_clock_is_stated_in_the_newest_turn_and_a_deadline_stays():
    before, after = ([system(f"Deadline: 2031-05-01. Time: {time}."), user("Hi")] for time in ("10:00", "10:05"))
    shared = "<|system|>\nDeadline: 2031-05-01. Time: [see Now].<|end|>\n<|user|>\nHi"
    assert two_turns(before, after, clocks=True) == (
        f"{shared}\n\n[Now: Time: 10:00]<|end|>\n<|assistant|>\n",
        f"{shared}<|end|>\n<|assistant|>\nHello.<|end|>\n<|user|>\nNext.\n\n[Now: Time: 10:05]<|end|>\n<|assistant|>\n",
    )


def test_values_that_no_label_tells_apart_are_numbered():
    prompt = Stage("steady", VolatileText, patterns=[r"\d+"]).prompt([system("7\nRoom 8\nRoom 9"), user("Hi")])
    assert "[see Now #1]\nRoom [see Now]\nRoom [see Now #3]" in prompt
    assert "[Now: #1 7; Room 8; #3 Room 9]" in prompt


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"patterns": [r"(?<=Mode: )\w+"]}, "Mode: {}"),
        ({"tags": ["mode"]}, "<mode>{}</mode>"),
    ],
)
def test_a_note_stays_in_its_turn_until_its_value_changes(settings, text):
    stage, history, turns = Stage("steady", VolatileText, **settings), [], []
    for mode in ("plan", "plan", "build", "build", "build", "plan"):
        prompt = stage.prompt([system(f"Help. {text.format(mode)}"), *history, user("Go.")], HELLO)
        history += [user("Go."), HELLO]
        assert prompt.count("plan") + prompt.count("build") == 1
        turns.append(prompt.partition(text.format(mode))[0].count("Go."))
    assert turns == [1, 1, 3, 3, 3, 6]


@pytest.mark.parametrize(
    ("settings", "role", "one", "other"),
    [
        ({"clocks": True}, system, "Today is 2031-04-02. Rules.", "Today is 2032-11-30. Rules."),
        ({"patterns": [r"/home/\w+"]}, system, "In /home/ann. Rules.", "In /home/bob. Rules."),
        ({"patterns": [r"/home/\w+"]}, user, "In /home/ann. Rules.", "In /home/bob. Rules."),
        ({"tags": ["notes"]}, system, "Help.\n\n<notes>Ann</notes>\n\nRules.", "Help.\n\nRules."),
    ],
)
def test_conversations_share_the_text_around_their_values(settings, role, one, other):
    stage = Stage("steady", VolatileText, **settings)
    first, second = (stage.prompt([role(text), user("Hi")]).partition("Rules.") for text in (one, other))
    assert first[:2] == second[:2]
    assert first[2] != second[2]


def test_a_value_in_an_old_message_stays_there_until_it_changes():
    stage = Stage("steady", VolatileText, patterns=[r"\d+ files"])
    history, prompts = [assistant("", tool_calls=[call("{}")])], []
    for number, count in enumerate((3, 3, 4, 5)):
        later = [HELLO, user("More.")] * number
        prompts.append(stage.prompt([user("Hi"), *history, result(f"Found {count} files."), *later]))
    assert "Found 3 files." in prompts[1]
    assert prompts[3].startswith(prompts[2].partition("\n\n[Now: Found 4 files]")[0])
    assert prompts[3].endswith("More.\n\n[Now: Found 5 files]<|end|>\n<|assistant|>\n")


def test_the_pause_foresees_that_a_ticking_clock_will_leave_its_turn():
    harness, history, prefills = Harness([VolatileText, Canonicalize], {"clocks": True}), [], []
    for minute in range(5):
        outcome = harness.chat([system(f"Time: 10:0{minute}"), *history, user("Go.")], "Done. ")
        history += [user("Go."), assistant("Done.")]
        assert minute < 3 or outcome.prompt.text.startswith(prefills[-1])
        prefills.append(outcome.prefill)


@pytest.mark.parametrize(
    ("before", "after", "shown"),
    [
        (system("Be brief. It is 10:00."), system("Be thorough. It is 10:05."), "Be thorough."),
        (user("Meet me at 10:00."), user("Meet me at 11:00."), "Meet me at 11:00.<|end|>"),
        (user("Tidy up.<notes>a</notes>"), user("Clean up."), "Clean up.<|end|>"),
        (user("Tidy up.<notes>a</notes>"), user("Tidy up."), "Tidy up.<|end|>"),
    ],
)
def test_a_real_edit_reaches_the_model_in_its_place(before, after, shown):
    _, prompt = two_turns([before], [after], clocks=True, tags=["notes"])
    assert prompt.startswith(f"<|{after['role']}|>\n{shown}")


@pytest.mark.parametrize(
    "attach",
    [
        lambda text: f"{text}<r>Be brief.</r>",
        lambda text: f"<r>One.</r>\n<r>Two.</r>\n\n{text}\n<r>Three.</r>\n",
        lambda text: [{"type": "text", "text": text}, {"type": "text", "text": "<r>Be brief.</r>"}],
    ],
)
def test_a_reminder_that_moves_on_also_stays(attach):
    stage, history, last = Stage("steady", VolatileText, tags=["r"]), [], ""
    for number in range(4):
        prompt = stage.prompt([*history, user(attach(f"Task {number}."))])
        assert prompt.startswith(last)
        history, last = [*history, user(f"Task {number}."), HELLO], prompt
    assert stage.request.notes == {"volatile_text": {"kept_reminders": 3}}


def test_pictures_keep_their_places_among_the_text():
    stage = Stage("steady", VolatileText, patterns=[r"\d+"])
    stage.prompt([user([PICTURE, {"type": "text", "text": "Page 7"}, PICTURE])])
    parts = [part.get("text") for part in stage.request.messages[0]["content"]]
    assert parts == [None, "Page [see Now]", None, "[Now: Page 7]"]


@pytest.mark.parametrize(
    "fields",
    [
        "cc_version=1; cch=7b7b7;",
        "cc_version=2.1.358.640; cc_entrypoint=sdk-cli;\n",
        "cc_version=2.1.257.0a1; cc_entrypoint=cli; cch=1; cc_prev_req=req_01A; cc_prompt_id=9f-2c\r\n",
    ],
)
def test_a_billing_line_is_taken_out_of_system_messages_only(fields):
    line, stage = f"x-anthropic-billing-header: {fields}", Stage("steady", VolatileText)
    plain = stage.prompt([system("Be brief."), user(line)])
    parts = [{"type": "text", "text": text} for text in (line, "Be brief.")]
    for preamble in ([system(f"{line}Be brief.")], [system(parts)], [system(line), system("Be brief.")]):
        assert stage.prompt([*preamble, user(line)]) == plain
    assert line in plain
    assert line in Stage("steady", VolatileText, nonces=False).prompt([system(line), user("Hi")])


@pytest.mark.parametrize(
    "text",
    [
        "Drop the line x-anthropic-billing-header: cc_version=2.1 only in staging; log each drop",
        "x-anthropic-billing-header: cc_version=2.1 is dropped only in staging; log each drop",
        "Drop lines such as this:\nx-anthropic-billing-header: cc_version=2.1;\nLog each drop.",
    ],
)
def test_an_instruction_that_quotes_a_billing_line_is_unchanged(text):
    assert text in Stage("steady", VolatileText).prompt([system(text), user("Hi")])


def test_a_slow_pattern_is_given_up_once_and_off_the_event_loop(monkeypatch):
    searches, apart = [], scanner._apart
    monkeypatch.setattr(scanner, "TEXT_SECONDS", 0.02)
    monkeypatch.setattr(scanner, "_apart", lambda spans: searches.append(threading.current_thread()) or apart(spans))
    blob = base64.b64encode(random.Random(0).randbytes(300_000)).decode() + " .log"
    stage = Stage("steady", VolatileText, patterns=[r"\S+\.log\b"])
    for _ in range(2):
        assert blob in stage.prompt([user(blob)])
        assert stage.request.notes == {"volatile_text": {"unscanned_messages": 1}}
    assert len(searches) == 1
    assert searches[0] is not threading.main_thread()
