"""Holding the answers of the Responses and Messages APIs to their specifications."""

import json
import typing

import anthropic.types as messages
import openai.types.responses as responses
import openresponses_types.types as open_responses
from openai.types import ErrorObject

from tests.support.shapes import conforms

OURS = ("timings", "prompt_progress")
"""llama-server's fields."""
OPEN_ONLY = ("presence_penalty", "frequency_penalty", "store", "error", "bytes", "status")
"""Fields that Open Responses asks for, and that OpenAI's SDK lacks in places."""
OVERFLOW = ("n_prompt_tokens", "n_ctx")

_OPEN_ITEMS = ("message", "reasoning", "function_call", "compaction")


def _by_type(kinds):
    def names(annotation):
        return typing.get_args(annotation) or [member.value for member in annotation]

    return {name: kind for kind in kinds for name in names(kind.model_fields["type"].annotation)}


def _members(union):
    return typing.get_args(typing.get_args(union)[0])


_SDK_EVENTS = _by_type(_members(responses.ResponseStreamEvent))
_OPEN_EVENTS = _by_type(kind for name, kind in vars(open_responses).items() if name.endswith("StreamingEvent"))
_MESSAGE_EVENTS = _by_type(_members(messages.RawMessageStreamEvent))


def events_in(answer):
    """Each is named as its type, and has nothing but its name and its data."""
    assert answer.status == 200, answer.text
    assert answer.headers["Content-Type"].startswith("text/event-stream")
    *frames, rest = answer.text.split("\n\n")
    assert not rest
    assert [frame.split("\n")[0] for frame in frames] == [f"event: {event['type']}" for event in answer.events]
    assert {frame.count("\n") for frame in frames} == {1}
    return answer.events


def body_of(answer, status=200):
    assert answer.status == status, answer.text
    assert answer.headers["Content-Type"].startswith("application/json")
    assert answer.headers["X-Request-Id"]
    return answer.json


def check_response(response):
    conforms(responses.Response, response, *OURS, *OPEN_ONLY)
    conforms_openly(open_responses.ResponseResource, response)
    return response


def conforms_openly(kind, answer):
    kind.model_validate_json(json.dumps(_in_open_terms(answer)), strict=True)


def _in_open_terms(answer):
    """Without what only OpenAI's API has, and where the two can't both be met, with what Open Responses wants."""
    answer = dict(answer)
    if "response" in answer:
        answer["response"] = _in_open_terms(answer["response"])
    if "item" in answer and answer["item"]["type"] not in _OPEN_ITEMS:
        answer["item"] = None
    if answer.get("object") == "response":
        answer["output"] = [item for item in answer["output"] if item["type"] in _OPEN_ITEMS]
        answer["tools"] = [tool for tool in answer["tools"] if tool["type"] == "function"]
        if "schema" in answer["text"]["format"]:
            answer["text"] = {"format": answer["text"]["format"] | {"schema": None}}
    if answer.get("type", "").startswith("response.reasoning_text."):
        answer["type"] = answer["type"].replace("reasoning_text", "reasoning")
    return answer


def check_response_stream(answer):
    """Returns the last event's response, which the events before it must add up to."""
    events = events_in(answer)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    for event in events:
        conforms(_SDK_EVENTS[event["type"]], event, *OURS, *OPEN_ONLY, "name")
        if "custom_tool_call" not in event["type"]:
            conforms_openly(_OPEN_EVENTS[_in_open_terms(event)["type"]], event)
    response = events[-1]["response"]
    assert events[-1]["type"] == f"response.{response['status']}"
    if response["status"] != "failed":
        places = [event["output_index"] for event in events if "output_index" in event]
        assert places == sorted(places)
        assert set(places) == set(range(len(response["output"])))
    for index, item in enumerate(response["output"]):
        _check_item(item, [event for event in events if event.get("output_index") == index])
    return response


def _check_item(item, events):
    added, *inner, done = events
    assert (added["type"], done["type"]) == ("response.output_item.added", "response.output_item.done")
    assert (added["item"]["id"], added["item"].get("status", "in_progress")) == (item["id"], "in_progress")
    assert done["item"] == item
    if item["type"] in ("compaction", "tool_search_call"):
        return
    assert {event["item_id"] for event in inner} == {item["id"]}
    if parts := item.get("content") or item.get("summary"):
        opened, *inner, closed = inner
        assert not (added["item"].get("content"))
        assert not (added["item"].get("summary"))
        assert not (opened["part"]["text"])
        assert [closed["part"]] == parts
    *deltas, whole = inner
    field = next(name for name in ("text", "arguments", "input") if name in whole)
    assert "".join(event["delta"] for event in deltas) == whole[field] == (parts[0] if parts else item)[field]


def check_error(answer, status):
    body = body_of(answer, status)
    assert body.keys() == {"error"}
    return conforms(ErrorObject, body["error"], *OVERFLOW)


def check_message(message):
    conforms(messages.Message, message, *OURS)
    return message


def check_message_stream(answer):
    """Returns the blocks that the events add up to, and the event that ends the message."""
    events = [event for event in events_in(answer) if event["type"] != "ping"]
    for event in events:
        conforms(_MESSAGE_EVENTS[event["type"]], event, *OURS)
    start, *inner, ending, stop = events
    assert [start["type"], ending["type"], stop["type"]] == ["message_start", "message_delta", "message_stop"]
    places = [event["index"] for event in inner]
    assert places == sorted(places)
    return [_block([event for event in inner if event["index"] == index]) for index in range(len(set(places)))], ending


def _block(events):
    opened, *deltas, closed = events
    assert (opened["type"], closed["type"]) == ("content_block_start", "content_block_stop")
    block = dict(opened["content_block"])
    for delta in (event["delta"] for event in deltas):
        (field,) = delta.keys() - {"type"}
        block[field] = block.get(field, "") + delta[field]
    if "partial_json" in block:
        block["input"] = json.loads(block.pop("partial_json"))
    return block


def check_anthropic_error(body):
    return conforms(messages.ErrorResponse, body, "code", *OVERFLOW).error
