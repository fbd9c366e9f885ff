"""Ollama's API, through its Python client, on a real server."""

import json
import math

import ollama
import pytest

from benchmarks.support import models
from benchmarks.support.forcing import scripted, witness
from benchmarks.support.serving import Warmslot, wait_for
from benchmarks.support.talk import prose, user
from tests.support.dialects import CITY, COLOUR, call, cue, picture
from tests.support.encoders import WIDTH, write_bert
from tests.support.shapes import conforms

WEATHER = {"type": "function", "function": {"name": "weather", "description": "Looks it up.", "parameters": CITY}}
TWO_CALLS = "<think>Both, then.</think>Looking." + call("weather", city="Oslo") + call("weather", city="Köln")
GREEDY = {"temperature": 0, "num_predict": 400}


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory):
    folder, one_thread = tmp_path_factory.mktemp("ollama"), ["--threads", "1"]
    marks = [f"tokenizer.ggml.fim_{name}_token_id=int:{n}" for n, name in enumerate(("pre", "suf", "mid"), 3)]
    seeing = {"model": models.one_layer_model(), "mmproj": models.tiny_projector(), "slots": 1, "context": 512}
    configured = {
        "puppet": scripted(folder, "steady") | {"aliases": ["Puppet:v2"]},
        "seeing": seeing | {"args": [*one_thread, "--override-kv", ",".join(marks)]},
        "embed": {"model": write_bert(folder / "bert.gguf"), "args": [*one_thread, "--embeddings"]},
    }
    keys = [{"key": "boss", "admin": True}, "ann"]
    with Warmslot(folder, models=configured, plugins=witness(folder), api_keys=keys, key="boss") as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def client(warmslot):
    return ollama.Client(warmslot.url, headers={"Authorization": "Bearer ann"}, trust_env=False)


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def whole(*messages, **fields):
        return client.chat("puppet:latest", messages, options=GREEDY, **fields)

    def streamed(*messages, **fields):
        *pieces, last = client.chat("puppet:latest", messages, options=GREEDY, stream=True, **fields)
        assert [piece.done for piece in (*pieces, last)] == [False] * len(pieces) + [True]
        last.message.content = "".join(piece.message.content for piece in pieces)
        last.message.thinking = "".join(piece.message.thinking or "" for piece in pieces) or None
        last.message.tool_calls = [one for piece in pieces for one in piece.message.tool_calls or ()] or None
        return last

    return whole if request.param == "whole" else streamed


def reused(warmslot, answer):
    """From the last answer's record, which is complete a moment after it."""

    def newest():
        record = warmslot.ok("/admin/requests")["data"][0]
        return record["prompt_tokens"] == answer.prompt_eval_count and record

    return wait_for(newest, "the answer's record")["cached_tokens"]


def held(answer):
    """What a turn left in its slot: the last token is never evaluated."""
    return answer.prompt_eval_count + answer.eval_count - 1


def test_a_tool_round_trip_keeps_every_token_though_the_client_drops_the_ids(ask, warmslot):
    # Without ids, two conversations that open alike can't be told apart, and neither would be recalled.
    opening = {"role": "system", "content": ask.__name__}, user(cue(TWO_CALLS))
    first = ask(*opening, tools=[WEATHER], think=True)
    assert (first.message.thinking, first.message.content, first.done_reason) == ("Both, then.", "Looking.", "stop")
    assert [one.function.arguments for one in first.message.tool_calls] == [{"city": "Oslo"}, {"city": "Köln"}]

    results = [{"role": "tool", "content": text} for text in ("Snow", cue("Cold in both."))]
    second = ask(*opening, first.message, *results, tools=[WEATHER], think=True)
    assert (second.message.content, second.model) == ("Cold in both.", "puppet:latest")
    assert reused(warmslot, second) >= held(first)


def test_a_conversation_may_move_between_the_apis_and_stay_warm(client, warmslot):
    history = [user(cue("One."))]
    first = client.chat("puppet", history, options=GREEDY)
    history += [{"role": "assistant", "content": first.message.content}, user(cue("Two."))]
    second = warmslot.chat(history, {"Authorization": "Bearer ann"}, max_tokens=9)
    assert second["timings"]["cache_n"] >= held(first)
    third = client.chat("puppet", [*history, second["choices"][0]["message"], user(cue("Three."))], options=GREEDY)
    assert reused(warmslot, third) >= second["usage"]["total_tokens"] - 1


