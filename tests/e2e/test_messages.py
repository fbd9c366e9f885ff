"""The Messages API, through the anthropic SDK, which checks every reply and event against its own types."""

import json

import anthropic
import pytest

from benchmarks.support.talk import user
from tests.support.dialects import CITY, COLOUR, call, cue, picture, serve

WEATHER = {"name": "weather", "description": "Looks it up.", "input_schema": CITY}
TWO_CALLS = "<think>Both, then.</think>Looking." + call("weather", city="Oslo") + call("weather", city="Köln")
USUAL = {"model": "puppet", "max_tokens": 400, "extra_body": {"temperature": 0}}


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("messages"), api_keys=["ann"], key="ann") as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def sdk(warmslot):
    return anthropic.Anthropic(base_url=warmslot.url, api_key="ann", max_retries=0, _strict_response_validation=True)


@pytest.fixture(params=["whole", "streamed"])
def ask(request, sdk):
    def whole(*messages, **fields):
        return sdk.messages.create(**USUAL | fields, messages=messages)

    def streamed(*messages, **fields):
        with sdk.messages.stream(**USUAL | fields, messages=messages) as stream:
            start = next(stream)
            at_start = prompt_tokens(start.message)
            message = stream.get_final_message()
        assert at_start == prompt_tokens(message)
        return message

    return whole if request.param == "whole" else streamed


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def held(message):
    """What a turn left in its slot: the last token is never evaluated."""
    return prompt_tokens(message) + message.usage.output_tokens - 1


def result(called, content):
    return {"type": "tool_result", "tool_use_id": called.id, "content": content}


