"""A large body is parsed in pieces, and must come out as a small one does."""

import json
from unittest import mock

import orjson
from hypothesis import given, settings
from hypothesis import strategies as st

from warmslot.api import json_text
from warmslot.api.json_text import JsonText
from warmslot.errors import RequestError

texts = st.lists(st.sampled_from([*'a"\\\né河😀\ud83d', "u00e9", "b" * 1023, "\n" * 255]), max_size=6).map("".join)
values = st.recursive(
    st.none() | st.integers(-5, 2**63) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


def outcome(data, whole_bytes):
    with mock.patch.object(json_text, "MAX_WHOLE_BYTES", whole_bytes):
        text = JsonText(bytearray(data))
        try:
            return text.parse(), text.was_mended
        except RequestError as error:
            return error.code


@settings(max_examples=50)
@given(values, st.booleans())
def test_the_pieces_give_what_the_whole_gives(value, as_ascii):
    data = json.dumps({"a": value}, ensure_ascii=as_ascii).encode(errors="surrogatepass")
    assert outcome(data, 3) == outcome(data, 2**30) != "invalid_json"


@given(st.lists(st.sampled_from([*'{}[]",:\\1 \n', '"a"', "\\u12", "null"]), min_size=4, max_size=8).map("".join))
def test_the_pieces_refuse_what_the_whole_refuses(text):
    assert outcome(text.encode(), 3) == outcome(text.encode(), 2**30)


def test_the_parser_never_gets_much_of_a_large_body_at_once(monkeypatch):
    body = {"one": "河 a\n" * 2**18, "many": ["b" * 1000] * 5000}
    sizes, loads = [], orjson.loads
    monkeypatch.setattr(orjson, "loads", lambda text: (sizes.append(len(text)), loads(text))[1])
    assert JsonText(orjson.dumps(body)).parse() == body
    assert max(sizes) < 2**19


async def test_more_text_than_any_model_reads_is_refused_before_the_pipeline(serve):
    warmslot = await serve()
    for fields in (
        {"messages": [{"role": "user", "content": "é" + "a" * 2**23}]},
        {"messages": [{"role": "user", "content": "Hi", "reasoning": "a" * 2**23}]},
        {"tools": [{"type": "function", "function": {"name": "t", "description": "a" * 2**21}}]},
    ):
        status, answer = await warmslot.chat("Hi", **fields)
        assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
    assert not warmslot.engine.request_log.recent


@given(st.integers(-(2**70), 2**70) | st.sampled_from([2**64 - 1, 2**64, -(2**63), -(2**63) - 1, 10**40]), texts)
def test_an_integer_in_the_messages_keeps_its_digits(number, text):
    data = json.dumps({"messages": [{"input": {"id": [number]}, "text": text}], "maximum": number}).encode()
    for whole_bytes in (8, len(data)):
        body, _ = outcome(data, whole_bytes)
        assert str(body["messages"][0]["input"]["id"][0]) == str(number)
        assert float(body["maximum"]) == float(number)
        assert not isinstance(body["maximum"], str)
        assert orjson.dumps(body)
