"""Each cause of a miss, as the record and the log line give it. `tokenizer` is with the tests of the pause."""

import pytest

from tests.support.forcing import Said, saying, scripted, talk
from tests.support.models import recurrent_model
from tests.support.serving import Warmslot, wait_for
from tests.support.templates import assistant, system, user
from warmslot.cli.template_check.scenarios import TOOLS

NO_PAUSE = {"prefill": False}
REPLY = "Seven is the number that you want."
REASONED = f"<think>Let me work that out.</think>{REPLY}"
OTHER_TOOL = {"type": "function", "function": {"name": "dial", "parameters": {"type": "object", "properties": {}}}}


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("misses")
    models = {name: scripted(folder, name, canonicalize=NO_PAUSE) for name in ("forgetful", "moving")}
    models["off"] = scripted(folder, "forgetful", canonicalize=False)
    args = ["--threads", "1", "--ctx-checkpoints", "0"]
    models["recurrent"] = {"model": recurrent_model(), "slots": 1, "context": 512, "args": args}
    with Warmslot(folder, models=models) as server:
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
    assert all(str(miss[field]) in line for field in ("tokens", "detail", "remedy"))
    return miss


def test_a_warm_turn_and_a_new_conversation_have_no_miss(proxy, opening):
    turns = [talk(proxy, "forgetful", opening, REPLY), talk(proxy, "forgetful", onward(opening))]
    assert [proxy.record(said.answer)["miss"] for said in turns] == [None, None]


@pytest.mark.parametrize(
    ("index", "edit", "remedy"),
    [(0, system("Count badly."), "clocks"), (1, user("Edited?"), "real edit"), (2, assistant("Eight."), "real edit")],
)
def test_a_changed_message(proxy, opening, index, edit, remedy):
    first = talk(proxy, "forgetful", opening, REPLY + index * "!")
    later = onward(opening, first.message["content"])
    later[index] = edit
    second = talk(proxy, "forgetful", later)
    miss = explained(proxy, second)
    assert (miss["cause"], miss["detail"]) == ("message", f"message {index} ({edit['role']}) changed")
    assert miss["tokens"] == min(first.held, second.answer["usage"]["prompt_tokens"]) - second.reused
    assert remedy in miss["remedy"]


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
        ("forgetful", REASONED, "template", "drops the last reply's reasoning", "keep_reasoning"),
        ("moving", REPLY, "template", "rewrites earlier turns", "pause"),
        ("off", REASONED, "reply", "message 2 (the last reply)", "turn `canonicalize` on"),
    ],
)
def test_a_rewritten_turn(proxy, opening, model, spoken, cause, detail, remedy):
    talk(proxy, model, opening, spoken)
    miss = explained(proxy, talk(proxy, model, onward(opening)))
    assert miss["cause"] == cause
    assert detail in miss["detail"]
    assert remedy in miss["remedy"]


def test_a_template_that_respells_the_reply(proxy, opening):
    options = {"chat_template_kwargs": {"enable_thinking": False}}
    talk(proxy, "off", opening, REPLY, **options)
    miss = explained(proxy, talk(proxy, "off", onward(opening), **options))
    assert (miss["cause"], miss["remedy"]) == ("template", "turn `canonicalize` on")


def test_changed_options(proxy, opening):
    talk(proxy, "off", opening, REPLY, chat_template_kwargs={"enable_thinking": False})
    assert explained(proxy, talk(proxy, "off", onward(opening)))["cause"] == "options"


def test_a_request_for_no_cache(proxy, opening):
    talk(proxy, "forgetful", opening, REPLY)
    assert explained(proxy, talk(proxy, "forgetful", onward(opening), cache_prompt=False))["cause"] == "requested"


def test_an_eviction(proxy, opening):
    first = talk(proxy, "forgetful", opening, REPLY)
    proxy.ok("/admin/erase", {"model": "forgetful"})
    second = talk(proxy, "forgetful", onward(opening))
    miss = explained(proxy, second)
    assert (miss["cause"], miss["tokens"]) == ("eviction", first.held - second.reused)


def test_a_server_that_cannot_rewind(proxy):
    asked = [user("Once more. " * 20)]
    first, again = (talk(proxy, "recurrent", asked) for _ in range(2))
    miss = explained(proxy, again)
    assert (miss["cause"], miss["tokens"]) == ("server", first.answer["usage"]["prompt_tokens"])


def test_a_changed_raw_prompt(proxy):
    def complete(middle):
        prompt = f"{'Once upon a time. ' * 20}{middle}{' The end.' * 10}"
        return Said(proxy.ok("/v1/completions", {"model": "forgetful", "prompt": prompt} | saying("OK")))

    complete("A fox.")
    assert explained(proxy, complete("A hen."))["cause"] == "prompt"


def test_a_damaged_snapshot(tmp_path):
    opening = [user("Long. " * 300)]
    model = {"slots": 1, "context": 1024, "args": ["--threads", "1"]}
    with Warmslot(tmp_path, model, cache={"memory": 0}) as server:
        talk(server, "chat", opening, "OK")
        talk(server, "chat", [user("Something else.")])
        for path in wait_for(lambda: list(server.state.rglob("*.kv")), "the snapshot"):
            path.write_bytes(path.read_bytes()[::-1])
        assert explained(server, talk(server, "chat", onward(opening, "OK")))["cause"] == "snapshot"
