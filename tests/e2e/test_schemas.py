"""What the client asked for holds: schemas, strict tools, `tool_choice` and `parallel_tool_calls`."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.support.forcing import scripted, witness
from benchmarks.support.serving import Warmslot
from benchmarks.support.templates import assistant, user
from tests.long import schemas as benchmark
from tests.support import four_apis
from tests.support.four_apis import APIS, body_for
from warmslot_plugins import BUILT_IN

# It cues the first reply in the header, or the last one once the model has been told of a mistake.
PROMPTER = """
import json
from warmslot.cli.template_check.scripted_model import cue
from warmslot.plugin import Plugin, Prompt, hook

class Prompter(Plugin):
    @hook(trylast=True)
    def rewrite_prompt(self, request, prompt):
        if "X-Says" in request.headers:
            reply = json.loads(request.headers["X-Says"])[-1 if "is invalid" in prompt.text else 0]
            return Prompt(prompt.history + cue(reply, prompt.opening))
"""


def holding(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCORE = holding(x={"type": "number", "minimum": 0, "maximum": 1})
WORDS = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "string"}}, "required": ["a"]}
OPERATION = holding(op={"type": "string"}, id={"type": "integer"})
GOOD, BAD = '{"x": 0.5}', '{"x": 7.5}'
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory):
    folder = tmp_path_factory.mktemp("schemas")
    (folder / "prompter.py").write_text(PROMPTER)
    plugins = {"prompter": {"path": folder / "prompter.py"}, **witness(folder)}
    configured = {
        "json": scripted(folder, "steady") | {"slots": 2},
        "tagged": scripted(folder, "parameter_tags"),
        "bare": scripted(folder, "steady", **dict.fromkeys(BUILT_IN.keys() - {"ollama"}, False)),
    }
    with Warmslot(folder, models=configured, plugins=plugins) as endpoint:
        yield endpoint


def says(*replies):
    return {"X-Says": json.dumps(replies)}


def ask(warmslot, *replies, api="chat", stream=False, model="json", fields=None, **wanted):
    body = body_for(api, "Go", temperature=0, **wanted) | {"model": model} | (fields or {})
    return four_apis.ask(warmslot, api, body, stream=stream, headers=says(*replies))


def call(arguments):
    return f'<call>{{"name": "save", "arguments": {arguments}}}</call>'


def tagged(*parameters, end="\n"):
    lines = "".join(f"<parameter={name}>\n{value}{end}</parameter>\n" for name, value in parameters)
    return f"<tool_call>\n<function=save>\n{lines}</function>\n</tool_call>"


def arguments(answer):
    assert answer.ending == "normal", answer
    return list(map(json.loads, answer.arguments))


@pytest.mark.parametrize("api", APIS)
def test_a_broken_strict_reply_is_asked_for_once_more_and_then_fails(warmslot, api):
    assert ask(warmslot, GOOD, api=api, schema=SCORE).notes.keys() == {"prompt"}
    mended = ask(warmslot, BAD, GOOD, api=api, schema=SCORE)
    assert (mended.ending, mended.content) == ("normal", GOOD)
    assert mended.notes["asked_again"][0].endswith("schema.properties.x.maximum")
    assert "at $.x, 7.5 is greater than the maximum of 1" in mended.notes["prompt"]
    failed = ask(warmslot, BAD, api=api, schema=SCORE)
    assert (failed.status, "greater than the maximum" in failed.error) == (422, True)


@pytest.mark.parametrize("api", APIS)
def test_a_broken_strict_stream_ends_with_an_error(warmslot, api):
    assert ask(warmslot, GOOD, api=api, schema=SCORE, stream=True).content == GOOD
    answer = ask(warmslot, BAD, GOOD, api=api, schema=SCORE, stream=True)
    assert (answer.status, "greater than the maximum" in answer.error) == (200, True)


@both_ways
@pytest.mark.parametrize(
    ("keyword", "member", "value"),
    [
        ("maximum", {"type": "number", "maximum": 1}, "7.5"),
        ("multipleOf", {"type": "integer", "multipleOf": 5}, "7"),
        ("uniqueItems", {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, "[1, 1]"),
        ("pattern", {"type": "string", "pattern": r"\d{3}"}, '"abc"'),
        ("format", {"type": "string", "format": "date"}, '"2023-02-31"'),
    ],
)
def test_without_strict_a_breach_is_reported(warmslot, stream, keyword, member, value):
    answer = ask(warmslot, f'{{"x": {value}}}', schema=holding(x=member), strict=False, stream=stream)
    assert (answer.ending, json.loads(answer.content)) == ("normal", {"x": json.loads(value)})
    place = f"response_format.json_schema.schema.properties.x.{keyword}"
    assert answer.notes["violations"] == answer.notes["not_enforced"] == [place]


@pytest.mark.parametrize(
    ("member", "value"),
    [
        ({"type": "number", "multipleOf": 0.01}, "19.99"),
        ({"type": "string", "pattern": r"^\p{L}+$"}, '"été"'),
        ({"type": "string", "pattern": r"^.+\s[^a]{2}$"}, r'"C:\\x \"y\"\n\\z"'),
        ({"type": "array", "items": {"$ref": "#"}}, '[{"x": []}]'),
        ({"type": "array", "prefixItems": [{"const": 1}, {"type": "string"}], "items": False}, '[1, "a"]'),
        ({"type": "array", "prefixItems": [{"const": 1}], "items": {"type": "string"}}, '[1, "a", "b"]'),
        ({"type": "array", "items": [{"const": 1}, {"type": "string"}]}, '[1, "a"]'),
        ({"allOf": [{"type": "integer"}, {"minimum": 3}]}, "4"),
        ({"allOf": [WORDS, {"properties": {"c": {"type": "null"}}}]}, '{"a": "", "c": null}'),
    ],
)
def test_a_valid_reply_is_left_alone(warmslot, member, value):
    answer = ask(warmslot, f'{{"x": {value}}}', schema=holding(x=member), stream=True)
    assert (answer.ending, answer.content) == ("normal", f'{{"x": {value}}}')


@pytest.mark.parametrize(
    ("member", "value"),
    [
        ({"type": "integer", "minimum": 0, "maximum": 30, "multipleOf": 5}, "7"),
        ({"type": "string", "pattern": "^ab"}, '"xbc"'),
        ({"type": "string", "pattern": "^.*$"}, '"a"'),
        ({"required": ["a"], "additionalProperties": {"const": 1}, "propertyNames": {"enum": ["a"]}}, "{}"),
    ],
)
def test_the_grammar_enforces_what_it_can(warmslot, member, value):
    answer = ask(warmslot, f'{{"x": {value}}}', schema=holding(x=member), stream=True)
    assert answer.ending == "normal"


ONE = holding(a={"const": 1})
FORMS = [
    {"json_schema": ONE},
    {"json_schema": ONE, "grammar": ""},
    {"json_schema": ONE, "response_format": {"type": "text"}},
    {"response_format": {"type": "json_object", "schema": ONE}},
    {"response_format": {"type": "json_schema", "schema": ONE}},
    {"response_format": {"type": "json_schema", "json_schema": ONE}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": ONE}}},
]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/completion"])
def test_no_form_of_a_schema_is_ignored_on_any_route(warmslot, path):
    question = {"messages": [user("Go")]} if "chat" in path else {"prompt": "Go"}
    for form in FORMS:
        body = question | form | {"model": "json", "temperature": 0, "max_tokens": 100}
        answer = warmslot.ok(path, body, says('{"b": 2}'))
        choice = answer.get("choices", [answer])[0]
        assert json.loads(choice.get("text") or choice.get("message", choice)["content"]) == {"a": 1}, form


def test_a_raw_completion_is_asked_for_again_too(warmslot):
    form = {"type": "json_schema", "json_schema": {"schema": SCORE, "strict": True}}
    body = {"model": "json", "prompt": "Go", "response_format": form, "temperature": 0, "max_tokens": 100}
    assert warmslot.ok("/v1/completions", body, says(BAD, GOOD))["choices"][0]["text"] == GOOD
    assert warmslot.call("/completion", body, says(BAD))[1]["error"]["code"] == "schema_violation"


@both_ways
def test_an_assistant_prefill_counts_as_part_of_the_answer(warmslot, stream):
    fields = {"messages": [user("Go"), assistant('{"x": 0')]}
    assert ask(warmslot, ".5}", schema=SCORE, fields=fields, stream=stream).ending == "normal"
    fields = {"messages": [user("Go"), assistant('{"x": 7')]}
    assert "maximum" in ask(warmslot, ".5}", schema=SCORE, fields=fields, stream=stream).error


@pytest.mark.parametrize("api", APIS)
def test_a_strict_tools_call_is_valid_or_fails(warmslot, api):
    tool = holding(colour={"type": "string", "enum": ["red"]})
    good, bad = tagged(("colour", "red")), tagged(("colour", "mauve"))
    wanted = {"api": api, "model": "tagged", "tool": tool}
    assert arguments(ask(warmslot, bad, good, **wanted)) == [{"colour": "red"}]
    assert ask(warmslot, bad, **wanted).status == 422
    assert "'mauve' is not one of" in ask(warmslot, bad, good, stream=True, **wanted).error
    loose = ask(warmslot, bad, strict=False, **wanted)
    assert loose.notes["violations"] == ["tools[0].function.parameters.properties.colour.enum"]


def test_no_stream_shows_a_broken_strict_call_as_done(warmslot):
    body = body_for("responses", "Go", tool=SCORE, temperature=0) | {"model": "json", "stream": True}
    with warmslot.open("/v1/responses", body, says(call(BAD) + call(GOOD))) as response:
        events = response.read().decode()
    assert ("response.output_item.done" in events, "response.failed" in events) == (False, True)
    assert len(arguments(ask(warmslot, call(GOOD) + call('{"x": 1}'), tool=SCORE, stream=True))) == 2


@both_ways
def test_strict_holds_with_no_plugin(warmslot, stream):
    assert ask(warmslot, BAD, schema=SCORE, model="bare", stream=stream).error
    assert ask(warmslot, call(BAD), tool=SCORE, model="bare", stream=stream).error
    assert len(arguments(ask(warmslot, call(GOOD) * 2, tool=SCORE, one_call=True, model="bare", stream=stream))) == 1


@both_ways
@pytest.mark.parametrize("api", APIS[:3])
def test_there_is_one_call_if_the_client_asked_for_one(warmslot, api, stream):
    two = call(GOOD) + call('{"x": 1}')
    assert len(arguments(ask(warmslot, two, api=api, tool=SCORE, stream=stream))) == 2
    assert arguments(ask(warmslot, two, api=api, tool=SCORE, stream=stream, one_call=True)) == [{"x": 0.5}]


def test_a_required_call_that_does_not_come_is_an_error(warmslot):
    fields = {"tool_choice": "required", "stop": ["there"]}
    assert "one is required" in ask(warmslot, "Hello there", tool=SCORE, fields=fields, model="tagged").error
    assert arguments(ask(warmslot, call(GOOD), tool=SCORE, fields={"tool_choice": "none"})) == []


@both_ways
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("model", "calling"), [("json", call('{"a": "1"}')), ("tagged", tagged(("a", "1")))])
def test_beside_tools_a_call_can_be_made_and_an_answer_holds(warmslot, model, calling, strict, stream):
    wanted = {"model": model, "schema": SCORE, "tool": WORDS, "strict": strict, "stream": stream}
    called = ask(warmslot, f"Wait. {calling}", **wanted)
    assert (called.content.strip(), arguments(called)) == ("Wait.", [{"a": "1"}])
    assert ask(warmslot, GOOD, **wanted).content == GOOD
    fenced = ask(warmslot, f"```json\n{GOOD}\n```", GOOD, **wanted)
    assert (fenced.ending, fenced.content, "asked_again" in fenced.notes) == ("normal", GOOD, True)


def test_a_pattern_that_backtracks_ends_and_holds_up_nobody(warmslot):
    schema = holding(x={"type": "object", "patternProperties": {"(a+)+$": {}}})
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(ask, warmslot, json.dumps({"x": {"a" * 60 + "!": 1}}), schema=schema, stream=True)
        served = 0
        while not slow.done():
            served += ask(warmslot, GOOD, schema=SCORE).content == GOOD
    assert "could not be checked" in slow.result().error
    assert served > 1


@both_ways
@pytest.mark.parametrize(
    ("tool", "reply", "expected"),
    [
        (WORDS, tagged(("a", "tide"), ("b", "moon"), end=""), [{"a": "tide", "b": "moon"}]),
        (WORDS, tagged(("a", "tide"), end=""), [{"a": "tide"}]),
        (WORDS, tagged(("a", "tide"), end="") + "\n" + tagged(("a", "moon")), [{"a": "tide"}, {"a": "moon"}]),
        (OPERATION, tagged(("op", "tide"), ("id", "7")).replace("tide\n", "tide"), [{"op": "tide", "id": 7}]),
        (
            WORDS,
            tagged(("a", "<b>x</b></parameter>\n<parameter=z> <")),
            [{"a": "<b>x</b></parameter>\n<parameter=z> <"}],
        ),
    ],
    ids=["parameter", "end", "call", "required", "quoted"],
)
def test_a_closing_tag_on_a_values_line_ends_the_value(warmslot, tool, reply, expected, stream):
    assert arguments(ask(warmslot, reply, model="tagged", tool=tool, strict=False, stream=stream)) == expected


@pytest.mark.parametrize(
    "tool",
    [
        {"oneOf": [OPERATION, holding(op={"const": "list"})]},
        {"anyOf": [{"$ref": "#/$defs/One"}], "$defs": {"One": OPERATION}},
        {"allOf": [{"properties": {"op": {"type": "string"}}}, {"properties": {"id": {"type": "integer"}}}]},
        {"$ref": "#/definitions/One", "definitions": {"One": OPERATION}},
        OPERATION | {"required": [], "anyOf": [{"required": ["op"]}, {"required": ["id"]}]},
    ],
)
def test_parameters_that_are_composed_at_the_root_keep_their_arguments(warmslot, tool):
    for model, reply in {"tagged": tagged(("op", "drop"), ("id", 7)), "json": call('{"op": "drop", "id": 7}')}.items():
        assert arguments(ask(warmslot, reply, model=model, tool=tool)) == [{"op": "drop", "id": 7}]


def test_two_tools_may_define_one_name_differently(warmslot):
    def tool(name, kind):
        schema = holding(x={"$ref": "#/$defs/Item"}) | {"$defs": {"Item": {"type": kind}}}
        return {"type": "function", "function": {"name": name, "parameters": schema}}

    fields = {"tools": [tool("load", "boolean"), tool("save", "integer")]}
    assert arguments(ask(warmslot, call('{"x": 7}'), fields=fields)) == [{"x": 7}]


def test_descriptions_are_shown_last_where_the_api_does_so(warmslot):
    described = holding(x={"type": "number", "description": "Tides"})
    for api in APIS:
        notes = ask(warmslot, GOOD, api=api, schema=described).notes
        assert ("Tides" in notes["prompt"].partition("Go")[2]) == ("repaired" in notes) == (api != "ollama")
    assert "Tides" not in ask(warmslot, GOOD, schema=described, model="bare").notes["prompt"]
    assert "schema" not in ask(warmslot, GOOD, schema=holding(description={"type": "number"})).notes["prompt"]


def test_a_new_schema_keeps_the_chat_warm(warmslot):
    def turn(messages, description):
        form = {"type": "json_schema", "json_schema": {"schema": {"const": 1, "description": description}}}
        return warmslot.chat(messages, model="json", response_format=form, max_tokens=20)

    history = [user("A long question. " * 40)]
    turn(history, "Tides")
    second = turn([*history, assistant("1"), user("And?")], "Moon")
    assert second["timings"]["cache_n"] >= len(history[0]["content"])
    assert "Tides" not in second["warmslot"]["prompt"]


def test_no_strict_reply_to_pydantics_or_zods_schemas_is_invalid(tmp_path):
    with benchmark.serve(tmp_path, "random") as server:
        outcomes = Counter(outcome for *_, some in benchmark.measure(server, 32) for outcome in some)
    assert outcomes["valid"] >= 5
    assert outcomes["failed"] >= 1
    assert not outcomes["invalid"]


def test_the_server_compiles_every_schema_of_pydantic_and_zod(warmslot):
    for name, schema in benchmark.schemas().items():
        assert ask(warmslot, "{", schema=schema, limit=2).ending == "limit", name
