"""Every object, event and error of the Responses API, against OpenAI's SDK and against Open Responses."""

import openresponses_types.types as open_responses
import pytest
from openai.types.responses import CompactedResponse, InputTokenCountResponse, ResponseItemList

from benchmarks.support.templates import assistant, call, user
from tests.support import specs
from tests.support.dialects import CITY, COLOUR
from tests.support.shapes import conforms
from warmslot.plugin import Delta, Plugin, RequestError, hook
from warmslot.testing import Harness

PATH = "/v1/responses"
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
TOOLS = [
    WEATHER,
    {"type": "custom", "name": "patch"},
    {"type": "namespace", "name": "sky", "tools": [WEATHER]},
    {"type": "tool_search", "execution": "client", "parameters": CITY},
]
SCORE = {"token": "Hi", "logprob": -0.5, "bytes": [72, 105]}
THINKING = [Delta(reasoning="Hm, "), Delta(reasoning="so."), Delta("Hi "), Delta("there.")]


def calling(*names):
    arguments = {name: '{"input": "a"}' if name == "patch" else '{"city": "Oslo"}' for name in names}
    return [Delta(tool_calls=[call(arguments[name], f"c{at}", name) | {"index": at}]) for at, name in enumerate(names)]


CASES = {
    "text": ({}, "Hi there.", ["message"]),
    "nothing": ({}, [], []),
    "reasoning": ({"reasoning": {"effort": "low"}}, THINKING, ["reasoning", "message"]),
    "summary": ({"reasoning": {"summary": "auto"}}, THINKING, ["reasoning", "message"]),
    "cut": ({"max_output_tokens": 3, "temperature": 0.5, "truncation": "auto"}, THINKING, ["reasoning", "message"]),
    "logprobs": ({"top_logprobs": 1}, [Delta("Hi", logprobs=[SCORE | {"top_logprobs": [SCORE]}])], ["message"]),
    "schema": ({"text": {"format": {"type": "json_schema", "schema": COLOUR}}}, '{"colour": "red"}', ["message"]),
    "no format": ({"text": {"verbosity": "low"}, "metadata": {"a": "b"}, "prompt_cache_key": "k"}, "Hi", ["message"]),
    "calls": (
        {"tools": TOOLS},
        calling("weather", "patch", "sky__weather", "tool_search"),
        ["function_call", "custom_tool_call", "function_call", "tool_search_call"],
    ),
    "allowed": (
        {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "weather"}]}},
        calling("weather"),
        ["function_call"],
    ),
    "compaction": ({"input": [user("Hi"), {"type": "compaction_trigger"}]}, THINKING, ["compaction"]),
}


class Objector(Plugin):
    @hook
    def watch_reply(self):
        def watch(delta):
            if "rude" in delta.content:
                raise RequestError("That was rude.", status=502)

        return watch


@pytest.fixture(scope="module")
def harness():
    return Harness(Objector)


def ask(harness, reply="OK", path=PATH, **fields):
    return harness.post(path, {"input": "Hello"} | fields, reply)


@pytest.mark.parametrize("case", CASES)
def test_a_response_is_valid_whole_streamed_and_read_back(harness, case):
    fields, reply, kinds = CASES[case]
    whole = specs.check_response(specs.body_of(ask(harness, reply, **fields)))
    streamed = specs.check_response_stream(ask(harness, reply, stream=True, **fields))
    for response in (whole, streamed):
        assert [item["type"] for item in response["output"]] == kinds
        assert specs.body_of(harness.get(f"{PATH}/{response['id']}")) == response
        assert specs.check_response_stream(harness.get(f"{PATH}/{response['id']}?stream=true")) == response


def test_a_response_states_the_values_that_were_in_force(harness):
    response = ask(harness, top_p=0.5, truncation="auto", background=True, safety_identifier="ann").json
    stated = [response[name] for name in ("top_p", "temperature", "truncation", "background", "safety_identifier")]
    assert stated == [0.5, 0.8, "disabled", False, "ann"]


def test_reasoning_that_is_asked_for_as_a_summary_stands_there_alone_and_comes_back(harness):
    answer = ask(harness, THINKING, stream=True, reasoning={"summary": "auto"})
    thought, words = answer.events[-1]["response"]["output"]
    assert (thought["summary"], "content" in thought) == ([{"type": "summary_text", "text": "Hm, so."}], False)
    deltas = {event["type"] for event in answer.events if "delta" in event}
    assert deltas == {"response.reasoning_summary_text.delta", "response.output_text.delta"}

    later = ask(harness, input=[user("Another"), thought, words, user("And?")])
    assert later.outcomes[0].request.messages[1]["reasoning_content"] == "Hm, so."


def test_llama_servers_progress_and_timings_come_when_asked_for(harness):
    def carriers(name, **fields):
        answer = ask(harness, stream=True, **fields)
        specs.check_response_stream(answer)
        return {event["type"].removeprefix("response.") for event in answer.events if name in event}

    assert (carriers("prompt_progress"), carriers("timings")) == (set(), {"completed"})
    assert carriers("prompt_progress", return_progress=True) == {"in_progress"}
    assert carriers("timings", timings_per_token=True) == {"output_text.delta", "completed"}


def test_a_stream_that_fails_ends_with_valid_events(harness):
    answer = ask(harness, "Well, how rude", stream=True)
    assert specs.check_response_stream(answer)["error"]["code"] == "server_error"
    assert answer.events[-2]["type"] == "error"


def test_a_replay_can_start_after_an_event(harness):
    path = f"{PATH}/{ask(harness).json['id']}?stream=true"
    assert harness.get(f"{path}&starting_after=3").events == harness.get(path).events[4:]


