"""A snapshot that was cut into blocks and joined again gives a cold server's answer."""

import json

import pytest

from benchmarks.support import model_builders, models
from benchmarks.support.serving import Bare, Warmslot
from benchmarks.support.talk import prose, reused, user

MODELS = {
    "plain": lambda: models.trained_model(2),
    "sliding": lambda: models.trained_sliding_model(2),
    "hybrid": models.hybrid_model,
}
FLAGS = {
    "turned": ("-fa off -ctk f16 -ctv f16", 0.01),
    "f16": ("-fa on -ctk f16 -ctv f16", 0.15),
    "q8_0": ("-fa on -ctk q8_0 -ctv q8_0", 0.15),
}
"""Each with its tolerance. With flash attention, a token's scores depend on its batch and on its cell's place."""
BUILDS = {"current": models.current_server, "9222": models.conda_server}
QUICK_CASES = [("plain", "turned", "current")]
CASES = [
    pytest.param(*case, marks=() if case in QUICK_CASES else pytest.mark.slow)
    for case in ((kind, flags, build) for kind in MODELS for flags in FLAGS for build in BUILDS)
]


def complete(endpoint, prompt):
    return endpoint.ok("/completion", {"prompt": prompt, "n_predict": 1, "n_probs": 8, "temperature": 0})


def scores(answer):
    return [top["logprob"] for top in answer["completion_probabilities"][0]["top_logprobs"]]


@pytest.mark.parametrize(("kind", "flags", "build"), CASES)
def test_a_joined_snapshot_gives_the_cold_answer(tmp_path, kind, flags, build):
    args, tolerance = FLAGS[flags]
    args = ["-t", "1", *args.split()]
    # Build 9222 does not know the trained sliding model's architecture.
    weights = models.sliding_window_model() if (kind, build) == ("sliding", "9222") else MODELS[kind]()
    model = {"model": weights, "slots": 2, "context": 1024, "shared_context": 2048, "args": args}
    opening = prose("opening", 300)
    grown = f"{opening} {prose('more', 300)}"
    with Warmslot(tmp_path, model, llama_server=BUILDS[build]()) as warmslot:
        assert warmslot.status()["stored_as"] == "blocks"
        # The conversation grows into the cells that its neighbour has left, so its file has them out of order.
        complete(warmslot, prose("neighbour", 200))
        complete(warmslot, opening)
        slots = warmslot.status()["servers"][0]["slots"]
        warmslot.ok("/admin/erase", {"slot": min(slots, key=lambda slot: slot["tokens"])["id"]})
        complete(warmslot, grown)
    recipes = [json.loads(path.read_text())["recipe"] for path in warmslot.state.glob("snapshots/v1/*.json")]
    assert max(recipe["outline"]["cells"] for recipe in recipes) == 600

    prompt = f"{grown} {prose('question', 5)}"
    with Warmslot(tmp_path, model, llama_server=BUILDS[build]()) as warmslot:
        answer = complete(warmslot, prompt)
    with Bare(tmp_path, model["model"], "-c", 1024, "-np", 1, *args, binary=BUILDS[build]()) as bare:
        cold = complete(bare, prompt)
    assert reused(answer) == 600
    assert scores(answer) == pytest.approx(scores(cold), abs=tolerance)


@pytest.mark.slow
def test_a_hybrid_that_is_restored_with_fewer_checkpoints_resumes_at_its_own_and_gives_the_cold_answer(tmp_path):
    geometry = model_builders.Geometry(layers=4, state=128, value_heads=48)
    weights = models.built("state-9mb.gguf", lambda path: model_builders.qwen35(models.full_model(), path, geometry))
    args = ["-t", "1", *FLAGS["turned"][0].split()]
    messages = []
    with Warmslot(tmp_path, {"model": weights, "slots": 1, "context": 1024, "args": args}) as warmslot:
        for turn in range(6):
            messages += [user(prose(turn, 100 if turn == 0 else 10)), {"role": "assistant", "content": "Yes"}]
            last = warmslot.chat(messages[:-1], logit_bias=[[" No", 100]])
        warmslot.chat([user("Another")])
        whole = warmslot.ok("/admin/status")["snapshots"]["memory"]["bytes"]
        asked = {"messages": [*messages, user("And?")], "logprobs": True, "top_logprobs": 8}
        answer = warmslot.chat(**asked)
        memory = warmslot.ok("/admin/status")["snapshots"]["memory"]
    with Bare(tmp_path, weights, "-c", 1024, "-np", 1, *args) as bare:
        cold = bare.chat(**asked)
    assert memory["written"] - memory["bytes"] > whole / 2
    assert reused(answer) >= last["usage"]["prompt_tokens"] - 8
    ours, theirs = (one["choices"][0]["logprobs"]["content"][0]["top_logprobs"] for one in (answer, cold))
    assert [top["logprob"] for top in ours] == pytest.approx([top["logprob"] for top in theirs], abs=0.01)
