"""The rarer forms of chat and text completions, through the openai SDK, which checks replies against its own types."""

import json

import pytest
from openai.types import Completion, ErrorObject
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from benchmarks.support.talk import user
from tests.support.dialects import CITY, call, cue, serve
from tests.support.shapes import conforms
from warmslot.cli.template_check import scripted_model

USUAL = {"model": "puppet", "temperature": 0, "max_tokens": 400}
WEATHER = {"name": "weather", "description": "Looks it up.", "parameters": CITY}
CLOCK = {"name": "clock"}
GRAMMAR = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "a+"}}
PATCH = {"type": "custom", "custom": {"name": "patch", "format": GRAMMAR}}
TOOLS = [{"type": "function", "function": WEATHER}, PATCH]


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("openai")) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def sdk(warmslot):
    return warmslot.sdk().with_options(_extra_kwargs={"_strict_response_validation": True})


@pytest.fixture(params=["whole", "streamed"])
def ask(request, sdk):
    def whole(*messages, **fields):
        return sdk.chat.completions.create(**USUAL | fields, messages=messages)

    def streamed(*messages, **fields):
        fields["stream_options"] = {"include_usage": True}
        with sdk.chat.completions.stream(**USUAL | fields, messages=messages) as stream:
            return stream.until_done().current_completion_snapshot

    return whole if request.param == "whole" else streamed


def message_of(answer):
    return answer.choices[0].message.model_dump(exclude_none=True, warnings=False)


def test_a_legacy_function_round_trip_has_the_legacy_shape_and_keeps_its_prefix(ask):
    question = user(cue(call("weather", city="Oslo")))
    first = ask(question, functions=[WEATHER])
    (choice,) = first.choices
    called = choice.message.function_call
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert (called.name, json.loads(called.arguments)) == ("weather", {"city": "Oslo"})

    result = {"role": "function", "name": "weather", "content": cue("Snow.")}
    second = ask(question, message_of(first), result, functions=[WEATHER])
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("Snow.", "stop")
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_function_call_chooses_the_function_or_none(ask):
    question, functions = user(cue(call("weather", city="Oslo"))), [WEATHER, CLOCK]
    assert ask(question, functions=functions, function_call=CLOCK).choices[0].message.function_call.name == "clock"
    assert ask(question, functions=functions, function_call="none").choices[0].message.function_call is None


def test_a_custom_tool_round_trip_has_free_text_and_keeps_its_prefix(ask):
    question = user(cue(call("patch", input='a "b"\n') + call("weather", city="Bern")))
    first = ask(question, tools=TOOLS, parallel_tool_calls=True)
    custom, function = message_of(first)["tool_calls"]
    assert custom["custom"] == {"name": "patch", "input": 'a "b"\n'}
    assert json.loads(function["function"]["arguments"]) == {"city": "Bern"}
    assert first.choices[0].finish_reason == "tool_calls"

    results = [{"role": "tool", "tool_call_id": one["id"], "content": cue("Done.")} for one in (custom, function)]
    second = ask(question, message_of(first), *results, tools=TOOLS, parallel_tool_calls=True)
    assert second.choices[0].message.content == "Done."
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


@pytest.mark.parametrize("is_list", [False, True])
def test_a_named_custom_tool_is_the_one_called(sdk, is_list):
    choice = {"type": "custom", "custom": {"name": "patch"}}
    if is_list:
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [choice]}}
    # The puppet goes on with its cue, and "clock" is as long as "patch".
    tools, question = [{"type": "function", "function": CLOCK}, PATCH], user(cue(call("clock", input="aa")))
    answer = sdk.chat.completions.create(**USUAL, messages=[question], tools=tools, tool_choice=choice)
    (called,) = answer.choices[0].message.tool_calls
    assert (called.type, called.custom.name, called.custom.input) == ("custom", "patch", "aa")
    assert answer.warmslot["not_enforced"] == ["tools[1].custom.format"]


def test_refusals_reach_the_prompt_and_hosted_options_are_reported(sdk):
    as_part = {"role": "assistant", "content": [{"type": "refusal", "refusal": "I won't."}]}
    as_field = {"role": "assistant", "content": None, "refusal": "Still no."}
    messages = [user("a"), as_part, user("b"), as_field, user("c")]
    answer = sdk.chat.completions.create(**USUAL, messages=messages, web_search_options={}, modalities=["text"])
    assert "I won't." in answer.warmslot["prompt"]
    assert "Still no." in answer.warmslot["prompt"]
    assert answer.warmslot["ignored"] == ["web_search_options"]


def test_a_limit_of_zero_only_evaluates_the_chat(ask):
    question = user(cue("Unsaid."))
    answer = ask(question, max_tokens=0, logprobs=True)
    (choice,) = answer.choices
    assert (choice.message.content or "", choice.logprobs, choice.finish_reason) == ("", None, "length")
    assert (answer.usage.completion_tokens, answer.usage.total_tokens) == (0, answer.usage.prompt_tokens)
    assert ask(question).usage.prompt_tokens_details.cached_tokens == answer.usage.prompt_tokens - 1


def test_a_limit_of_zero_only_evaluates_the_text(sdk):
    answer = sdk.completions.create(**USUAL | {"max_tokens": 0}, prompt=scripted_model.cue("Unsaid.", ""))
    assert (answer.choices[0].text, answer.choices[0].finish_reason, answer.usage.completion_tokens) == (
        "",
        "length",
        0,
    )