def test_a_tool_round_trip_keeps_every_token(ask):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    fields = {"tools": [WEATHER], "system": system, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    first = ask(user(cue(TWO_CALLS)), **fields)
    thought, words, *calls = first.content
    assert (thought.thinking, words.text, first.stop_reason) == ("Both, then.", "Looking.", "tool_use")
    assert thought.signature
    assert [(one.name, one.input) for one in calls] == [("weather", {"city": "Oslo"}), ("weather", {"city": "Köln"})]

    results = [result(calls[0], "Snow"), result(calls[1], [{"type": "text", "text": cue("Cold in both.")}])]
    second = ask(user(cue(TWO_CALLS)), {"role": "assistant", "content": first.content}, user(results), **fields)
    assert ([block.text for block in second.content], second.stop_reason) == (["Cold in both."], "end_turn")
    assert second.usage.cache_read_input_tokens >= held(first)


def test_a_stop_sequence_is_named_and_left_out(ask):
    question = user(cue("<think>END?</think>An EN, then END and a long tail that is never needed."))
    stopped = ask(question, stop_sequences=["never", "END"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "END")
    assert (stopped.content[0].thinking, stopped.content[1].text) == ("END?", "An EN, then ")
    assert 0 < stopped.usage.output_tokens <= len("<think>END?</think>An EN, then END")
    follow_up = ask(question, {"role": "assistant", "content": stopped.content}, user("Go on"))
    assert follow_up.usage.cache_read_input_tokens >= prompt_tokens(stopped) + len("<think>END?</think>An EN, then")

    unmet = ask(user(cue("The EN")), stop_sequences=["END"])
    assert (unmet.content[0].text, unmet.stop_reason, unmet.stop_sequence) == ("The EN", "end_turn", None)


def test_a_cut_call_ends_in_max_tokens(ask):
    cut = ask(user(cue(call("weather", city="Oslo"))), tools=[WEATHER], max_tokens=44)
    assert (cut.stop_reason, cut.usage.output_tokens, cut.content[0].name) == ("max_tokens", 44, "weather")


def test_a_prefill_is_continued_and_not_repeated(ask):
    grammar = {"extra_body": {"grammar": 'root ::= "ange"'}}
    assert ask(user("A fruit?"), {"role": "assistant", "content": "Or"}, **grammar).content[0].text == "ange"


def test_a_named_tool_is_the_one_called(ask):
    tools = [WEATHER, {"name": "clock", "input_schema": {"type": "object", "properties": {}}}]
    choice = {"type": "tool", "name": "clock", "disable_parallel_tool_use": True}
    message = ask(user(cue(call("weather", city="Oslo"))), tools=tools, tool_choice=choice)
    assert [block.name for block in message.content if block.type == "tool_use"] == ["clock"]


def test_structured_output_follows_its_schema(ask):
    message = ask(user(cue('{"colour": "green"}')), output_config={"format": {"type": "json_schema", "schema": COLOUR}})
    assert json.loads(message.content[0].text)["colour"] in ("red", "blue")


def test_hosted_tools_are_reported(sdk):
    tools = [WEATHER, {"type": "web_search_20250305", "name": "web_search"}]
    message = sdk.messages.create(**USUAL, messages=[user("Hello")], tools=tools)
    assert message.warmslot["ignored"] == ["tool web_search_20250305"]
    assert "weather" in message.warmslot["prompt"]


def test_unknown_blocks_are_reported_but_a_tools_own_rows_reach_the_model(sdk):
    odd = {"type": "hologram"}
    called = {"role": "assistant", "content": [odd, {"type": "tool_use", "id": "c", "name": "t", "input": {}}]}
    output = [{"type": "browser_state", "tabs": []}, {"type": "text", "text": "Seen"}]
    messages = [user([odd]), called, user([{"type": "tool_result", "tool_use_id": "c", "content": output}])]
    message = sdk.messages.create(**USUAL, messages=messages, speed="fast")
    assert set(message.warmslot["ignored"]) == {"block hologram", "speed"}
    result = message.warmslot["prompt"].partition("For c: ")[2]
    assert 0 <= result.index("browser_state") < result.index("Seen")


def test_a_limit_of_zero_only_evaluates_the_prompt(ask):
    question = user(cue("Unsaid."))
    warmed = ask(question, max_tokens=0, stop_sequences=["U"])
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    assert ask(question).usage.cache_read_input_tokens == prompt_tokens(warmed) - 1


def test_images_reach_the_model_from_a_user_and_from_a_tool(sdk):
    def tokens(question, output):
        called = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "shot", "input": {}}]}
        messages = [user(question), called, user([{"type": "tool_result", "tool_use_id": "c", "content": output}])]
        return prompt_tokens(sdk.messages.create(model="seeing", messages=messages, max_tokens=1))

    words = [{"type": "text", "text": "Look"}]
    shown = [*words, {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": picture("red")}}]
    assert tokens(words, words) < tokens(shown, words) < tokens(shown, shown)


def test_tokens_are_counted_as_they_will_be_used_and_beyond_the_context(sdk):
    fields = {"model": "puppet", "messages": [user("Hello")], "system": "Be brief.", "tools": [WEATHER]}
    counted = sdk.messages.count_tokens(**fields).input_tokens
    assert counted == prompt_tokens(sdk.messages.create(**fields, max_tokens=1))
    assert (
        sdk.messages.count_tokens(**fields | {"messages": [user("Hello" + "x" * 5000)]}).input_tokens == counted + 5000
    )


def test_the_models_are_listed(sdk):
    assert [(model.id, model.max_input_tokens) for model in sdk.models.list()] == [("puppet", 4096), ("seeing", 2048)]


@pytest.mark.parametrize(
    ("fields", "kind", "named"),
    [
        ({"messages": []}, "invalid_request_error", "`messages`"),
        ({"messages": [user([{"type": "text"}])]}, "invalid_request_error", "messages[0].content[0].text"),
        ({"messages": [user([{"type": "document", "source": {"type": "url"}}])]}, "invalid_request_error", "PDF"),
        ({"messages": [user("x" * 5000)], "stream": True}, "invalid_request_error", "prompt is too long"),
        ({"tool_choice": {"type": "any"}}, "invalid_request_error", "tool_choice"),
        ({"model": "absent"}, "not_found_error", "puppet, seeing"),
    ],
)
def test_errors_have_anthropics_shape(sdk, fields, kind, named):
    with pytest.raises(anthropic.APIStatusError) as refusal:
        sdk.messages.create(**USUAL | {"messages": [user("Hello")]} | fields)
    error = anthropic.types.ErrorResponse.model_validate(refusal.value.body).error
    assert error.type == kind
    assert named in error.message


def test_a_wrong_key_is_an_authentication_error(sdk):
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        sdk.with_options(api_key="wrong").messages.create(**USUAL, messages=[user("Hello")])
    assert refusal.value.body["error"]["type"] == "authentication_error"
