"""A cached answer is a cold answer: Warmslot beside a bare server that reuses nothing, on trained weights."""

import contextlib
import os
import random
import shutil

import pytest

from benchmarks.support import model_builders, models
from benchmarks.support.serving import Bare, Warmslot
from benchmarks.support.talk import ENDLESS, prose, reused

CONTEXT = 1024
FEW_LAYERS = 2
EXACT = ["-fa", "off", "-ctk", "f16", "-ctv", "f16"]
"""With these flags a token's scores do not depend on its batch, so any difference is a wrong state."""
TOLERANCE = 0.01
SCORED = {"n_predict": 1, "n_probs": 8, "temperature": 0}
WORDS = {name: value for name, value in ENDLESS.items() if name != "max_tokens"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def scores(answer):
    return [top["logprob"] for top in answer["completion_probabilities"][0]["top_logprobs"]]


class Pair:
    """Warmslot, and a cold server with the same weights and flags."""

    def __init__(self, folder, weights, flags, slots=1, **model):
        self._folder = folder
        self._flags = ["-t", "1", *flags]
        self._model = {"model": weights, "slots": slots, "context": CONTEXT, "args": self._flags} | model
        self._stack = contextlib.ExitStack()
        self.cached = self.total = 0

    def __enter__(self):
        self.start_cold()
        self.warmslot = self._stack.enter_context(Warmslot(self._folder, self._model))
        return self

    def __exit__(self, *_):
        self._stack.close()

    def start_cold(self):
        flags = ["-c", CONTEXT, "-np", 1, "--cache-ram", 0, *self._flags]
        self.cold = self._stack.enter_context(Bare(self._folder, self._model["model"], *flags))

    def restart(self):
        self.warmslot.stop()
        self.warmslot = self._stack.enter_context(Warmslot(self._folder, self._model))

    def send(self, prompt, **fields):
        return self.warmslot.ok("/completion", {"prompt": prompt, **SCORED, **fields})

    def check(self, prompt, **fields):
        """Returns how many tokens were reused."""
        ours = self.send(prompt, **fields)
        cold = self.cold.ok("/completion", {"prompt": prompt, **SCORED, "cache_prompt": False})
        assert scores(ours) == pytest.approx(scores(cold), abs=TOLERANCE)
        self.cached += reused(ours)
        self.total += cold["tokens_evaluated"]
        return reused(ours)


def test_a_full_window_cache_is_never_rewound_into_state_that_it_has_lost(tmp_path):
    shared = {"slots": 2, "shared_context": 4 * CONTEXT}
    with Pair(tmp_path, models.trained_sliding_model(FEW_LAYERS), [*EXACT, "--swa-full"], **shared) as pair:
        assert pair.warmslot.status()["snapshots"] == "checkpoints"
        pair.send(prose("first", 700))
        pair.send(prose("second", 700))
        # In a full window cache, this turn would take the cells that have left the second slot's window.
        pair.send(f"{prose('first', 650)} {prose('edit', 300)}")
        pair.check(f"{prose('second', 270)} {prose('edit', 3)}")

        pair.send(prose("restored", 400))
        pair.restart()
        assert pair.check(prose("restored", 420)) >= 400
        pair.check(f"{prose('restored', 308)} {prose('edit', 3)}")


@pytest.mark.parametrize(("flags", "shifting", "plain"), [([], 16, None), slow(["--cache-reuse", "16"], None, 0)])
def test_moved_tokens_serve_only_requests_that_let_tokens_move(tmp_path, flags, shifting, plain):
    shifting, plain = ({} if run is None else {"n_cache_reuse": run} for run in (shifting, plain))

    def close_a_gap(seed):
        head, gap, rest = (prose(f"{seed} {part}", 80) for part in range(3))
        pair.send(f"{head} {gap} {rest}", **plain)
        assert reused(pair.send(f"{head} {rest} and", **shifting)) > 150
        return f"{head} {rest} and so"

    with Pair(tmp_path, models.trained_model(FEW_LAYERS), [*EXACT, *flags]) as pair:
        pair.check(close_a_gap("live"), **plain)
        saved = close_a_gap("saved")
        pair.restart()
        pair.check(saved, **plain)
        assert pair.check(f"{saved} on", **plain) > 150


def test_a_slot_whose_context_was_shifted_serves_nobody(tmp_path):
    with Pair(tmp_path, models.trained_model(FEW_LAYERS), [*EXACT, "--context-shift"]) as pair:
        for number, is_left in enumerate((False, True)):
            words = prose(number, CONTEXT - 10).split()
            body = {"prompt": " ".join(words), "n_keep": 50, "n_discard": 400, "n_predict": 20, **WORDS}
            if is_left:
                events = pair.warmslot.events("/completion", body | {"n_predict": 5000})
                next(event for event in events if event.get("tokens_predicted", 0) > 20)
                events.close()
            else:
                assert pair.warmslot.ok("/completion", body)["truncated"]
            pair.check(" ".join(words[:50] + words[450:600]))


def overwrite(source, target):
    """In place, and with the date put back."""
    before = target.stat()
    with target.open("r+b") as file:
        file.write(source.read_bytes())
    os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))


