"""Embedding and rerank models, which are given no flag."""

import numpy as np
import pytest

from benchmarks.support.serving import Warmslot
from benchmarks.support.talk import prose, user
from tests.support import encoders, minilm

TEXTS = ["A man is eating bread.", "Café, naïve, 東京 🙂", "def add(a, b):\n    return a + b", prose("chunk", 80)]
QUERY = "How many people live in Berlin?"
# The first two, with their scores, are the example in the model's card.
PASSAGES = [
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Berlin is well known for its museums.",
    "About 3.7 million people live in the German capital.",
    "Knead the dough for ten minutes.",
]
PUBLISHED_SCORES = [8.607138, -4.320078]


@pytest.fixture(scope="module")
def embedder():
    return minilm.embedder()


@pytest.fixture(scope="module")
def reranker():
    return minilm.reranker()


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory, embedder, reranker):
    folder = tmp_path_factory.mktemp("embeddings")
    files = {"embed": embedder.gguf(), "rank": reranker.gguf()}
    files["long"] = encoders.write_bert(folder / "long.gguf", pooling=None, classifier=False, context=4096)
    files["tiny-rank"] = encoders.write_bert(folder / "rank.gguf", pooling=None, context=64)
    models = {name: {"model": path, "args": "--threads 1"} for name, path in files.items()}
    models["long"]["truncate"] = True
    models["unasked"] = dict(models["rank"])
    models["rank"]["ignore_token_types"] = True
    with Warmslot(folder, models=models) as endpoint:
        yield endpoint


def vectors(warmslot, texts, **fields):
    return np.array(
        [one.embedding for one in warmslot.sdk().embeddings.create(model="embed", input=texts, **fields).data]
    )


def refusal(warmslot, path, body):
    status, answer = warmslot.call(path, body)
    assert status == 400, answer
    return answer["error"]


def test_vectors_are_those_of_the_original(warmslot, embedder):
    assert vectors(warmslot, TEXTS) == pytest.approx(np.array([embedder.embed(text) for text in TEXTS]), abs=1e-3)


def test_scores_are_those_of_the_original_without_token_types(warmslot, reranker):
    assert [reranker.score(QUERY, text) for text in PASSAGES[:2]] == pytest.approx(PUBLISHED_SCORES, abs=1e-4)
    results = warmslot.ok("/v1/rerank", {"model": "rank", "query": QUERY, "documents": PASSAGES})["results"]
    expected = [reranker.score(QUERY, PASSAGES[result["index"]], token_types=False) for result in results]
    assert [result["relevance_score"] for result in results] == pytest.approx(expected, abs=0.02)


def test_a_reranker_that_needs_token_types_is_refused_unless_allowed(warmslot):
    status, answer = warmslot.call("/v1/rerank", {"model": "unasked", "query": QUERY, "documents": PASSAGES})
    assert status == 503
    assert all(word in answer["error"]["message"] for word in ("token types", "bge-reranker", "ignore_token_types"))


def test_the_order_is_the_originals_for_passages_that_differ_clearly(warmslot, reranker):
    passages = [PASSAGES[3], PASSAGES[0], PASSAGES[1]]
    results = warmslot.ok("/v1/rerank", {"model": "rank", "query": QUERY, "documents": passages})["results"]
    assert [passages[one["index"]] for one in results] == sorted(
        passages, key=lambda text: -reranker.score(QUERY, text)
    )


@pytest.mark.parametrize("form", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_dimensions_keeps_the_first_values_at_unit_length(warmslot, form):
    (whole,), (short,) = (vectors(warmslot, TEXTS[0], dimensions=count, **form) for count in (384, 64))
    assert short == pytest.approx(whole[:64] / np.linalg.norm(whole[:64]), abs=1e-6)


@pytest.mark.parametrize(("dimensions", "named"), [(385, "gives 384"), (0, "1 or more"), ("64", "whole number")])
def test_impossible_dimensions_are_refused(warmslot, dimensions, named):
    assert named in refusal(warmslot, "/v1/embeddings", {"input": "a", "dimensions": dimensions})["message"]


def test_a_long_input_is_named_with_the_real_limit(warmslot):
    error = refusal(warmslot, "/v1/embeddings", {"input": [*["a"] * 70, prose("long", 570), "b"]})
    assert (error["code"], error["param"], error["max_input_tokens"]) == ("context_length_exceeded", "input[70]", 512)
    assert "572 tokens" in error["message"]
    assert "-ub" not in error["message"]


def test_a_truncated_input_gives_the_vector_of_the_original(warmslot, embedder):
    text = prose("long", 570)
    answer = warmslot.ok("/v1/embeddings", {"input": ["a", text], "truncate": True})
    assert (answer["warmslot"], answer["usage"]["prompt_tokens"]) == ({"truncated": [1]}, 3 + 512)
    assert answer["data"][1]["embedding"] == pytest.approx(embedder.embed(text), abs=1e-3)


def test_a_model_may_truncate_by_default_and_a_batch_limit_names_its_remedy(warmslot):
    body = {"model": "long", "input": [[5] * 2049, "a " * 600]}
    answer = warmslot.ok("/v1/embeddings", body)
    assert (answer["warmslot"], answer["usage"]["prompt_tokens"]) == ({"truncated": [0]}, 2048 + 602)
    message = refusal(warmslot, "/v1/embeddings", body | {"truncate": False})["message"]
    assert all(words in message for words in ("at most 2048", "`-ub`", "up to 4096"))


def test_a_long_document_or_query_is_named_and_a_document_may_be_cut(warmslot):
    body = {"model": "tiny-rank", "query": "why", "documents": ["a", "🙂 b " * 40], "return_documents": True}
    error = refusal(warmslot, "/v1/rerank", body)
    assert (error["param"], "86 tokens with the query" in error["message"]) == ("documents[1]", True)
    answer = warmslot.ok("/v1/rerank", body | {"truncate": True})
    assert answer["warmslot"] == {"truncated": [1]}
    assert {result["document"]["text"] for result in answer["results"]} == set(body["documents"])
    assert refusal(warmslot, "/v1/rerank", body | {"query": "why " * 600, "truncate": True})["param"] == "query"


@pytest.mark.parametrize(("model", "route"), [("embed", "/v1/embeddings"), ("rank", "/v1/rerank")])
def test_a_chat_is_pointed_to_the_right_route(warmslot, model, route):
    for path, body in {"/v1/chat/completions": {"messages": [user("Hi")]}, "/v1/completions": {"prompt": "Hi"}}.items():
        assert route in refusal(warmslot, path, body | {"model": model})["message"]
    assert "template" not in warmslot.log


def test_the_list_of_models_says_what_each_gives(warmslot):
    outputs = {one["id"]: one["architecture"]["output_modalities"] for one in warmslot.ok("/v1/models")["data"]}
    rerankers = {name: ["rerank"] for name in ("rank", "tiny-rank", "unasked")}
    assert outputs == {"embed": ["embeddings"], "long": ["embeddings"], **rerankers}


def test_the_servers_own_form_is_counted_like_openais(warmslot):
    def evaluated(path):
        before = warmslot.ok("/admin/usage")["totals"]["evaluated_tokens"]
        warmslot.ok(path, {"input": [*TEXTS[:2], [101, 1037, 102]]})
        return warmslot.ok("/admin/usage")["totals"]["evaluated_tokens"] - before

    assert evaluated("/embeddings") == evaluated("/v1/embeddings") > 0