def test_generate_goes_on_from_its_context(client, warmslot):
    first = client.generate("puppet", cue("Één."), system="Be brief.", options=GREEDY)
    *_, last = client.generate(
        "puppet", cue("Two."), system="Be brief.", context=first.context, stream=True, options=GREEDY
    )
    assert first.response == "Één."
    assert reused(warmslot, last) >= held(first)
    assert len(last.context) > len(first.context)


@pytest.mark.parametrize("form", ["json", COLOUR])
def test_format_is_enforced(client, form):
    said = cue('{"colour": "red"}' if form == "json" else '{"colour": "rose"}')
    assert json.loads(client.chat("puppet", [user(said)], format=form, options=GREEDY).message.content) == {
        "colour": "red"
    }


def test_a_stream_is_the_default_and_num_ctx_restarts_nothing(warmslot):
    before = [server.pid for server in warmslot.servers()]
    options = {"temperature": 0, "num_ctx": 99_999, "num_predict": 2}
    body = {"model": "PUPPET:V2", "messages": [user(cue("Long"))], "options": options, "logprobs": True}
    with warmslot.open("/api/chat", body | {"top_logprobs": 2}) as response:
        assert response.headers["Content-Type"] == "application/x-ndjson"
        *pieces, last = map(json.loads, response)
    assert [piece["message"]["content"] for piece in pieces] == ["L", "o"]
    assert [len(score["top_logprobs"]) for piece in pieces for score in piece["logprobs"]] == [2, 2]
    assert (last["done_reason"], last["eval_count"], last["warmslot"]["ignored"]) == ("length", 2, ["options.num_ctx"])
    assert last["total_duration"] >= last["prompt_eval_duration"] + last["eval_duration"] > 0
    assert [server.pid for server in warmslot.servers()] == before


def test_models_are_listed_and_shown_without_being_loaded(client, warmslot):
    before = warmslot.loaded()
    listed = {model.model: model for model in client.list().models}
    assert list(listed) == ["puppet:latest", "Puppet:v2", "seeing:latest", "embed:latest"]
    seeing = listed["seeing:latest"]
    assert seeing.size == models.one_layer_model().stat().st_size + models.tiny_projector().stat().st_size
    assert (len(seeing.digest), seeing.details.families) == (64, ["llama", "clip"])
    shown = {name: client.show(name) for name in ("puppet", "seeing:latest", "embed")}
    capabilities = [["completion", "tools", "thinking"], ["completion", "vision"], ["embedding"]]
    assert [one.capabilities for one in shown.values()] == capabilities
    assert shown["seeing:latest"].modelinfo["llama.context_length"] == 512
    assert [model.model for model in client.ps().models] == [f"{name}:latest" for name in before]
    assert warmslot.loaded() == before


def test_images_raw_prompts_and_suffixes(client):
    def count(**fields):
        return client.generate("seeing", "What is it?", options={"num_predict": 1}, **fields).prompt_eval_count

    red = [picture("red")]
    assert count(raw=True) == 4
    assert count(images=red) > count() > count(suffix="A cat.") > 4
    assert count(raw=True, images=red) > 4
    chat = client.chat("seeing", [user("What is it?") | {"images": red}], options={"num_predict": 1})
    assert chat.prompt_eval_count == count(images=red)


def test_embeddings_are_those_of_the_openai_route(client, warmslot):
    theirs = [
        one["embedding"] for one in warmslot.ok("/v1/embeddings", {"model": "embed", "input": ["a", "b c"]})["data"]
    ]
    assert client.embed("embed:latest", ["a", "b c"]).embeddings == [pytest.approx(one, abs=1e-3) for one in theirs]
    raw = client.embeddings("embed", "a").embedding
    assert (len(raw), math.hypot(*raw) > 1.5) == (WIDTH, True)


def test_a_chat_that_outgrows_the_context_loses_old_turns_unless_it_says_not_to(warmslot):
    body = {"model": "seeing", "messages": [], "stream": False, "options": {"num_predict": 2}}
    answers = []
    for turn in range(8):
        body["messages"].append(user(prose(f"turn {turn}", 80)))
        answers.append(warmslot.ok("/api/chat", body))
        body["messages"].append(answers[-1]["message"])
    trimmed = [answer.get("warmslot", {}).get("trimmed_messages", 0) for answer in answers]
    assert (trimmed[:2], trimmed[-1] > 4) == ([0, 0], True)
    status, refusal = warmslot.call("/api/chat", body | {"truncate": False})
    assert (status, "maximum context length" in refusal["error"]) == (400, True)


