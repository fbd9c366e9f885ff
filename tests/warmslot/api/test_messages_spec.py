"""Every object, event, error and header of the Messages API, against Anthropic's SDK."""

import pytest
from anthropic.types import MessageTokensCount, ModelInfo

from benchmarks.support.templates import user
from tests.support import specs
from tests.support.dialects import CITY
from tests.support.shapes import conforms
from tests.warmslot.api.test_responses_spec import THINKING, Objector, calling
from warmslot.testing import Harness

KEY = {"x-api-key": "a-key-that-is-long-enough", "anthropic-version": "2023-06-01"}
CASES = {
    "end_turn": ({}, THINKING),
    "max_tokens": ({"max_tokens": 3}, THINKING),
    "stop_sequence": ({"stop_sequences": ["there"]}, "Hi there."),
    "tool_use": ({"tools": [{"name": "weather", "input_schema": CITY}]}, [*THINKING, *calling("weather", "weather")]),
}


@pytest.fixture(scope="module")
def harness():
    return Harness(Objector, config={"api_keys": [KEY["x-api-key"]]})


def ask(harness, reply="OK", path="", headers=KEY, **fields):
    body = {"messages": [user("Hello")], "max_tokens": 99} | fields
    answer = harness.post(f"/v1/messages{path}", body, reply, headers=headers)
    assert answer.headers["Request-Id"] == answer.headers["X-Request-Id"]
    return answer


@pytest.mark.parametrize("reason", CASES)
def test_a_message_is_valid_and_the_same_whole_and_streamed(harness, reason):
    fields, reply = CASES[reason]
    whole = specs.check_message(specs.body_of(ask(harness, reply, **fields)))
    blocks, ending = specs.check_message_stream(ask(harness, reply, stream=True, **fields))
    assert (blocks, ending["delta"]["stop_reason"], whole["stop_reason"]) == (whole["content"], reason, reason)


def test_a_count_of_tokens_and_the_list_of_models_are_valid(harness):
    assert conforms(MessageTokensCount, specs.body_of(ask(harness, path="/count_tokens"))).input_tokens
    listing = harness.get("/v1/models", headers=KEY)
    assert listing.headers["Request-Id"]
    assert [ModelInfo.model_validate(model).id for model in listing.json["data"]] == ["chat"]


def test_a_stream_that_fails_ends_with_a_valid_error(harness):
    events = specs.events_in(ask(harness, "Well, how rude", stream=True))
    assert specs.check_anthropic_error(events[-1]).type == "api_error"


@pytest.mark.parametrize(
    ("fields", "status", "kind"),
    [
        ({"messages": []}, 400, "invalid_request_error"),
        ({"messages": [user("word " * 9000)], "stream": True}, 400, "invalid_request_error"),
        ({"headers": {}}, 401, "authentication_error"),
        ({"path": "/batches"}, 404, "not_found_error"),
        ({"reply": "How rude"}, 502, "api_error"),
    ],
)
def test_an_error_is_valid(harness, fields, status, kind):
    assert specs.check_anthropic_error(specs.body_of(ask(harness, **fields), status)).type == kind
