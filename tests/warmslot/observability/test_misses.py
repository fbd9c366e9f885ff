"""Each cause of a miss, as the record and the log line give it. `tokenizer` is with the tests of the pause."""

import pytest

from benchmarks.support.forcing import Said, saying, scripted, talk
from benchmarks.support.models import recurrent_model
from benchmarks.support.serving import Warmslot, wait_for
from benchmarks.support.talk import prose
from benchmarks.support.templates import assistant, system, user
from warmslot.cli.template_check.scenarios import TOOLS

NO_PAUSE = {"prefill": False}
REPLY = "Seven is the number that you want."
LONG_REPLY = prose("reply", 30)  # Only a long reply proves whose reasoning it is.
REASONED = f"<think>Let me work that out.</think>{LONG_REPLY}"
OTHER_TOOL = {"type": "function", "function": {"name": "dial", "parameters": {"type": "object", "properties": {}}}}


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("misses")
    models = {name: scripted(folder, name, canonicalize=NO_PAUSE) for name in ("forgetful", "moving")}
    models["off"] = scripted(folder, "forgetful", canonicalize=False)
    args = ["--threads", "1", "--ctx-checkpoints", "4"]
    models["recurrent"] = {"model": recurrent_model(), "slots": 1, "context": 512, "args": args}
    with Warmslot(folder, models=models, log_prompts=True) as server:
        yield server


@pytest.fixture
def opening(request):
    return [system("Count well."), user(f"{request.node.name}?")]


def onward(opening, reply=REPLY):
    return [*opening, assistant(reply), user("Why?")]


def explained(proxy, said):
    """The request's miss, once the log is seen to tell the same."""
    record = proxy.record(said.answer)
    miss = record["miss"]
    line = wait_for(lambda: next((line for line in proxy.log.splitlines() if record["id"] in line), None), "the line")
    assert all(str(miss[field]) in line for field in ("tokens", "detail"))
    assert (f"Remedy: {miss['remedy']}" in line) == (miss["remedy"] != "none")
    return miss


def test_a_warm_turn_and_a_new_conversation_have_no_miss(proxy, opening):
    turns = [talk(proxy, "forgetful", opening, REPLY), talk(proxy, "forgetful", onward(opening))]
    assert [proxy.record(said.answer)["miss"] for said in turns] == [None, None]


@pytest.mark.parametrize("index", [0, 1, 2])
def test_a_changed_message_counts_only_what_rejoins(proxy, opening, index):
    first = talk(proxy, "forgetful", opening, REPLY)
    later = onward(opening)
    later[index] = later[index] | {"content": f"{prose(index, 5)} {later[index]['content']}"}
    second = talk(proxy, "forgetful", later)
    miss = explained(proxy, second)
    assert (miss["cause"], miss["detail"]) == ("message", f"message {index} ({later[index]['role']}) changed")
    assert miss["tokens"] == pytest.approx(first.held - second.reused, abs=2)
    assert "clocks" not in miss["remedy"]


def test_an_edit_that_drops_the_later_turns_is_compared_with_the_last_edit(proxy):
    question = prose("edit", 40)
    talk(proxy, "forgetful", [user(question)], REPLY)
    talk(proxy, "forgetful", [user(question), assistant(REPLY), user("Why?")])
    for start in ("Say: ", "Say again: "):
        miss = explained(proxy, talk(proxy, "forgetful", [user(start + question)]))
        assert (miss["detail"], miss["remedy"]) == ("message 0 (user) changed", "none")
    assert miss["texts"][1].startswith(f": {question[:20]}")


def test_a_near_copy_is_found_in_another_conversation_whose_state_is_a_snapshot(proxy):
    def session(time):
        return talk(proxy, "forgetful", [system(f"{time} is the time. {prose('rules', 80)}"), user(prose(time, 9))])

    session("09:15")
    talk(proxy, "forgetful", [user("1 thing between.")])
    miss = explained(proxy, session("21:40"))
    assert (miss["cause"], miss["remedy"]) == ("message", "set `plugins: {volatile_text: {clocks: true}}`")
    assert miss["tokens"] == pytest.approx(len(prose("rules", 80)), abs=50)


