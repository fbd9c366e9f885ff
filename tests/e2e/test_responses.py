"""The Responses API, through the openai SDK, which checks every reply and event against its own types."""

import json

import openai
import pydantic
import pytest

from benchmarks.support.talk import user
from tests.support.dialects import CITY, COLOUR, call, cue, picture, serve

WEATHER = {"type": "function", "name": "weather", "description": "Looks it up.", "parameters": CITY}
TWO_CALLS = "<think>Both, then.</think>Looking." + call("weather", city="Oslo") + call("weather", city="Köln")


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("responses"), api_keys=["ann", "bob"], key="ann") as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def sdk(warmslot):
    return warmslot.sdk().with_options(_extra_kwargs={"_strict_response_validation": True})


@pytest.fixture(params=["whole", "streamed"])
def ask(request, sdk):
    def whole(**fields):
        return sdk.responses.create(**{"model": "puppet", "temperature": 0} | fields)

    def streamed(**fields):
        with sdk.responses.stream(**{"model": "puppet", "temperature": 0} | fields) as stream:
            events = list(stream)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        response = events[-1].response
        done = [event.item.id for event in events if event.type == "response.output_item.done"]
        assert done == [item.id for item in response.output]
        for item in response.output:
            pieces = [event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id]
            assert "".join(pieces) == text_of(item)
        return response

    return whole if request.param == "whole" else streamed


def text_of(item):
    return item.content[0].text if hasattr(item, "content") else getattr(item, "arguments", None) or item.input


def result(called, output):
    return {"type": "function_call_output", "call_id": called.call_id, "output": output}


def as_input(response):
    return [item.model_dump(exclude_none=True) for item in response.output]


def test_a_tool_round_trip_keeps_every_token(ask):
    history = [user(cue(TWO_CALLS))]
    first = ask(input=history, tools=[WEATHER], instructions="Be brief.")
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    thought, words, *calls = first.output
    assert (text_of(thought), text_of(words), first.status) == ("Both, then.", "Looking.", "completed")
    assert [json.loads(one.arguments) for one in calls] == [{"city": "Oslo"}, {"city": "Köln"}]
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens

    history += [*as_input(first), result(calls[0], "Snow"), result(calls[1], cue("Cold in both."))]
    second = ask(input=history, tools=[WEATHER], instructions="Be brief.")
    assert second.output_text == "Cold in both."
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1
    assert f"For {calls[0].call_id}: Snow" in second.warmslot["prompt"]


def test_previous_response_id_continues_without_the_old_instructions(ask):
    first = ask(input=cue(call("weather", city="Rome")), tools=[WEATHER], instructions="Old rules.")
    second = ask(previous_response_id=first.id, input=[result(first.output[0], cue("Warm."))], tools=[WEATHER])
    third = ask(previous_response_id=second.id, input=cue("Yes."), tools=[WEATHER])
    assert (second.output_text, third.output_text, third.previous_response_id) == ("Warm.", "Yes.", second.id)
    assert third.warmslot["prompt"].startswith(second.warmslot["prompt"] + "Warm.")
    assert "Rome" in third.warmslot["prompt"]
    assert "Old rules." not in third.warmslot["prompt"]
    assert third.usage.input_tokens_details.cached_tokens >= second.usage.total_tokens - 1


def test_a_stored_response_is_its_keys_alone_and_can_be_deleted(sdk):
    kept, unkept = (sdk.responses.create(model="puppet", input=cue("Hush."), store=store) for store in (True, False))
    assert sdk.responses.retrieve(kept.id).output == kept.output
    reference = {"type": "item_reference", "id": kept.output[0].id}
    assert "Hush." in sdk.responses.create(model="puppet", input=[user("a"), reference, user("b")]).warmslot["prompt"]

    def is_forgotten(client, identity):
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(identity)
        with pytest.raises(openai.BadRequestError) as refusal:
            client.responses.create(model="puppet", input="And?", previous_response_id=identity)
        return refusal.value.code == "previous_response_not_found"

    assert is_forgotten(sdk, unkept.id)
    assert is_forgotten(sdk.with_options(api_key="bob"), kept.id)
    sdk.responses.delete(kept.id)
    assert is_forgotten(sdk, kept.id)