@pytest.mark.parametrize("alternatives", [0, 3])
def test_text_completions_have_the_legacy_logprobs_whole_and_streamed(warmslot, sdk, alternatives):
    prompt = scripted_model.cue("One", "")
    fields = USUAL | {"prompt": prompt, "logprobs": alternatives, "max_tokens": 3, "n": 2}
    whole = sdk.completions.create(**fields).choices[1].logprobs
    assert whole.tokens == [entry["token"] for entry in whole.content] == list("One")
    assert whole.text_offset == [len(prompt), len(prompt) + 1, len(prompt) + 2]
    for token, logprob, top in zip(whole.tokens, whole.token_logprobs, whole.top_logprobs, strict=True):
        assert top[token] == logprob == max(top.values())
        assert (len(top) > 1) == (alternatives > 1)

    # The SDK's own type wants a finish reason on every chunk, so a stream can't be checked strictly.
    chunks = [chunk.choices[0] for chunk in warmslot.sdk().completions.create(**fields, stream=True)]
    pieces = [choice.logprobs for choice in chunks if choice.index == 1 and choice.logprobs]
    for field in ("tokens", "text_offset"):
        assert [value for piece in pieces for value in getattr(piece, field)] == getattr(whole, field)


@pytest.mark.parametrize(
    ("window", "penalty"),
    [
        ("repeat_last_n", {"presence_penalty": 1000}),
        ("dry_penalty_last_n", {"dry_multiplier": 1000, "dry_allowed_length": 1}),
    ],
)
def test_a_penalty_window_of_minus_one_is_the_whole_context(warmslot, window, penalty):
    def reply(tokens):
        # The word stands further back than the cue, and so outside a short window.
        body = {"prompt": "word " + scripted_model.cue("word", ""), "n_predict": 4, "temperature": 0, window: tokens}
        return warmslot.ok("/completion", body | penalty)["content"]

    assert reply(-1) == reply(4096) != reply(64) == "word"


FROM_THE_SERVER = ("timings", "reasoning_content", "id", "content")
"""The last two are in log probabilities: a token's id, and the list that a text completion has beside OpenAI's."""


@pytest.mark.parametrize(
    ("said", "fields"),
    [
        ("<think>So.</think>Köln", {"n": 2, "logprobs": True, "top_logprobs": 2}),
        ("Cut short", {"max_tokens": 2}),
        (
            call("weather", city="Oslo") + call("weather", city="Bern"),
            {"tools": TOOLS[:1], "parallel_tool_calls": True},
        ),
        (call("patch", input="aa"), {"tools": TOOLS}),
        (call("weather", city="Oslo"), {"functions": [WEATHER]}),
    ],
    ids=["text", "length", "calls", "custom", "legacy"],
)
def test_every_chat_object_is_of_the_sdks_type(warmslot, said, fields):
    body = USUAL | {"messages": [user(cue(said))]} | fields
    whole = conforms(ChatCompletion, warmslot.ok("/v1/chat/completions", body), *FROM_THE_SERVER)
    events = warmslot.events("/v1/chat/completions", body | {"stream_options": {"include_usage": True}})
    *chunks, last = (conforms(ChatCompletionChunk, event, *FROM_THE_SERVER, "custom") for event in events)
    assert len({(one.id, one.created, one.model, one.system_fingerprint) for one in (*chunks, last)}) == 1
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert last.system_fingerprint == whole.system_fingerprint == warmslot.ok("/props?model=puppet")["build_info"]
    for choice in whole.choices:
        own = [one for chunk in chunks for one in chunk.choices if one.index == choice.index]
        assert [one.finish_reason for one in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert [one.delta.role for one in own] == ["assistant"] + [None] * (len(own) - 1)


def test_every_text_completion_object_is_of_the_sdks_type(warmslot):
    body = USUAL | {"prompt": scripted_model.cue("One", ""), "logprobs": 2, "stream_options": {"include_usage": True}}
    answers = [warmslot.ok("/v1/completions", body), *warmslot.events("/v1/completions", body)]
    for choice in (choice for answer in answers for choice in answer["choices"]):
        choice["finish_reason"] = choice["finish_reason"] or "stop"  # OpenAI sends null too, against its own type.
    assert all(conforms(Completion, answer, *FROM_THE_SERVER).system_fingerprint for answer in answers)


@pytest.mark.parametrize("fields", [{}, {"top_logprobs": 0}])
def test_logprobs_come_without_alternatives_unless_some_are_asked_for(ask, fields):
    scores = ask(user(cue("One")), logprobs=True, **fields).choices[0].logprobs.content
    assert [(score.token, score.top_logprobs) for score in scores] == [(letter, []) for letter in "One"]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_answers_and_errors_have_the_headers_and_fields_that_clients_read(warmslot, is_streamed):
    def post(**fields):
        body = USUAL | {"messages": [user(cue("Hi"))], "stream": is_streamed} | fields
        with warmslot.open("/v1/chat/completions", body) as response:
            assert response.headers["X-Request-Id"]
            return response.status, response.headers.get_content_type(), response.read()

    status, kind, text = post()
    assert (status, kind) == (200, "text/event-stream" if is_streamed else "application/json")
    assert text.endswith(b"\n\ndata: [DONE]\n\n") == is_streamed
    refusals = {
        (400, "exceed_context_size_error", "context_length_exceeded", "messages"): {"messages": [user("a" * 5000)]},
        (400, "invalid_request_error", "invalid_value", "temperature"): {"temperature": "hot"},
        (404, "invalid_request_error", "model_not_found", "model"): {"model": "absent"},
    }
    for expected, fields in refusals.items():
        status, kind, text = post(**fields)
        error = conforms(ErrorObject, json.loads(text)["error"], "n_prompt_tokens", "n_ctx")
        assert (kind, (status, error.type, error.code, error.param)) == ("application/json", expected)
