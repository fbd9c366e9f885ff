"""`rewrite_text` reaches each text of a request, and nothing that gives it its shape."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmslot.plugin import Request, rewrite_text


def schema(word):
    return {
        "type": "object",
        "title": word,
        "properties": {word: {"enum": [word], "description": word}, "n": {"$ref": f"#/$defs/{word}"}},
        "required": [word],
        "$defs": {word: {"type": ["integer", "null"], "default": {word: word}}},
    }


def calling(arguments, word="f"):
    call = {"id": word, "type": "function", "function": {"name": word, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def chat(word):
    return {
        "messages": [
            {"role": "user", "name": word, "content": [{"type": "text", "text": word}]},
            {"role": word, "content": word},
            calling(json.dumps({word: [{"to": f"a\n{word}"}]}), word) | {"reasoning_content": word},
            {"role": "tool", "tool_call_id": word, "content": word},
        ],
        "tools": [{"type": "function", "function": {"name": word, "description": word, "parameters": schema(word)}}],
        "response_format": {"type": "json_schema", "json_schema": {"name": word, "schema": schema(word)}},
        "chat_template_kwargs": {"documents": [{"text": word}], "enable_thinking": False},
        "reasoning_effort": word,
    }


BODIES = [
    ("chat", chat),
    ("completion", lambda word: {"prompt": [word, 7], "json_schema": schema(word)}),
    ("completion", lambda word: {"prompt": {"prompt_string": word, "multimodal_data": ["secret"]}}),
    (
        "completion",
        lambda word: {"prompt": "", "input_prefix": word, "input_extra": [{"filename": word, "text": word}]},
    ),
    ("pooling", lambda word: {"input": [word, [word, 7], {"prompt_string": word, "multimodal_data": ["secret"]}]}),
    ("pooling", lambda word: {"query": word, "documents": [word]}),
    ("pooling", lambda word: {"state": {"a": word}, "questions": {"q": {"type": "choice", "instructions": word}}}),
]


def rewritten(body, rewrite, kind="chat"):
    request = Request(body=copy.deepcopy(body), kind=kind)
    rewrite_text(request, rewrite)
    return request.body


def arguments_after(arguments, rewrite):
    return rewritten({"messages": [calling(arguments)]}, rewrite)["messages"][0]["tool_calls"][0]["function"][
        "arguments"
    ]


@pytest.mark.parametrize(("kind", "body"), BODIES)
def test_every_text_is_reached(kind, body):
    assert rewritten(body("secret"), lambda text: text.replace("secret", "x"), kind) == body("x")


def test_roles_types_and_keywords_keep_their_spelling():
    body = rewritten(chat("word"), str.upper)
    parameters = body["tools"][0]["function"]["parameters"]
    assert [message["role"] for message in body["messages"]] == ["user", "WORD", "assistant", "tool"]
    assert (body["tools"][0]["type"], body["response_format"]["type"]) == ("function", "json_schema")
    assert parameters["properties"]["N"] == {"$ref": "#/$defs/WORD"}
    assert parameters["$defs"]["WORD"]["type"] == ["integer", "null"]


def test_a_chosen_tool_is_renamed_with_its_definition():
    request = Request(body=chat("word"), allowed_tools=["word"])
    rewrite_text(request, str.upper)
    assert request.allowed_tools == [request.body["tools"][0]["function"]["name"]] == ["WORD"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            '{ "a" :"se\\u0063ret",  "b": 9223372036854775809, "c": 1.50}',
            '{ "a" :"\\"",  "b": 9223372036854775809, "c": 1.50}',
        ),
        ({"a": ["secret"]}, '{"a":["\\""]}'),
        ('{"pin": 4711}', '{"pin": "****"}'),
        ('{"a": "secret\\ud83d"}', '{"a": "\\"\\ud83d"}'),
        ('\ufeff{"a": "se\\u0063ret"}', '\ufeff{"a": "\\""}'),
        ("not JSON, secret", 'not JSON, "'),
    ],
)
def test_arguments_are_decoded_and_otherwise_keep_their_bytes(arguments, expected):
    assert arguments_after(arguments, lambda text: text.replace("secret", '"').replace("4711", "****")) == expected


@settings(max_examples=50, derandomize=True)
@given(st.text(), st.text(min_size=1))
def test_arguments_stay_json_whatever_is_put_in(text, addition):
    after = arguments_after(json.dumps({"a": [text]}), lambda old: old + addition)
    assert json.loads(after) == {"a" + addition: [text + addition]}
