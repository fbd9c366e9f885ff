"""What would hold the server is made cheaper or refused, and what real clients send is left as it is."""

import copy
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.long.costly import GRAMMARS, SCHEMAS
from tests.support.dialects import parsed
from warmslot.api.dialects.native import Native
from warmslot.api.dialects.openai import Chat
from warmslot.errors import RequestError
from warmslot.validation.grammar import Grammar
from warmslot.validation.grammar_cost import affordable, factored


def completion(**fields):
    return parsed(Native(), {"prompt": "Hi"} | copy.deepcopy(fields)).requests[0]


def with_tool(schema):
    tool = {"type": "function", "function": {"name": "t", "parameters": copy.deepcopy(schema)}}
    return parsed(Chat(), {"messages": [{"role": "user", "content": "Hi"}], "tools": [tool]}).requests[0]


@pytest.mark.parametrize("name", ["plain", "empty", "a token", "words", "1000 words"])
def test_a_cheap_grammar_goes_on_as_it_came(name):
    assert completion(grammar=GRAMMARS[name]).body["grammar"] == GRAMMARS[name]


@pytest.mark.parametrize("name", ["sums", "options that begin alike"])
def test_options_that_begin_alike_are_joined(name):
    cheaper = completion(grammar=GRAMMARS[name]).body["grammar"]
    assert cheaper != GRAMMARS[name]
    assert affordable(cheaper)[0] == cheaper


@pytest.mark.parametrize(
    "name",
    [
        "no such character",
        "options that begin alike, unseen",
        "empty rules that double",
        "doubling with each letter",
        "many parses of a token",
        "repeats of repeats",
        "many optional items",
        "long repetitions",
    ],
)
@pytest.mark.parametrize("opening", ["", '"Only after a long while" [0-9]{500} "," '])
def test_a_costly_grammar_is_refused_wherever_its_cost_lies(name, opening):
    grammar = f"root ::= {opening}late\n" + GRAMMARS[name].replace("root", "late")
    with pytest.raises(RequestError, match="`grammar`"):
        completion(grammar=grammar)


options = st.recursive(
    st.sampled_from(["[a]", "[b]", "[ab]", "[a]?", "[b]{1,2}"]),
    lambda inner: st.lists(st.lists(inner, max_size=3).map(" ".join), min_size=1, max_size=3).map(
        lambda some: f"({'|'.join(some)})"
    ),
    max_leaves=10,
)


@settings(max_examples=40)
@given(options, st.lists(st.text("ab", max_size=4), min_size=8, max_size=8))
def test_a_factored_rule_allows_the_same_texts(rule, texts):
    after = str(factored(Grammar(f"root ::= {rule}").rules["root"]))
    for text in texts:
        assert bool(re.fullmatch(after, text, re.VERBOSE)) == bool(re.fullmatch(rule, text, re.VERBOSE))


@pytest.mark.parametrize(
    "name", ["plain", "an enum of 1000", "200 optional properties", "a tree whose kinds differ at once"]
)
def test_a_cheap_schema_is_enforced_in_full(name):
    assert completion(json_schema=SCHEMAS[name]).notes == with_tool(SCHEMAS[name]).notes == {}


@pytest.mark.parametrize(
    ("name", "keyword"),
    [
        ("an enum of 20000", "enum"),
        ("an ambiguous pattern", "pattern"),
        ("unions that double", "anyOf"),
        ("objects that begin alike", "anyOf"),
        ("a tree whose kinds begin alike", "anyOf"),
    ],
)
def test_a_costly_keyword_leaves_the_grammar_but_not_the_check_of_the_reply(name, keyword):
    request = with_tool(SCHEMAS[name])
    assert {place.rpartition(".")[2] for place in request.notes["not_enforced"]} == {keyword}
    assert f"({keyword}: " in str(request.body["tools"])
    assert f"({keyword}: " not in request.tool_schemas["t"].encoded.decode()


@pytest.mark.parametrize("name", ["an enum of 20000", "a long constant", "5000 optional properties", "long strings"])
def test_a_schema_that_is_too_large_is_refused(name):
    with pytest.raises(RequestError, match="`json_schema"):
        completion(json_schema=SCHEMAS[name])


@pytest.mark.parametrize(
    "fields",
    [
        {"samplers": ["infill"]},
        {"samplers": "ik"},
        {"samplers": ["Top-K", "INFILL"], "top_k": 0},
        {"samplers": ["dry", "dry"]},
        {"logprobs": 50_000},
        {"dry_sequence_breakers": ["a"] * 65},
        {"logit_bias": {"a" * 70_000: 1}},
        {"grammar_triggers": [{"type": 2, "value": "(a*)*b"}]},
        {"grammar_triggers": [{"type": 9, "value": "a"}]},
        {"chat_parser": "{}"},
        {"stop": ["a" * 2000]},
        {"temperature": 1e300},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_a_value_that_would_hold_or_end_the_server_is_refused_by_name(fields):
    with pytest.raises(RequestError) as refusal:
        completion(**fields)
    assert refusal.value.param.startswith(next(iter(fields)))


@pytest.mark.parametrize(
    "fields",
    [
        {"samplers": ["top_k", "top_p", "infill"], "top_k": 40, "n_indent": 4, "t_max_predict_ms": 1000},
        {"samplers": "edskypmxt", "top_k": -1, "typical_p": 1, "mirostat": 0, "seed": -1, "tfs_z": 1},
        {"logit_bias": [[15, False], ["Hello", -1.5]], "dry_sequence_breakers": ["\n", ":"], "min_keep": 0},
    ],
)
def test_what_editors_and_chat_pages_send_goes_on_unchanged(fields):
    assert completion(**fields).body == {"prompt": "Hi"} | fields


def test_the_infill_sampler_does_not_count_on_the_servers_own_top_k():
    assert completion(samplers="ki").body["top_k"] == 40


def test_a_template_variable_may_not_replace_the_messages():
    body = {"messages": [{"role": "user", "content": "Hi"}], "chat_template_kwargs": {"messages": []}}
    with pytest.raises(RequestError, match="reserved"):
        parsed(Chat(), body)
