"""When a request without tools gets its conversation's back, and when it must not."""

import pytest

from benchmarks.support.templates import assistant, call, result, system, user
from tests.support.dialects import COLOUR
from warmslot.plugin import Delta, Plugin, hook
from warmslot.testing import Harness
from warmslot_plugins.summaries import Summaries

TOOLS = [{"type": "function", "function": {"name": "save", "description": "Secret"}}]
RULES = system("You are an agent.\nMind the private rules of this house.\nToday is Monday.")
LONG = "A reply that no other chat would get. " * 5
CALL = call("{}", "a" * 32)


@pytest.fixture(scope="module")
def harness():
    return Harness(Summaries, {"keep_prefix": True}, context=2048)


@pytest.fixture
def question(request):
    return user(request.node.name)


@pytest.fixture
def worked(harness, question):
    """A history that its call's id proves."""
    history = [RULES, question]
    harness.chat(history, [Delta(tool_calls=[CALL | {"index": 0}])], tools=TOOLS)
    history += [assistant("", tool_calls=[CALL]), result("Saved", CALL["id"])]
    harness.chat(history, "Done.", tools=TOOLS)
    return [*history, assistant("Done.")]


def kept(outcome):
    repairs = set(outcome.request.notes.get("repaired", ()))
    assert ("Secret" in outcome.prompt.text) == ("tools_kept" in repairs)
    return repairs & {"tools_kept", "system_prompt_kept"}


def test_the_tools_come_back_with_calls_off_on_each_further_turn(harness, worked):
    first = harness.chat([*worked, user("Sum up")], LONG, tools=[])
    second = harness.chat([*worked, user("Sum up"), assistant(LONG), user("Shorter")])
    assert (kept(first), first.request.body["tool_choice"]) == ({"tools_kept"}, "none")
    assert second.prompt.text.startswith(first.prompt.text)


def test_a_system_prompt_that_only_changed_a_line_is_the_clients(harness, worked):
    rules = system(RULES["content"].replace("Monday", "Tuesday"))
    outcome = harness.chat([rules, *worked[1:], user("Sum up")])
    assert (kept(outcome), "Monday" in outcome.prompt.text) == ({"tools_kept"}, False)


def test_another_system_prompt_goes_before_the_question(harness, worked):
    outcome = harness.chat([system("Sum chats up."), *worked[1:], user([{"type": "text", "text": "Go"}])])
    assert kept(outcome) == {"tools_kept", "system_prompt_kept"}
    assert outcome.prompt.text.index("Saved") < outcome.prompt.text.index("Sum chats up.")


@pytest.mark.parametrize(
    "fields",
    [
        {"scope": "bob"},
        {"user": "bob"},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": COLOUR}}},
    ],
)
def test_nothing_comes_back_for_someone_else_or_beside_a_schema(harness, worked, fields):
    assert not kept(harness.chat([*worked, user("Sum up")], '{"colour": "red"}', **fields))


def test_a_request_that_would_no_longer_fit_is_left_alone(harness, worked):
    alone = harness.chat([*worked, user("Sum up")], max_tokens=1).reply.prompt_tokens
    words = next(count for count in range(100, 3000, 100) if _size(harness, count) + alone > 2048 - 256)
    assert not kept(harness.chat([*worked, user("word " * words)]))


def _size(harness, words):
    return len(harness.post("/tokenize", {"content": "word " * words}).json["tokens"])


def test_a_short_reply_proves_nothing(harness, question):
    harness.chat([RULES, question], "Hello.", tools=TOOLS)
    assert not kept(harness.chat([RULES, question, assistant("Hello."), user("Sum up")]))


def test_a_sessions_id_proves_a_short_reply(harness, question):
    session = {"Session-Id": "01a2d0cc-f82a-75a0-9a70-b0bff2f59f3f"}
    harness.chat([RULES, question], "Hello.", tools=TOOLS, headers=session)
    assert kept(harness.chat([RULES, question, assistant("Hello."), user("Sum up")], headers=session))


def test_nothing_is_stored_of_a_confidential_request():
    class Discreet(Plugin):
        @hook(trylast=True)
        def rewrite_request(self, request):
            request.is_confidential = True

    harness = Harness([(Summaries, {"keep_prefix": True}), Discreet])
    assert not kept(quote(harness, TRANSCRIPT)[1])


def test_a_long_reply_brings_back_tools_but_no_system_prompt(harness, question):
    harness.chat([RULES, question], LONG, tools=TOOLS)
    rest = [question, assistant(LONG), user("Sum up")]
    assert kept(harness.chat([RULES, *rest])) == {"tools_kept"}
    assert not kept(harness.chat([system("Sum chats up."), *rest]))


def test_a_look_alike_that_had_no_tools_gets_none(harness, question):
    harness.chat([RULES, question], LONG, tools=TOOLS)
    harness.chat([RULES, question], LONG)
    assert not kept(harness.chat([RULES, question, assistant(LONG), user("And?")]))


SESSION = {"X-Session-Id": "ses_4f1b9c2d7e3aXk29LmQp"}
TRANSCRIPT = """Here it is:
[User]: Save it,
please.

[Assistant tool call]: save({"a":1})
[Tool result]: Saved
Done.
[Assistant]: Done.

[User]: A new question
Sum it up under these headings:
Done."""


def quote(harness, text, headers=SESSION, earlier=SESSION):
    called = assistant("", tool_calls=[call('{"a": 1}')])
    history = [RULES, user("Save it,\nplease."), called, result("Saved\nDone.")]
    last = harness.chat(history, "Done.", tools=TOOLS, headers=earlier)
    return last, harness.chat([system("Sum chats up."), user(text)], headers=headers)


def test_a_history_that_its_session_quotes_stands_as_it_was(harness):
    last, summary = quote(harness, TRANSCRIPT)
    assert summary.prompt.text.startswith(last.prompt.text + "Done.")
    assert "history_unquoted" in summary.request.notes["repaired"]
    question = "Here it is:\n(The conversation above)\n[User]: A new question\nSum it up under these headings:\nDone."
    assert summary.request.messages[-1] == user(f"Sum chats up.\n\n{question}")


@pytest.mark.parametrize(
    "case",
    [
        {"headers": {}},
        {"headers": {"X-Session-Id": "ses_4f1b9c2d7e3aXk29LmQ0"}},
        {"headers": {"X-Session-Id": "default"}, "earlier": {"X-Session-Id": "default"}},
        {"text": "Give this a title:\n[User]: Save it,\nplease."},
        {"text": TRANSCRIPT.replace("Saved", "Something else that went on and on and on")},
    ],
)
def test_a_quote_that_proves_nothing_is_left_alone(harness, case):
    assert not kept(quote(harness, **{"text": TRANSCRIPT} | case)[1])
