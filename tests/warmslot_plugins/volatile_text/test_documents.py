import itertools

import pytest

from benchmarks.support.talk import prose
from benchmarks.support.templates import assistant, system, user
from tests.support.stage import Stage
from warmslot_plugins.volatile_text import VolatileText

TASK = prose("task", 200)
WRAPPINGS = [
    lambda document, question: f"{document}\n\n{question}",
    lambda document, question: f"{question}\n\n{document}",
    lambda document, question: f"{TASK}\n{document}\n<query>{question}</query>",
    lambda document, question: f"{question}\n{document}\n{TASK}",
    lambda document, question: [{"type": "text", "text": text} for text in (document, question)],
]


def document(name):
    return f'<context>\n<source id="1">{prose(name, 60 if name == "note" else 600)}</source>\n</context>'


def prompts(stage, wrap, names):
    """Of a chat whose app attaches the named document to the newest question alone."""
    history = [system("Be brief.")]
    for number, name in enumerate(names):
        question = f"Question {number}?"
        yield stage.prompt([*history, user(wrap(document(name), question) if name else question)])
        history += [user(question), assistant(f"Answer {number}.")]


@pytest.fixture
def stage():
    return Stage("steady", VolatileText, tags=["context"])


@pytest.mark.parametrize("wrap", WRAPPINGS)
@pytest.mark.parametrize("start", [0, 2])
def test_an_unchanged_document_stays_where_it_first_stood(stage, wrap, start):
    first, *later = list(prompts(stage, wrap, [None] * start + ["report"] * 4))[start:]
    through_document = "".join(first.partition("</context>")[:2])
    for number, prompt in enumerate(later, start + 1):
        assert prompt.startswith(through_document)
        assert (prompt.count(document("report")), prompt.count(TASK)) == (1, first.count(TASK))
        assert prompt.count(f"Question {number}?") == 1
        assert len(prompt.rpartition("<|user|>")[2]) < 80
    assert stage.request.notes == {"volatile_text": {"kept_documents": 1}}


@pytest.mark.parametrize("wrap", WRAPPINGS)
def test_a_short_document_keeps_the_prefix_too(stage, wrap):
    _, *later = prompts(stage, wrap, ["note"] * 4)
    for before, after in itertools.pairwise(later):
        assert after.startswith(before.rpartition("<|user|>")[0])
        assert document("note") in after.partition("Answer 0.")[0]


def test_a_document_that_changes_or_returns_is_in_the_newest_message(stage):
    names = ["a", "a", "b", None, "a"]
    for name, prompt in list(zip(names, prompts(stage, WRAPPINGS[0], names), strict=True))[2:]:
        assert prompt.count("<context>") == bool(name)
        assert not name or document(name) in prompt.rpartition("<|user|>")[2]


def test_a_question_that_is_asked_again_stays_in_its_turn(stage):
    asked = user(WRAPPINGS[3](document("a"), "Why?"))
    stage.prompt([asked])
    prompt = stage.prompt([user("Why?"), assistant("Because."), asked])
    assert "Why?" in prompt.rpartition("<|user|>")[2]
    assert prompt.count(document("a")) == 1


@pytest.mark.parametrize("name", ["report", "note"])
async def test_the_miss_of_the_second_turn_names_the_setting(serve, name):
    proxy = await serve({"slots": 1})
    for count, history in enumerate([[], [user("Question 0?"), assistant("Answer.")]]):
        messages = [*history, user(WRAPPINGS[2](document(name), f"Question {count}?"))]
        await proxy.post("/v1/chat/completions", {"messages": messages, "max_tokens": 2})
        record = await proxy.record(count + 1)
    assert record.miss.remedy == "set `plugins: {volatile_text: {tags: [context]}}`"
