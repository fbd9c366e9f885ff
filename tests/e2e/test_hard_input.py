"""What crashes, hangs or gets a 500 from a bare server. The same server process must answer afterwards."""

import json
import re

import pytest

from benchmarks.support import models
from benchmarks.support.forcing import scripted, witness
from benchmarks.support.serving import Warmslot
from benchmarks.support.talk import QUICK, user
from warmslot.cli.template_check import scripted_model

CHAT = "/v1/chat/completions"
HELLO = [user("Hello")]
DEEP = "[" * 100_000 + "]" * 100_000


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def chat(**fields):
    return {"messages": HELLO, "max_tokens": 2} | fields


def raw(**fields):
    return json.dumps(chat(**dict.fromkeys(fields, "HERE"))).replace('"HERE"', *fields.values()).encode()


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hard")
    configured = {
        "chat": QUICK | {"model": models.one_layer_model()},
        "puppet": scripted(folder, "forgetful") | {"preload": True},
    }
    with Warmslot(folder, models=configured, plugins=witness(folder), limits={"body": "30MB"}) as warmslot:
        yield warmslot


@pytest.fixture
def warmslot(endpoint):
    before = endpoint.servers()
    yield endpoint
    assert endpoint.chat(HELLO)["choices"]
    assert endpoint.servers() == before


REFUSED = {
    "minItems": chat(json_schema={"type": "array", "minItems": 3, "maxItems": 1}),
    "parameters.properties.a.minLength": chat(tools=[tool("t", a={"type": "string", "minLength": 3, "maxLength": 1})]),
    "not valid JSON": raw(
        tools=f'[{{"type": "function", "function": {{"name": "t", "parameters": {{"a": {DEEP}}}}}}}]'
    ),
    "`unused` is nested": raw(unused="[" * 200 + "]" * 200),
    "arguments` is nested": chat(
        messages=[{"role": "assistant", "tool_calls": [{"function": {"name": "t", "arguments": DEEP}}]}, *HELLO]
    ),
    "`ignore_eos`": chat(grammar='root ::= "a"', ignore_eos=True),
    "`ignore_eos` can't": chat(response_format={"type": "json_object"}, ignore_eos=True),
    "`grammar`": chat(grammar="root ::= ("),
    "refers to itself": chat(json_schema={"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/a"}}}),
    "$ref": chat(json_schema={"$ref": "other.json"}),
    "`temperature`": chat(temperature="hot"),
    "`n`": chat(n=0),
    "`repeat_penalty`": chat(repeat_penalty=0),
    "`n_probs`": chat(n_probs=10**6),
    "JSON: ": b"",
    "UTF-8": b'{"messages": "\xff"}',
    "not valid JSON: ": raw(temperature="NaN"),
    "messages[0].role": chat(messages=[{"role": 3, "content": "a"}]),
    "messages[0].content[0].text": chat(messages=[user([{"type": "text"}])]),
    "content[0].video_url.url": chat(messages=[user([{"type": "video_url", "video_url": {}}])]),
    "no PDF or file": chat(messages=[user([{"type": "file", "file": {"file_id": "f"}}])]),
    "functions[0].name": chat(functions=[{}]),
    "`function_call`": chat(functions=[{"name": "t"}], function_call={"name": "other"}),
    "tools[0].custom.name": chat(tools=[{"type": "custom", "custom": {}}]),
    "`tools[0]`": chat(tools=["a"]),
    "tools[0].function": chat(tools=[{"type": "function"}]),
    "`tool_choice`": chat(tools=[tool("t")], tool_choice={"type": "function", "function": {"name": "other"}}),
    "limit is 10000": chat(messages=HELLO * 10_001),
    "maximum context length": chat(messages=[user("a " * 10**7)]),
}


@pytest.mark.parametrize("named", REFUSED)
def test_it_is_refused_by_name(warmslot, named):
    status, answer = warmslot.call(CHAT, REFUSED[named])
    assert status == 400
    assert named in answer["error"]["message"]


def test_a_body_over_the_limit_is_a_413(warmslot):
    assert warmslot.call(CHAT, b"{}", {"Content-Length": str(31 * 2**20)})[0] == 413


@pytest.mark.parametrize("pattern", [r"^\d{3}$", r"^[a\-]{2}\/\w$", r"^(?:ab|c){1,3}?\.$"])
def test_a_pattern_is_enforced_in_the_servers_dialect(warmslot, pattern):
    answer = warmslot.chat(
        HELLO, model="puppet", json_schema={"type": "string", "pattern": pattern}, max_tokens=200, temperature=1, seed=1
    )
    assert re.match(pattern, json.loads(answer["choices"][0]["message"]["content"]))


@pytest.mark.parametrize("keyword", [{"pattern": "^*a$"}, {"pattern": "[A-Z]+"}, {"maxLength": 100_000}])
def test_what_the_grammar_cannot_take_is_relaxed_and_reported(warmslot, keyword):
    answer = warmslot.chat(HELLO, json_schema={"type": "string", **keyword}, max_tokens=8)
    assert answer["warmslot"]["not_enforced"] == [f"json_schema.{name}" for name in keyword]
    assert answer["choices"][0]["message"]["content"].startswith('"')


def test_a_named_tool_is_the_one_called_and_the_prompt_still_shows_all(warmslot):
    tools = [
        tool("alpha"),
        tool("label", code={"enum": ["A"], "pattern": "[A-Z]+"}, note={"const": "b", "maxLength": 50_000}),
    ]
    tempted = [user(scripted_model.cue('<call>{"name": "alpha", "arguments": {}}</call>', "<|end|>\n<|assistant|>\n"))]
    free = warmslot.chat(tempted, model="puppet", tools=tools, max_tokens=300)
    named = warmslot.chat(tempted, model="puppet", tools=tools, max_tokens=300, tool_choice=tool("label"))
    names = [answer["choices"][0]["message"]["tool_calls"][0]["function"]["name"] for answer in (free, named)]
    assert names == ["alpha", "label"]
    assert named["warmslot"]["prompt"] == free["warmslot"]["prompt"]


@pytest.mark.parametrize("path", [CHAT, "/completion"])
def test_a_model_that_writes_broken_utf8_still_gets_its_reply_out(warmslot, path):
    body = chat(prompt="Hi", model="puppet", logit_bias=[[3 + 0x97, 200]], max_tokens=3)
    del body["prompt" if path == CHAT else "messages"]
    assert warmslot.call(path, body)[0] == 200