@pytest.mark.parametrize("kind", ["helper", "title", "replaced question"])
def test_a_new_prompt_is_no_miss(proxy, kind):
    rules, question, reply = system(prose(kind, 60)), user(prose(f"{kind}?", 60)), prose(f"{kind}!", 20)
    talk(proxy, "forgetful", [question] if kind == "title" else [rules, question], reply)
    later = {
        "helper": [system(prose("helper's own", 60)), question, assistant(reply), user("Take notes.")],
        "title": [user(f"Find a title for: {question['content']} {reply}")],
        "replaced question": [rules, user(prose("other", 60))],
    }
    assert proxy.record(talk(proxy, "forgetful", later[kind]).answer)["miss"] is None


@pytest.mark.parametrize(
    ("model", "before", "after", "detail"),
    [
        ("forgetful", TOOLS, [OTHER_TOOL, *TOOLS], "tool 'dial' was added"),
        ("forgetful", [OTHER_TOOL, *TOOLS], TOOLS, "tool 'dial' is gone"),
        ("off", [*TOOLS, OTHER_TOOL], [OTHER_TOOL, *TOOLS], "the tools are in another order"),
    ],
)
def test_changed_tools(proxy, opening, model, before, after, detail):
    first = talk(proxy, model, opening, None, tools=before)
    miss = explained(proxy, talk(proxy, model, [*opening, first.message, user("Why?")], None, tools=after))
    assert (miss["cause"], miss["detail"]) == ("tools", detail)


@pytest.mark.parametrize(
    ("model", "spoken", "cause", "detail", "remedy"),
    [
        (
            "forgetful",
            REASONED,
            "template",
            "drops the last reply's reasoning",
            "{canonicalize: {keep_reasoning: true}}",
        ),
        ("moving", REPLY, "template", "rewrites earlier turns", "{canonicalize: {prefill: true}}"),
        ("off", REASONED, "reply", "message 2 (the last reply)", "`plugins: {canonicalize: true}`"),
    ],
)
def test_a_rewritten_turn(proxy, opening, model, spoken, cause, detail, remedy):
    talk(proxy, model, opening, spoken)
    miss = explained(proxy, talk(proxy, model, onward(opening, spoken.rpartition(">")[2])))
    assert miss["cause"] == cause
    assert detail in miss["detail"]
    assert remedy in miss["remedy"]


def test_a_template_that_respells_the_reply(proxy, opening):
    options = {"chat_template_kwargs": {"enable_thinking": False}}
    talk(proxy, "off", opening, REPLY, **options)
    miss = explained(proxy, talk(proxy, "off", onward(opening), **options))
    assert (miss["cause"], miss["remedy"]) == ("template", "set `plugins: {canonicalize: true}`")


def test_changed_options(proxy, opening):
    talk(proxy, "off", opening, REPLY, chat_template_kwargs={"enable_thinking": False})
    assert explained(proxy, talk(proxy, "off", onward(opening)))["cause"] == "options"


def test_a_request_for_no_cache(proxy, opening):
    talk(proxy, "forgetful", opening, REPLY)
    assert explained(proxy, talk(proxy, "forgetful", onward(opening), cache_prompt=False))["cause"] == "requested"


def test_an_erased_state(proxy, opening):
    first = talk(proxy, "forgetful", opening, REPLY)
    proxy.ok("/admin/erase", {"model": "forgetful"})
    second = talk(proxy, "forgetful", onward(opening))
    miss = explained(proxy, second)
    assert (miss["cause"], miss["tokens"]) == ("eviction", first.held - second.reused)
    assert (miss["detail"], miss["remedy"]) == ("its state was erased by an admin", "none")


def test_more_checkpoints_are_offered_only_if_a_useful_one_was_dropped(proxy):
    def ask(*messages):
        return talk(proxy, "recurrent", list(messages), None, max_tokens=1)

    history = [user(prose("first", 70)), assistant("Yes.")]
    for number in range(7):
        ask(*history, question := user(prose(number, 20)))
        history += [question, assistant("Yes.")]
    ask(*history, user("And?"))
    miss = explained(proxy, ask(*history[:8], user("No.")))
    assert (miss["cause"], "`args: [--ctx-checkpoints, " in miss["remedy"]) == ("server", True)

    miss = explained(proxy, ask(user(history[0]["content"][:-30])))
    assert (miss["cause"], "no resume point" in miss["detail"], miss["remedy"]) == ("server", True, "none")


def test_a_changed_raw_prompt(proxy):
    def complete(middle):
        prompt = f"{'Once upon a time. ' * 20}{middle}{' The end.' * 10}"
        return Said(proxy.ok("/v1/completions", {"model": "forgetful", "prompt": prompt} | saying("OK")))

    complete("A fox.")
    assert explained(proxy, complete("A hen."))["cause"] == "prompt"
