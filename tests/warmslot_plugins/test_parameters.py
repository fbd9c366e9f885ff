import pydantic
import pytest

from warmslot.plugin import Request
from warmslot.testing import Harness
from warmslot_plugins.parameters import Parameters, ParametersSettings

RULES = {
    "strip": ["seed"],
    "defaults": {"temperature": 0.7, "top_k": 20, "max_tokens": 100, "chat_template_kwargs": {"a": 1}},
    "set": {"min_p": 0, "stop": "END"},
    "aliases": {
        "quick": {
            "strip": ["tools"],
            "defaults": {"temperature": 0.1},
            "set": {"min_p": 0.2, "n_predict": 5, "chat_template_kwargs": {"enable_thinking": False}},
        }
    },
}


def rewritten(body, **fields):
    request = Request(body=body, **fields)
    Parameters(ParametersSettings(**RULES), None).rewrite_request(request)
    return request


def test_defaults_yield_to_the_client_and_set_does_not():
    request = rewritten({"seed": 1, "top_k": 3, "min_p": 0.5, "chat_template_kwargs": {"a": 2}}, max_tokens=7)
    assert request.body == {
        "temperature": 0.7,
        "top_k": 3,
        "min_p": 0,
        "stop": ["END"],
        "chat_template_kwargs": {"a": 2},
    }
    assert (request.max_tokens, rewritten({}).max_tokens) == (7, 100)


def test_an_alias_adds_its_rules_and_wins():
    body = {"tools": [{}], "tool_choice": "required", "chat_template_kwargs": {"enable_thinking": True, "b": 2}}
    request = rewritten(body, requested_model="quick", max_tokens=7, allowed_tools=["t"])
    assert (body["temperature"], body["top_k"], body["min_p"], request.max_tokens) == (0.1, 20, 0.2, 5)
    assert body["chat_template_kwargs"] == {"a": 1, "b": 2, "enable_thinking": False}
    assert (body.keys() & {"tools", "tool_choice"}, request.allowed_tools) == (set(), None)


@pytest.mark.parametrize(
    "rules",
    [{"strip": ["messages"]}, {"set": {"n": 2}}, {"set": {"max_tokens": "a"}}, {"defaults": {"seed": None}}],
)
def test_a_rule_that_cannot_work_is_refused_by_name(rules):
    (names,) = rules.values()
    with pytest.raises(pydantic.ValidationError, match=f"`{next(iter(names))}`"):
        ParametersSettings(aliases={"quick": rules})


@pytest.mark.parametrize("rule", ["set", "defaults"])
def test_the_reply_is_checked_against_a_schema_from_the_rules(rule):
    harness = Harness(Parameters, {rule: {"json_schema": {"const": 1}}})
    assert harness.chat("Go", "1").request.notes == {}
    assert harness.chat("Go", "2").request.notes["violations"] == ["json_schema.const"]