def test_namespaces_and_custom_tools_are_flattened_and_hosted_ones_reported(ask):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}}
    tools = [{"type": "namespace", "name": "sky", "description": "Up.", "tools": [WEATHER]}, patch]
    tools.append({"type": "web_search"})
    history = [user(cue(call("sky__weather", city="Bern") + call("patch", input='a "b"\n')))]
    first = ask(input=history, tools=tools)
    nested, custom = first.output
    assert (nested.type, nested.namespace, nested.name) == ("function_call", "sky", "weather")
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", 'a "b"\n')
    assert (first.warmslot["ignored"], first.warmslot["not_enforced"]) == (["tool web_search"], ["tools[1].format"])

    results = [result(nested, "Fog"), result(custom, "Done") | {"type": "custom_tool_call_output"}]
    second = ask(input=[*history, *as_input(first), *results], tools=tools)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_a_named_tool_is_the_one_called(ask):
    clock = {"type": "function", "name": "clock", "parameters": None}
    choice = {"type": "function", "name": "clock"}
    fields = {"tools": [WEATHER, clock], "tool_choice": choice, "parallel_tool_calls": False}
    response = ask(input=cue(call("weather", city="Oslo")), max_output_tokens=200, **fields)
    assert [item.name for item in response.output if item.type == "function_call"] == ["clock"]


def test_structured_output_follows_its_schema(sdk):
    class Choice(pydantic.BaseModel):
        happy: bool

    parsed = sdk.responses.parse(model="puppet", input=cue('{"happy": true}'), text_format=Choice, temperature=0)
    assert parsed.output_parsed == Choice(happy=True)
    form = {"format": {"type": "json_schema", "name": "c", "schema": COLOUR}}
    forced = sdk.responses.create(model="puppet", input=cue('{"colour": "green"}'), text=form, temperature=0)
    assert json.loads(forced.output_text)["colour"] in ("red", "blue")


def test_a_cut_reply_is_incomplete(ask):
    response = ask(input=cue("One two three"), max_output_tokens=3, top_logprobs=2)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output_text, response.output[0].status) == ("One", "incomplete")
    assert [(one.token, len(one.top_logprobs)) for one in response.output[0].content[0].logprobs] == [
        (letter, 2) for letter in "One"
    ]


def test_unknown_items_and_parts_are_reported(ask):
    parts = [{"type": "input_video_reference", "video_id": "v"}, {"type": "input_text", "text": cue("Fine.")}]
    response = ask(input=[{"type": "compaction", "encrypted_content": "x"}, {"type": "hologram"}, user(parts)])
    assert response.output_text == "Fine."
    assert response.warmslot["ignored"] == ["item compaction", "item hologram", "part input_video_reference"]


@pytest.mark.parametrize("fields", [{"max_output_tokens": 0}, {"prompt_cache_options": {"prewarm": True}}])
def test_a_limit_of_zero_only_evaluates_the_prompt(ask, fields):
    warmed = ask(input=cue("Unsaid."), **fields)
    assert (warmed.output, warmed.usage.output_tokens) == ([], 0)
    assert ask(input=cue("Unsaid.")).usage.input_tokens_details.cached_tokens == warmed.usage.input_tokens - 1


def test_images_reach_the_model_from_a_user_and_from_a_tool(sdk):
    def tokens(question, output):
        called = {"type": "function_call", "call_id": "c", "name": "shot", "arguments": "{}"}
        items = [user(question), called, {"type": "function_call_output", "call_id": "c", "output": output}]
        return sdk.responses.create(model="seeing", input=items, max_output_tokens=1).usage.input_tokens

    words = [{"type": "input_text", "text": "Look"}]
    shown = [*words, {"type": "input_image", "image_url": f"data:image/png;base64,{picture('red')}"}]
    assert tokens(words, words) < tokens(shown, words) < tokens(shown, shown)


def test_input_tokens_are_counted_as_they_will_be_used(sdk):
    fields = {"model": "puppet", "input": "Hello", "instructions": "Be brief.", "tools": [WEATHER]}
    assert sdk.responses.input_tokens.count(**fields).input_tokens == sdk.responses.create(**fields).usage.input_tokens


def test_a_prompt_too_long_keeps_its_status_in_a_stream(sdk):
    with pytest.raises(openai.BadRequestError) as refusal:
        sdk.responses.create(model="puppet", input="x" * 5000, stream=True)
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": [{"type": 7}]}, "input[0].type"),
        ({"input": [{"type": "function_call_output", "call_id": "c"}]}, "input[0].output"),
        ({"input": [user([{"type": "input_file", "file_id": "f"}])]}, "input[0].content[0]"),
        ({"input": [{"id": "msg_00_0"}]}, "input[0].id"),
        ({"conversation": "c"}, "conversation"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    ],
)
def test_bad_input_is_refused_by_name(warmslot, fields, param):
    status, answer = warmslot.call("/v1/responses", {"model": "puppet", "input": "Hello"} | fields)
    assert (status, answer["error"]["param"]) == (400, param)
