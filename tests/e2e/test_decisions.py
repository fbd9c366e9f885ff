"""`/v1/systemone`, which the server runs in any slot that it likes."""

import pytest

from benchmarks.support import models, programs
from benchmarks.support.serving import Bare, Warmslot, wait_for
from benchmarks.support.talk import QUICK, evaluated, prose, user
from tests.support.decisions import write_decision_model

ROUTE = "/v1/systemone"
ASKED = {
    "state": "It has rained all night.",
    "questions": {
        "wet": {"type": "noul", "instructions": "Is the road wet?"},
        "wear": {"type": "choice", "instructions": "What to wear?", "criteria": {"boots": None, "sandals": None}},
    },
}


@pytest.fixture(scope="module")
def decider(tmp_path_factory):
    return write_decision_model(tmp_path_factory.mktemp("decider") / "decider.gguf")


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory, decider):
    text = QUICK | {"model": models.one_layer_model()}
    old = text | {"llama_server": programs.llama_server(9222)}
    listed = {"chat": text, "old": old, "decide": QUICK | {"model": decider}}
    with Warmslot(
        tmp_path_factory.mktemp("decisions"), models=listed, llama_server=models.current_server()
    ) as warmslot:
        yield warmslot


def test_the_answers_are_the_bare_servers_without_the_models_path(warmslot, decider, tmp_path):
    with Bare(tmp_path, decider, "-t", 1, "-c", 2048, binary=models.current_server()) as bare:
        theirs = bare.ok(ROUTE, ASKED)
    ours = warmslot.ok(ROUTE, ASKED | {"model": "decide"})
    assert (ours.keys(), ours["model"], ours["usage"]) == (theirs.keys(), "decide", theirs["usage"])
    assert ours["answers"]["wet"]["noul"] == pytest.approx(theirs["answers"]["wet"]["noul"], abs=0.02)
    record = wait_for(lambda: warmslot.ok("/admin/requests")["data"], "the record")[0]
    assert (record["model"], record["prompt_tokens"]) == ("decide", ours["usage"]["input_tokens"])


@pytest.mark.parametrize(("model", "cause"), [("chat", "not a decision model"), ("old", "too old")])
def test_another_model_refuses_and_keeps_its_conversations(warmslot, model, cause):
    messages = [user(prose(model, 200))]
    warmslot.chat(messages, model=model)
    status, answer = warmslot.call(ROUTE, ASKED | {"model": model})
    assert (status, answer["error"]["code"]) == (501, "not_supported")
    assert cause in answer["error"]["message"]
    again = warmslot.chat(messages, model=model)
    assert evaluated(again) < 10
    assert not warmslot.record(again)["restored"]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"state": None}, "`state` is required"),
        ({"state": "a" * 2**23}, "`state` has"),
        ({"questions": []}, "`questions` must be an object"),
        ({"questions": dict.fromkeys(map(str, range(257)))}, "limit is 256"),
        ({"questions": {"a": {"type": "essay", "instructions": "Why?"}}}, "must be one of"),
    ],
    ids=["no-state", "long-state", "array", "many", "type"],
)
def test_a_mistake_is_named(warmslot, change, problem):
    status, answer = warmslot.call(ROUTE, ASKED | {"model": "decide"} | change)
    assert status == 400
    assert problem in answer["error"]["message"]
