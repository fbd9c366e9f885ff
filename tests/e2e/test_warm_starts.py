"""Which changes of a model's settings leave its conversations warm, with the answers of a cold server."""

import itertools

import pytest

from benchmarks.support import model_builders, models
from benchmarks.support.serving import Bare, Warmslot, wait_for
from benchmarks.support.talk import Conversation, evaluated, prose, reused
from tests.e2e.test_cold_answers import EXACT, SCORED, TOLERANCE, scores, slow

HARMLESS = {
    "sampling": "--temp 0.6 --top-k 7 --min-p 0.1 --repeat-penalty 1.1 --seed 3 --dry-multiplier 0.5 -l 100+1",
    "chat": """--chat-template-kwargs {"a":1} --reasoning-format none --reasoning-budget 9 --no-prefill-assistant""",
    "hardware": "-tb 2 --poll 0 -b 256 -ub 64 -ngl 0 --no-repack --no-kv-offload --no-op-offload --fit off --no-warmup",
    "cache": "--ctx-checkpoints 2 --cache-reuse 64 --context-shift --keep 8",
    "drafts": "--spec-type ngram-simple --spec-ngram-simple-size-n 4",
    "serving": "--metrics --no-perf --threads-http 8 --timeout 500",
}
ALL_HARMLESS = " ".join(HARMLESS.values()).split()


def settings(weights, *flags, **keys):
    return {"model": weights, "args": ["-t", "1", *EXACT, *flags]} | keys


def reconfigure(warmslot, model):
    warmslot.config["models"]["chat"] = model
    assert warmslot.reload()


def ask(warmslot, prompt, **fields):
    return warmslot.ok("/completion", {"prompt": prompt, "n_cache_reuse": 0, **SCORED, **fields})


def checked_reuse(warmslot, prompt):
    """How many tokens were reused, for an answer that is a cold one."""
    ours = ask(warmslot, prompt)
    cold = ask(warmslot, prompt, cache_prompt=False)
    assert reused(cold) == 0
    assert scores(ours) == pytest.approx(scores(cold), abs=TOLERANCE)
    return reused(ours)


def stories(warmslot):
    """Leaves a new story in a slot before each change, and checks it afterwards."""
    numbers = itertools.count()

    def is_warm_after(model):
        seed = next(numbers)
        ask(warmslot, prose(seed, 300))
        reconfigure(warmslot, model)
        return checked_reuse(warmslot, prose(seed, 320)) >= 300

    return is_warm_after


@pytest.mark.parametrize(
    "weights",
    [lambda: models.trained_model(2), slow(lambda: models.trained_sliding_model(2)), slow(models.hybrid_model)],
    ids=["plain", "sliding", "hybrid"],
)
def test_only_what_changes_the_state_makes_a_conversation_cold(tmp_path, weights):
    weights = weights()
    with Warmslot(tmp_path, settings(weights, context=1024)) as warmslot:
        is_warm_after = stories(warmslot)
        assert is_warm_after(settings(weights, *ALL_HARMLESS, slots=2, shared_context=2048))
        assert is_warm_after(settings(weights, slots=1, context=512))
        assert not is_warm_after(settings(weights, "--rope-freq-scale", "0.5", slots=1, context=512))
        assert "failed_restore" not in warmslot.status()["events"]


@pytest.mark.slow
def test_each_kind_of_harmless_flag_and_each_layout_by_itself(tmp_path):
    weights = models.trained_model(2)
    with Warmslot(tmp_path, settings(weights, slots=2, context=1024)) as warmslot:
        is_warm_after = stories(warmslot)
        for flags in HARMLESS.values():
            assert is_warm_after(settings(weights, *flags.split(), slots=2, context=1024)), flags
        assert is_warm_after(settings(weights, slots=2, context=16384))
        assert not is_warm_after(settings(weights, slots=3, context=1024))
        assert not is_warm_after(settings(weights, context=1024))
        assert "failed_restore" not in warmslot.status()["events"]


def test_a_context_counts_where_it_changes_rope_scaling_and_a_snapshot_that_does_not_fit_is_a_miss(tmp_path):
    weights = models.built("long-rope.gguf", lambda path: model_builders.long_rope(models.full_model(), path, 1024))
    with Warmslot(tmp_path, settings(weights, slots=1, context=1024)) as warmslot:
        is_warm_after = stories(warmslot)
        ask(warmslot, prose("long", 900))
        assert is_warm_after(settings(weights, slots=1, context=512))
        assert reused(ask(warmslot, prose("long", 400))) == 0
        ask(warmslot, prose("other", 400))
        assert checked_reuse(warmslot, prose("long", 420)) >= 400
        assert not is_warm_after(settings(weights, slots=1, context=2048))
        assert "failed_restore" not in warmslot.status()["events"]


@pytest.mark.parametrize(
    "weights", [lambda: models.trained_model(2), slow(models.hybrid_model)], ids=["plain", "hybrid"]
)
def test_after_another_kv_type_a_conversation_is_warmed_again_in_idle_time(tmp_path, weights):
    model = settings(weights(), slots=1, context=1024)
    with Warmslot(tmp_path, model) as warmslot:
        chat = Conversation("chat", opening=500)
        chat.ask(warmslot)
        ask(warmslot, prose("raw", 300))
        reconfigure(warmslot, model | {"args": ["-t", "1", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]})
        warmslot.ok("/tokenize", {"content": "Hello"})
        wait_for(lambda: warmslot.status()["events"].get("warmed") == 2, "the warming")
        assert reused(chat.ask(warmslot)) > 500
        assert checked_reuse(warmslot, prose("raw", 320)) >= 300


@pytest.mark.parametrize("message_tokens", [50, slow(150)])
def test_an_authors_note_in_a_raw_prompt_costs_a_sliding_window_no_more_than_on_a_bare_server(tmp_path, message_tokens):
    def tokens_on(server):
        total = 0
        for count in range(5, 17, 2):
            chat = [prose(number, message_tokens) for number in range(count)]
            prompt = "\n".join([prose("card", 600), *chat[:-4], f"[Note: {prose('note', 30)}]", *chat[-4:], "Bot:"])
            total += evaluated(ask(server, prompt, n_predict=4, logit_bias=[[" river", 100]]))
        return total

    weights, flags = models.sliding_window_model(), ["-t", "1", "-c", "8192"]
    with Bare(tmp_path, weights, *flags) as bare, Warmslot(tmp_path, {"model": weights, "args": flags}) as warmslot:
        assert tokens_on(warmslot) <= 1.05 * tokens_on(bare)
        assert "restore" not in warmslot.status()["events"]
