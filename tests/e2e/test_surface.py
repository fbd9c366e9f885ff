"""The rest of llama-server's routes, the list of models, and the `parameters` plugin."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types import CreateEmbeddingResponse

from benchmarks.support import models, templates
from benchmarks.support.forcing import saying, scripted
from benchmarks.support.serving import Bare, Warmslot, wait_for
from benchmarks.support.talk import ENDLESS, hanging_request, prose, reused, slot_states, user
from tests.support import encoders
from tests.support.dialects import CITY, call, cue, picture
from tests.support.shapes import conforms
from warmslot.cli.template_check import scripted_model

MARKS = {"pre": 300, "suf": 301, "mid": 302}
OVERRIDES = [f"tokenizer.ggml.fim_{name}_token_id=int:{n}" for name, n in MARKS.items()]
FILLING = ["--override-kv", ",".join(OVERRIDES)]
POOLING = ["--embeddings", "--pooling", "mean"]
GAP = {"input_prefix": "def add(a, b):\n    ", "input_suffix": "\n\nprint(add(1, 2))", **saying("return a + b")}
GAP["input_extra"] = [{"filename": "notes.txt", "text": prose("notes", 60)}]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return encoders.write_bert(tmp_path_factory.mktemp("bert") / "bert.gguf")


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory, bert):
    folder = tmp_path_factory.mktemp("surface")
    rules = {"defaults": {"temperature": 0}, "aliases": {"terse": {"set": {"max_tokens": 2}, "strip": ["grammar"]}}}
    chat = scripted(folder, "steady", parameters=rules) | {"slots": 2}
    configured = {
        "embed": {"model": bert, "args": "--embeddings --threads 1"},
        "rank": {"model": bert, "args": "--rerank --threads 1"},
        "chat": chat | {"aliases": ["terse"], "args": [*scripted_model.ARGS, *FILLING]},
        "both": chat | {"args": [*scripted_model.ARGS, *POOLING]},
        "seeing": {"model": models.one_layer_model(), "mmproj": models.tiny_projector(), "slots": 2, "context": 512}
        | {"args": ["--threads", "1", *POOLING], "llama_server": models.conda_server()},
    }
    with Warmslot(folder, models=configured, default_model="chat") as endpoint:
        yield endpoint


def warm_both_slots(warmslot, model):
    """Returns a check that neither conversation has lost a token since."""
    openings = [[user(prose(f"{model} {name}", 100))] for name in "ab"]
    firsts = [warmslot.chat(messages, model=model) for messages in openings]

    def are_warm():
        pairs = zip(openings, firsts, strict=True)
        return all(reused(warmslot.chat(m, model=model)) == first["usage"]["prompt_tokens"] - 1 for m, first in pairs)

    return are_warm


def test_a_chat_tool_round_trip_streamed_and_whole(warmslot):
    chat = warmslot.sdk().chat.completions
    fields = {"model": "chat", "tools": [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]}
    messages = [user(cue(call("weather", city="Oslo")))]
    with chat.stream(messages=messages, stream_options={"include_usage": True}, **fields) as stream:
        first = stream.get_final_completion()
    (called,) = first.choices[0].message.tool_calls
    assert json.loads(called.function.arguments) == {"city": "Oslo"}
    messages += [first.choices[0].message, {"role": "tool", "tool_call_id": called.id, "content": cue("Snow.")}]
    second = chat.create(messages=messages, **fields)
    assert second.choices[0].message.content == "Snow."
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_embeddings_equal_the_bare_servers_across_slices(warmslot, bert, tmp_path):
    texts = [prose(number, 5) for number in range(150)]
    with Bare(tmp_path, bert, "--embeddings", "--threads", 1) as bare:
        ours, theirs = (one.sdk().embeddings.create(model="embed", input=texts) for one in (warmslot, bare))
        native = bare.ok("/embeddings", {"content": "river"})
    assert (ours.model, ours.usage) == ("embed", theirs.usage)
    assert [item.index for item in ours.data] == list(range(150))
    for one, other in zip(ours.data, theirs.data, strict=True):
        assert one.embedding == pytest.approx(other.embedding, abs=1e-3)
    assert warmslot.ok("/embeddings", {"model": "embed", "content": "river"}) == native


def test_many_embedding_clients_each_get_their_own_vector(warmslot):
    def vector(text):
        return warmslot.ok("/v1/embeddings", {"model": "embed", "input": text})["data"][0]["embedding"]

    texts = [prose(number, 9) for number in range(40)]
    with ThreadPoolExecutor(12) as pool:
        vectors = list(pool.map(vector, texts))
    assert all(one == pytest.approx(vector(text), abs=1e-3) for text, one in zip(texts, vectors, strict=True))
    assert set(slot_states(warmslot, "embed")) == {"idle"}


@pytest.mark.parametrize("model", ["both", "seeing"], ids=["snapshots", "no-snapshots"])
def test_embeddings_on_a_chat_model_cost_its_conversations_nothing(warmslot, model):
    are_warm = warm_both_slots(warmslot, model)
    with ThreadPoolExecutor() as pool:
        body = {"model": model, "input": ["one", "two", "three"]}
        answers = [pool.submit(warmslot.ok, "/v1/embeddings", body) for _ in range(6)]
        assert are_warm()
        assert all(len(answer.result()["data"]) == 3 for answer in answers)
    warmslot.ok("/v1/embeddings", body)
    assert are_warm()


def test_an_embedding_outlives_its_servers_death(warmslot, bert):
    body = {"model": "embed", "input": "river"}
    before = warmslot.ok("/v1/embeddings", body)
    (server,) = (one for one in warmslot.servers() if {"--embeddings", str(bert)} <= set(one.cmdline()))
    warmslot.settle("embed")
    server.suspend()
    with ThreadPoolExecutor() as pool:
        try:
            answer = pool.submit(warmslot.ok, "/v1/embeddings", body)
            wait_for(lambda: set(slot_states(warmslot, "embed")) != {"idle"}, "the request to start")
        finally:
            server.kill()
        assert answer.result() == before


def test_rerank_puts_the_best_first_across_slices(warmslot):
    body = {"model": "rank", "query": "river", "documents": [prose(number, 4) for number in range(70)]}
    results = warmslot.ok("/v1/rerank", body)["results"]
    scores = [result["relevance_score"] for result in results]
    assert (sorted(result["index"] for result in results), scores) == (list(range(70)), sorted(scores, reverse=True))
    (alone,) = warmslot.ok("/rerank", {"model": "rank", "query": "river", "texts": body["documents"][69:]})
    assert alone["score"] == pytest.approx(next(r["relevance_score"] for r in results if r["index"] == 69), abs=1e-3)
    (best,) = warmslot.ok("/rerank", body | {"top_n": 1, "return_documents": True})["results"]
    assert best["document"] == {"text": body["documents"][results[0]["index"]]}


def test_infill_reuses_its_own_prefix_and_costs_conversations_nothing(warmslot):
    are_warm = warm_both_slots(warmslot, "chat")
    first = warmslot.ok("/infill", GAP | {"id_slot": 0})
    assert first["content"] == "return a + b"
    assert are_warm()
    *pieces, last = warmslot.events("/infill", GAP | {"input_suffix": "\n"})
    assert "".join(piece["content"] for piece in pieces) == "return a + b"
    assert reused(last) > len(GAP["input_extra"][0]["text"])


def test_an_abandoned_infill_frees_its_slot(tmp_path):
    """The scripted model would repeat itself, which the loop guard ends at once."""
    with Warmslot(tmp_path, {"slots": 1, "context": 8192, "args": ["--threads", "1", *FILLING]}) as warmslot:
        with hanging_request(warmslot, {"input_prefix": "def", "input_suffix": "\n", **ENDLESS}, "/infill"):
            wait_for(lambda: slot_states(warmslot) == ["decode"], "the infill to start")
        warmslot.settle()
        (record,) = wait_for(lambda: warmslot.ok("/admin/requests")["data"], "the record")
        assert record["status"] == 499


def test_texts_become_tokens_and_prompts(warmslot):
    tokens = warmslot.ok("/tokenize", {"content": "Grüße"})["tokens"]
    assert warmslot.ok("/detokenize", {"tokens": tokens}) == {"content": "Grüße"}
    assert warmslot.ok("/apply-template", {"messages": [user("Hi")]}) == {
        "prompt": "<|user|>\nHi<|end|>\n<|assistant|>\n"
    }


def test_props_show_the_models_own_template_and_nothing_private(warmslot):
    props = warmslot.ok("/props")
    assert props["chat_template"] == templates.path_of("steady").read_text()
    assert (props["default_generation_settings"]["n_ctx"], props["total_slots"]) == (4096, 2)
    assert (props["model_path"], props["media_marker"]) == ("steady.gguf", "<__media__>")
    assert not any(private in json.dumps(props) for private in ("warmslot_", "<__media_0", "/tmp"))
    assert warmslot.ok("/props?model=embed")["model_alias"] == "embed"


def test_models_have_their_context_and_aliases_with_the_default_first(warmslot):
    listed = list(warmslot.sdk().models.list())
    assert [model.id for model in listed] == ["chat", "embed", "rank", "terse", "both", "seeing"]
    terse = warmslot.sdk().models.retrieve("terse")
    assert (terse.context_length, terse.max_model_len, terse.meta["n_ctx"]) == (4096, 4096, 4096)
    assert (terse.root, terse.architecture["input_modalities"]) == ("chat", ["text"])
    assert listed[-1].architecture["input_modalities"] == ["text", "image"]
    with pytest.raises(openai.NotFoundError, match="embed, rank, chat, both"):
        warmslot.sdk().models.retrieve("absent")


def test_parameters_follow_the_alias_in_every_dialect(warmslot):
    def said(model):
        body = {"model": model, "messages": [user(cue("Cued"))], **saying("Forced")}
        return warmslot.ok("/v1/messages", body)["content"][0]["text"]

    assert (said("chat"), said("terse")) == ("Forced", "Cu")


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("/slots/0?action=erase", {}, 404, "/slots/0"),
        ("/props", {}, 405, "POST"),
        ("/absent.js", None, 404, "absent.js"),
        ("/v1/embeddings", {"input": "a"}, 501, "--embeddings"),
        ("/v1/embeddings", {"model": "rank", "input": "a"}, 501, "--embeddings"),
        ("/rerank", {"query": "a", "documents": ["b"]}, 501, "--rerank"),
        ("/infill", {"model": "both"}, 501, "prefix token"),
        ("/v1/completions", {"model": "both", "prompt": "a", "suffix": "b"}, 501, "prefix token"),
        ("/v1/completions", {"prompt": ["a", "b"], "suffix": "c"}, 400, "one text"),
        ("/infill", {"input_extra": [{"text": 1}]}, 400, "input_extra[0].text"),
        ("/v1/embeddings", {"model": "embed", "input": []}, 400, "`input`"),
        ("/v1/embeddings", {"model": "embed", "input": ["a", []]}, 400, "input[1]"),
        ("/v1/embeddings", {"model": "embed", "input": "a " * 600}, 400, "at most 512"),
        ("/v1/embeddings", {"model": "embed", "input": [10**6]}, 400, "token"),
        ("/v1/embeddings", {"model": "embed", "input": "a", "dimensions": 64}, 400, "gives 32"),
        ("/rerank", {"model": "rank", "query": "a", "documents": [1]}, 400, "documents[0]"),
        ("/detokenize", {"tokens": [10**6]}, 400, "vocabulary"),
        ("/tokenize", {"content": "a" * 5_000_000}, 400, "limit"),
        ("/apply-template", {"messages": [user("a")], "json_schema": {"minItems": 2, "maxItems": 1}}, 400, "minItems"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_their_cause(warmslot, path, body, status, named):
    got, answer = warmslot.call(path, body)
    assert got == status
    assert named in answer["error"]["message"]


def test_an_encoder_gets_no_warning_about_chat_templates(warmslot):
    warmslot.ok("/admin/load", {"model": "embed"})
    assert not [line for line in warmslot.log.splitlines() if "embed" in line and "template" in line]


def test_a_completion_with_a_suffix_fills_in_the_middle(warmslot):
    filled = warmslot.ok("/infill", GAP | {"input_extra": []})
    body = {"prompt": GAP["input_prefix"], "suffix": GAP["input_suffix"], **saying("return a + b")}
    answer = warmslot.ok("/v1/completions", body)
    assert answer["choices"][0]["text"] == filled["content"]
    assert answer["usage"]["prompt_tokens"] == filled["tokens_evaluated"]
    assert "".join(one["choices"][0]["text"] for one in warmslot.events("/v1/completions", body)) == filled["content"]


def test_pictures_are_embedded(warmslot):
    inputs = [{"prompt_string": "<__media__> a", "multimodal_data": [picture(one)]} for one in ("red", "red", "blue")]
    red, again, blue = (one["embedding"][0] for one in warmslot.ok("/embeddings", {"model": "seeing", "input": inputs}))
    assert red == pytest.approx(again, abs=1e-3)
    assert red != pytest.approx(blue, abs=1e-3)
    unplaced = inputs[0] | {"prompt_string": "a"}
    assert warmslot.call("/embeddings", {"model": "seeing", "input": unplaced})[0] == 400


def test_embeddings_and_models_are_of_the_sdks_types(warmslot):
    answer = conforms(CreateEmbeddingResponse, warmslot.ok("/v1/embeddings", {"model": "embed", "input": ["a", ""]}))
    assert [one.index for one in answer.data] == [0, 1]
    listed = warmslot.ok("/v1/models")
    assert listed["object"] == "list"
    for model in (*listed["data"], warmslot.ok("/v1/models/terse")):
        conforms(openai.types.Model, model, *model)  # It has other APIs' fields too.
