"""Through the openai SDK, Warmslot answers as the bare server does."""

import json

import openai
import pytest

from benchmarks.support import models
from benchmarks.support.serving import Bare, Warmslot
from benchmarks.support.talk import AS_BARE, user
from tests.support.shapes import paths_in

# The same batches give the same numbers, so nothing is reused where replies are compared.
GREEDY = {"model": "any", "temperature": 0, "max_tokens": 12, "extra_body": {"cache_prompt": False}}
QUESTION = [user("Name three colours.")]
SCHEMA = {"type": "object", "properties": {"colour": {"enum": ["red", "blue"]}}, "required": ["colour"]}


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory):
    model = {"model": models.full_model(), "args": [*AS_BARE, "--metrics"]}
    with Warmslot(tmp_path_factory.mktemp("warmslot"), model) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    with Bare(tmp_path_factory.mktemp("bare"), models.full_model(), "-t", 1, "--metrics") as endpoint:
        yield endpoint


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": QUESTION},
        {"messages": [user("Reply with an emoji and the word 日本語.")]},
        {"messages": QUESTION, "stop": [","]},
        {"messages": QUESTION, "logprobs": True, "top_logprobs": 2, "max_tokens": 3},
        {"messages": [*QUESTION, {"role": "assistant", "content": "Well, first"}]},
        {
            "messages": QUESTION,
            "response_format": {"type": "json_schema", "json_schema": {"name": "c", "schema": SCHEMA}},
        },
    ],
    ids=["plain", "unicode", "stop", "logprobs", "prefill", "schema"],
)
def test_greedy_chat_equals_the_bare_servers(warmslot, bare, fields):
    def whole(endpoint):
        answer = endpoint.sdk().chat.completions.create(**GREEDY | fields)
        return answer.choices, answer.usage

    def streamed(endpoint):
        options = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = endpoint.sdk().chat.completions.create(**GREEDY | fields | options)
        # The bare server forgets the role when the first token is half a character.
        return [chunk.choices for chunk in chunks if not chunk.choices[0].delta.role], last.usage

    ours = whole(warmslot)
    assert ours[0][0].message.content
    assert ours == whole(bare)
    assert streamed(warmslot) == streamed(bare)


@pytest.mark.parametrize("fields", [{}, {"logprobs": 2}, {"stop": ["."]}, {"prompt": [504, 2240, 282]}])
def test_greedy_completions_equal_the_bare_servers(warmslot, bare, fields):
    fields = GREEDY | {"prompt": "The capital of France is"} | fields
    ours, theirs = (endpoint.sdk().completions.create(**fields) for endpoint in (warmslot, bare))
    assert ours.choices[0].text
    legacy_scores = {"logprobs": {"tokens", "token_logprobs", "top_logprobs", "text_offset"}}
    assert ours.choices[0].model_dump(exclude=legacy_scores) == theirs.choices[0].model_dump(exclude=legacy_scores)
    assert ours.usage == theirs.usage
    chunks = list(warmslot.sdk().completions.create(**fields, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == theirs.choices[0].text
    assert chunks[-1].choices[0].finish_reason == theirs.choices[0].finish_reason


def test_native_completion_equals_the_bare_servers(warmslot, bare):
    body = {"prompt": "One, two,", "n_predict": 6, "temperature": 0, "n_probs": 1, "return_tokens": True}
    ours, theirs = (endpoint.ok("/completion", body | {"cache_prompt": False}) for endpoint in (warmslot, bare))
    assert ours.keys() == theirs.keys()
    for field in ("content", "tokens", "completion_probabilities", "stop_type", "tokens_predicted", "prompt"):
        assert ours[field] == theirs[field]
    *pieces, last = warmslot.events("/completion", body | {"cache_prompt": False})
    assert [token for piece in pieces for token in piece["tokens"]] == theirs["tokens"]
    assert last["stop"]


def test_native_response_fields_are_honoured(warmslot):
    body = {"prompt": "One,", "n_predict": 1, "response_fields": ["content", "timings/predicted_n"]}
    answer = warmslot.ok("/completion", body)
    assert answer.keys() == {"content", "timings/predicted_n"}


def test_usage_chunk_comes_only_on_request(warmslot):
    chunks = list(warmslot.events("/v1/chat/completions", {"messages": QUESTION, "max_tokens": 2}))
    assert all(chunk["choices"] and "prompt_progress" not in chunk for chunk in chunks)
    assert chunks[-1]["timings"]["predicted_n"] == 2


def test_progress_is_passed_on_when_asked_for(warmslot):
    body = {"messages": QUESTION, "max_tokens": 1, "return_progress": True}
    progress = [c["prompt_progress"] for c in warmslot.events("/v1/chat/completions", body) if "prompt_progress" in c]
    assert progress[-1]["processed"] == progress[-1]["total"]


def test_a_follow_up_reports_its_cached_tokens(warmslot):
    sdk, messages = warmslot.sdk(), [user("Name a tree.")]
    first = sdk.chat.completions.create(model="chat", messages=messages, max_tokens=8, temperature=0)
    messages += [first.choices[0].message.model_dump(), user("Another.")]
    second = sdk.chat.completions.create(model="chat", messages=messages, max_tokens=1)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_unknown_fields_reach_the_server(warmslot):
    answer = warmslot.chat(QUESTION, grammar='root ::= "zebra"', max_tokens=20, some_future_field={"a": 1})
    assert answer["choices"][0]["message"]["content"] == "zebra"


def test_a_json_schema_is_enforced(warmslot):
    answer = warmslot.chat(QUESTION, json_schema=SCHEMA, max_tokens=40)
    assert json.loads(answer["choices"][0]["message"]["content"])["colour"] in ("red", "blue")


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens", "n_predict"])
def test_each_limit_field_is_obeyed(warmslot, field):
    answer = warmslot.ok("/v1/chat/completions", {"messages": QUESTION, "ignore_eos": True, field: 3})
    assert (answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]) == (3, "length")


def test_n_may_exceed_the_slots(warmslot):
    fields = {"model": "chat", "messages": QUESTION, "n": 6, "max_tokens": 4, "temperature": 2, "seed": 1}
    answer = warmslot.sdk().chat.completions.create(**fields, extra_body={"ignore_eos": True})
    assert [choice.index for choice in answer.choices] == list(range(6))
    assert len({choice.message.content for choice in answer.choices}) > 1
    assert answer.usage.completion_tokens == 24
    assert answer.usage.prompt_tokens == warmslot.chat(QUESTION)["usage"]["prompt_tokens"]
    chunks = warmslot.sdk().chat.completions.create(**fields, stream=True)
    assert sorted(c.choices[0].index for c in chunks if c.choices[0].finish_reason) == list(range(6))


def test_several_prompts_get_a_choice_each(warmslot):
    answer = warmslot.sdk().completions.create(**GREEDY | {"max_tokens": 2}, prompt=["1, 2, 3,", "a, b, c,"])
    assert [choice.text[:2] for choice in answer.choices] == [" 4", " d"]


def test_any_name_reaches_the_only_model(warmslot):
    assert warmslot.chat(QUESTION, model="gpt-4o")["model"] == "chat"
    assert [model.id for model in warmslot.sdk().models.list()] == ["chat"]


def test_a_prompt_too_long_is_a_400_even_when_streamed(warmslot):
    with pytest.raises(openai.BadRequestError) as refusal:
        warmslot.sdk().chat.completions.create(model="chat", messages=[user("word " * 9000)], stream=True)
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("/v1/chat/completions", b"{", 400, "JSON"),
        ("/v1/chat/completions", {}, 400, "messages"),
        ("/v1/chat/completions", {"messages": [{"content": "a"}]}, 400, "messages[0].role"),
        ("/v1/chat/completions", {"messages": QUESTION, "n": 0}, 400, "`n`"),
        ("/v1/chat/completions", {"messages": QUESTION, "max_tokens": "many"}, 400, "max_tokens"),
        ("/v1/completions", {"prompt": [10**6]}, 400, "token"),
        ("/v1/nothing", {}, 404, "/v1/nothing"),
        ("/v1/chat/completions", None, 405, "GET"),
    ],
)
def test_errors_have_openais_shape(warmslot, path, body, status, named):
    got, answer = warmslot.call(path, body)
    assert got == status
    assert answer["error"].keys() >= {"message", "type", "param", "code"}
    assert named in answer["error"]["message"]