def rename(source, target):
    shutil.copy2(source, target.with_suffix(".new")).replace(target)


@pytest.mark.parametrize(("changed", "put"), [("model", overwrite), slow("adapter", overwrite), slow("model", rename)])
def test_a_file_that_changes_under_a_server_leaves_no_state_for_the_old_one(tmp_path, changed, put):
    live = {"model": tmp_path / "live.gguf", "adapter": model_builders.adapter(tmp_path / "adapter.gguf", 0)}
    shutil.copy(models.trained_model(FEW_LAYERS), live["model"])
    old, new = shutil.copy(live[changed], tmp_path / "old"), tmp_path / "new"
    if changed == "model":
        model_builders.altered(old, new)
    else:
        model_builders.adapter(new, 1)
    story = prose("story", 200)
    with Pair(tmp_path, live["model"], [*EXACT, "--lora", str(live["adapter"])]) as pair:
        before = scores(pair.send(story))
        put(new, live[changed])
        pair.start_cold()
        pair.check(story)
        assert scores(pair.send(story)) != pytest.approx(before, abs=TOLERANCE)
        pair.send(prose("other", 200))
        put(old, live[changed])
        pair.restart()
        assert scores(pair.send(story)) == pytest.approx(before, abs=TOLERANCE)


KV_TYPES = ["f32", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]
FLAGS = {
    "f16": EXACT,
    "full window": [*EXACT, "--swa-full"],
    "shifts": [*EXACT, "--swa-full", "--context-shift", "--cache-reuse", "16"],
    **{kind: ["-fa", "off" if "f" in kind else "on", "-ctk", kind, "-ctv", kind] for kind in KV_TYPES},
}
GRID = [
    pytest.param(models.trained_sliding_model, FEW_LAYERS, "q8_0"),
    *(slow(weights, 3, name) for weights in (models.trained_model, models.trained_sliding_model) for name in FLAGS),
]


@pytest.mark.parametrize(("weights", "layers", "flags"), GRID)
def test_any_order_of_turns_edits_shifts_evictions_and_restarts_gives_cold_scores(tmp_path, weights, layers, flags):
    draw = random.Random(flags)
    texts = [prose(f"{flags} {number}", 200).split() for number in range(3)]
    with Pair(tmp_path, weights(layers), FLAGS[flags], slots=2) as pair:
        for step in range(14):
            if step == 7:
                pair.restart()
            words = draw.choice(texts)
            move = draw.choice(("go on", "go on", "edit", "shift"))
            if move == "edit":
                del words[-draw.choice((2, 20, len(words) // 3)) :]
            elif move == "shift":
                del words[30:60]
                pair.send(" ".join(words), n_cache_reuse=16)
            words += prose(draw.random(), draw.randrange(3, 70)).split()
            pair.check(" ".join(words), n_cache_reuse=0)
        assert pair.warmslot.status()["events"].get("restore")
    assert pair.cached > 0.25 * pair.total