HISTORY = [
    {"role": "developer", "content": "Be brief."},
    user([{"type": "input_text", "text": "Where?"}]),
    {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
    assistant("Looking."),
    {"type": "custom_tool_call", "id": "mine", "call_id": "c", "name": "patch", "input": "a"},
    {"type": "custom_tool_call_output", "call_id": "c", "output": "Done"},
    {"type": "tool_search_call", "call_id": "d", "arguments": {"city": "Oslo"}},
    {"type": "tool_search_output", "call_id": "d", "tools": []},
]


def items_of(harness, response, query=""):
    page = specs.body_of(harness.get(f"{PATH}/{response['id']}/input_items?{query}"))
    conforms(ResponseItemList, page)
    return page


def test_input_items_are_listed_in_pages_with_those_of_earlier_responses(harness):
    first = ask(harness, "There.", input=HISTORY).json
    second = ask(harness, input="Why?", previous_response_id=first["id"]).json
    items = items_of(harness, second, "order=asc")["data"]
    assert [item["type"] for item in items] == [item.get("type", "message") for item in HISTORY] + ["message"] * 2
    assert (items[4]["id"], items[-2], items[-1]["content"][0]["text"]) == ("mine", first["output"][0], "Why?")

    newest = items_of(harness, second, "limit=7")
    oldest = items_of(harness, second, f"limit=7&after={newest['last_id']}")
    assert (newest["data"] + oldest["data"], newest["has_more"], oldest["has_more"]) == (items[::-1], True, False)


def test_a_listed_item_can_be_referred_to_and_is_then_listed_in_full(harness):
    (item,) = items_of(harness, ask(harness, input="Marco").json)["data"]
    again = ask(harness, input=[{"id": item["id"]}])
    assert "Marco" in again.outcomes[0].prompt.text
    assert items_of(harness, again.json)["data"] == [item]


FOUR = [user("One"), assistant("Two"), user("Three"), assistant("Four")]


def test_compacting_gives_the_questions_and_an_item_that_stands_for_the_rest(harness):
    compacted = specs.body_of(ask(harness, "We counted.", f"{PATH}/compact", input=FOUR, instructions="Count."))
    specs.conforms_openly(open_responses.CompactResource, compacted)
    *questions, item = compacted["output"]
    # The SDK's type has no user's message, though its own description of the route has.
    conforms(CompactedResponse, compacted | {"output": [item]})
    assert [one["content"][0]["text"] for one in questions] == ["One", "Three"]

    prompt = ask(harness, input=[*compacted["output"], user("Five")]).outcomes[0].prompt.text
    assert ("We counted." in prompt, "Four" in prompt) == (True, False)


def test_a_stored_compaction_replaces_the_history_before_it(harness):
    identity = ask(harness, "Six", input=[*FOUR, user("Five")]).json["id"]
    for summary in ("We counted.", "We did sums."):
        trigger = [{"type": "compaction_trigger"}]
        identity = ask(harness, summary, input=trigger, previous_response_id=identity).json["id"]
    prompt = ask(harness, previous_response_id=identity).outcomes[0].prompt.text
    assert [text for text in ("Three", "Four", "Six", "counted", "did sums") if text in prompt] == ["Three", "did sums"]


def test_the_tools_that_earlier_inputs_brought_outlast_a_stored_compaction(harness):
    first, later = ({"type": "additional_tools", "tools": [WEATHER | {"name": name}]} for name in ("first", "later"))
    identity = ask(harness, input=[first, *FOUR, later]).json["id"]
    for _ in range(2):
        identity = ask(harness, input=[{"type": "compaction_trigger"}], previous_response_id=identity).json["id"]
    tools = ask(harness, previous_response_id=identity).outcomes[0].request.body["tools"]
    assert [tool["function"]["name"] for tool in tools] == ["first", "later"]


def test_a_model_that_writes_no_summary_leaves_an_excerpt(harness):
    compacted = ask(harness, [], f"{PATH}/compact", input=FOUR).json
    assert "excerpt_as_summary" in compacted["warmslot"]["repaired"]
    assert "Two\n\nFour" in ask(harness, input=compacted["output"]).outcomes[0].prompt.text


def test_another_servers_compaction_is_reported(harness):
    answer = ask(harness, input=[{"type": "compaction", "encrypted_content": "gAAAA"}, user("Hi")])
    assert answer.json["warmslot"]["ignored"] == ["item compaction"]


def test_a_count_of_tokens_is_valid(harness):
    assert conforms(InputTokenCountResponse, specs.body_of(ask(harness, path=f"{PATH}/input_tokens"))).input_tokens


@pytest.mark.parametrize(
    ("path", "fields", "status", "param"),
    [
        ("", {"input": 7}, 400, "input"),
        ("", {"input": "word " * 9000, "stream": True}, 400, "messages"),
        ("", {"input": [{"type": "compaction_trigger"}, user("Hi")]}, 400, "input[0]"),
        ("", {"previous_response_id": "resp_0"}, 400, "previous_response_id"),
        ("/compact", {"input": None}, 400, "input"),
        ("/compact", {"input": {}}, 400, "input"),
        ("/resp_0", None, 404, None),
        ("/resp_0?stream=true", None, 404, None),
        ("/resp_0?stream=perhaps", None, 400, "stream"),
        ("/resp_0/input_items", None, 404, None),
        ("/resp_0/input_items?limit=101", None, 400, "limit"),
    ],
)
def test_an_error_is_valid_and_names_its_field(harness, path, fields, status, param):
    answer = harness.get(PATH + path) if fields is None else ask(harness, path=PATH + path, **fields)
    assert specs.check_error(answer, status).param == param
