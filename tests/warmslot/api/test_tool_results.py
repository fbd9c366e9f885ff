"""A tool's result reaches the model in each API, whether it is content or the tool's own data."""

import json
from unittest.mock import Mock

import pytest

from tests.support.dialects import parse
from warmslot.api.dialects.messages import Messages
from warmslot.api.dialects.openai import Chat
from warmslot.api.dialects.responses import Responses
from warmslot.plugin import Request, text_of

URL = "data:image/png;base64,AAAA"


def in_chat(result):
    return Chat(), {"messages": [{"role": "tool", "tool_call_id": "a", "content": result}]}


def in_responses(result):
    dialect = Responses(None)
    dialect._store = Mock(earlier_tools=[], conversation="")
    return dialect, {"input": [{"type": "function_call_output", "call_id": "a", "output": result}], "store": False}


def in_messages(result):
    block = {"type": "tool_result", "tool_use_id": "a", "content": result}
    return Messages(), {"messages": [{"role": "user", "content": [block]}]}


@pytest.fixture(params=[in_chat, in_responses, in_messages])
def received(request):
    return lambda result: parse(*request.param(result), Request(body={}))[0].messages[-1]


@pytest.mark.parametrize(
    "data",
    [
        [{"type": "file", "name": "a.txt"}, {"type": "directory", "name": "src"}],
        [{"type": "file", "file": "a.txt"}],
        [{"type": "image", "name": "a.png", "source": "camera"}],
        [{"type": "comment", "text": "Fine", "author": "Ann"}],
        [{"type": "text", "text": "Fine", "author": "Ann"}],
        [{"type": "text", "name": "title"}],
        [{"type": "resource", "resource": {"uri": "file:///a", "text": "Fine"}}],
        [{"type": ["a"]}, {"name": "a"}, "b", 7, None],
        {"type": "file", "name": "a.txt"},
        7,
    ],
    ids=str,
)
def test_data_is_json_text(received, data):
    assert json.loads(text_of(received(data))) == data


@pytest.mark.parametrize(
    "image",
    [
        {"type": "image_url", "image_url": {"url": URL}},
        {"type": "input_image", "image_url": URL},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
        {"type": "image", "data": "AAAA", "mimeType": "image/png"},
    ],
    ids=["chat", "responses", "messages", "mcp"],
)
def test_text_pictures_and_data_keep_their_order_in_any_spelling(received, image):
    text = {"type": "input_text", "text": "Found", "cache_control": {"type": "ephemeral"}}
    assert received([text, image, {"type": "file", "name": "a"}])["content"] == [
        {"type": "text", "text": "Found"},
        {"type": "image_url", "image_url": {"url": URL}},
        {"type": "text", "text": '{"type":"file","name":"a"}'},
    ]