def test_by_default_a_conversation_gets_the_bare_servers_context_from_one_pool(warmslot, bare):
    status, props = warmslot.status(), bare.ok("/props")
    context = props["default_generation_settings"]["n_ctx"]
    assert (status["context"], status["servers"][0]["pool"]) == (context, context)
    assert len(status["servers"][0]["slots"]) == props["total_slots"]


ASKING = {"temperature": 0, "max_tokens": 2, "cache_prompt": False, "timings_per_token": True, "return_progress": True}
ASKING |= {"verbose": True, "return_tokens": True, "stream_options": {"include_usage": True}}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", ASKING | {"messages": QUESTION, "logprobs": True, "top_logprobs": 1}),
        ("/v1/chat/completions", ASKING | {"messages": QUESTION, "n_probs": 1, "post_sampling_probs": True}),
        ("/v1/completions", ASKING | {"prompt": "One, two,", "n_probs": 1}),
        ("/completion", ASKING | {"prompt": "One, two,", "n_probs": 1}),
        ("/v1/responses", ASKING | {"input": "Hello", "max_output_tokens": 2}),
        ("/v1/messages", ASKING | {"messages": QUESTION}),
        ("/tokenize", {"content": "One", "with_pieces": True}),
        ("/v1/messages/count_tokens", {"messages": QUESTION}),
        ("/v1/chat/completions/input_tokens", {"messages": QUESTION}),
        ("/v1/models", None),
        ("/props", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_answer_has_every_field_that_the_bare_servers_has(warmslot, bare, path, body):
    # It lists a model's own name as an alias, and calls a response complete that met its limit.
    meant = {".data.aliases", ".completed_at", ".response.completed_at"}
    assert paths_in(bare.ok(path, body)) - paths_in(warmslot.ok(path, body)) <= meant
    if body and "max_tokens" in body:
        assert paths_in(list(bare.events(path, body))) - paths_in(list(warmslot.events(path, body))) <= meant


def test_the_model_and_its_metrics_are_described_as_by_the_bare_server(warmslot, bare):
    ours, theirs = (endpoint.ok("/v1/models")["data"][0] for endpoint in (warmslot, bare))
    assert (ours["owned_by"], ours["meta"]) == (theirs["owned_by"], theirs["meta"])

    def series(endpoint):
        lines = endpoint.open("/metrics").read().decode().splitlines()
        return dict(line.split() for line in lines if line.startswith("llamacpp:"))

    before = series(warmslot)
    warmslot.chat(QUESTION, max_tokens=3)
    after = series(warmslot)
    assert after.keys() == series(bare).keys()
    assert float(after["llamacpp:tokens_predicted_total"]) >= float(before["llamacpp:tokens_predicted_total"]) + 3

    warmslot.ok("/admin/unload", {})
    assert series(warmslot)["llamacpp:tokens_predicted_total"] == after["llamacpp:tokens_predicted_total"]