@pytest.mark.parametrize(
    ("path", "body", "kind", "more"),
    [
        ("chat", {"messages": [user(cue(TWO_CALLS))], "tools": [WEATHER]}, ollama.ChatResponse, ["id", "index"]),
        ("chat", {"messages": [user(cue("Hi"))], "logprobs": True}, ollama.ChatResponse, ["id", "bytes"]),
        ("generate", {"prompt": cue("<think>So.</think>Hi")}, ollama.GenerateResponse, []),
        ("generate", {}, ollama.GenerateResponse, []),
        ("embed", {"model": "embed", "input": "a"}, ollama.EmbedResponse, []),
        ("embeddings", {"model": "embed", "prompt": "a"}, ollama.EmbeddingsResponse, []),
        ("pull", {}, ollama.ProgressResponse, []),
        ("show", {}, ollama.ShowResponse, []),
        ("tags", None, ollama.ListResponse, ["name", "capabilities"]),
        ("ps", None, ollama.ProcessResponse, ["modified_at", "capabilities"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_object_is_of_the_clients_type(warmslot, path, body, kind, more):
    """`more` are fields that Ollama's server or ours sends, and its Python client does not know."""
    for is_streamed in (False, True):
        fields = {"model": "puppet", "options": GREEDY, "stream": is_streamed}
        with warmslot.open(f"/api/{path}", None if body is None else fields | body) as response:
            answers = list(map(json.loads, response))
        has_lines = is_streamed and (path == "pull" or (path in ("chat", "generate") and bool(body)))
        assert response.headers.get_content_type() == ("application/x-ndjson" if has_lines else "application/json")
        assert [conforms(kind, answer, "prompt_eval_cached_count", *more) for answer in answers]


def test_any_key_may_load_and_only_an_admin_unload(client, warmslot):
    assert client.generate("embed").done_reason == "load"
    with pytest.raises(ollama.ResponseError, match="admin") as refusal:
        client.generate("embed", keep_alive=0)
    assert (refusal.value.status_code, "embed" in warmslot.loaded()) == (403, True)
    assert warmslot.ok("/api/chat", {"model": "embed:latest", "keep_alive": "0s"})["done_reason"] == "unload"
    assert "embed" not in warmslot.loaded()


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("chat", {"model": "absent", "messages": [user("a")]}, 404, "puppet, seeing, embed"),
        ("show", {"model": "", "name": "absent"}, 404, "absent"),
        ("chat", {"messages": [{"content": "a"}]}, 400, "`messages[0].role` is required"),
        ("chat", {"messages": ["a"]}, 400, "`messages[0]` must be an object"),
        ("chat", {"messages": [user("a")], "think": "hard"}, 400, "`think`"),
        ("chat", {"messages": [user("a")], "options": {"temperature": "hot"}}, 400, "`temperature`"),
        ("chat", {"messages": [user("a")], "format": "yaml"}, 400, "`format`"),
        ("chat", {"messages": [user("a" * 5000)]}, 400, "maximum context length"),
        ("generate", {"prompt": "a", "images": [picture("red")]}, 400, "can't see"),
        ("generate", {"prompt": "a", "context": [1, 2, 3]}, 400, "`context`"),
        ("generate", b"{", 400, "not valid JSON"),
        ("embed", {"model": "embed", "input": [1]}, 400, "`input[0]`"),
        *((path, {"model": "puppet"}, 501, "configuration") for path in ("create", "blobs/sha256:0")),
        ("pull", {"model": "absent"}, 404, "configuration"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_is_a_string_that_names_its_cause(warmslot, path, body, status, named):
    got, answer = warmslot.call(f"/api/{path}", body)
    assert (got, type(answer["error"])) == (status, str)
    assert named in answer["error"]


def test_the_routes_need_a_key_and_can_be_switched_off(warmslot):
    for path in ("/api/tags", "/api/version"):
        assert (warmslot.call(path)[0], warmslot.call(path, None, {"Authorization": ""})[0]) == (200, 401)
    warmslot.config["plugins"]["ollama"] = False
    assert warmslot.reload()
    assert warmslot.call("/api/tags")[0] == 404
