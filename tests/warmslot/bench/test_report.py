import pytest
from rich.console import Console

from warmslot.bench.cases import DRAFTING
from warmslot.bench.comparison import Comparison
from warmslot.bench.fitting import Speeds, free_memory
from warmslot.bench.lineup import Entry
from warmslot.bench.report import as_json, as_text
from warmslot.bench.stage import Run, Sizes, Timing
from warmslot.bench.tuning import DraftingVerdict
from warmslot.llamacpp.devices import Device

GB = 1024**3


def entry(name, seconds, *, ours=False, flags=""):
    run = Run([Timing(one, one, 0) for one in seconds], sum(seconds))
    return Entry(name, ours, flags, [run])


def comparison(*entries):
    speeds = Speeds(build="b1", device="CPU", start_seconds=1, prefill_rate=1, decode_rate=1)
    sizes = Sizes(tokens=500, long_reply_tokens=32, pause_seconds=1, chars_per_token=4)
    return Comparison(model="[bold]m", speeds=speeds, sizes=sizes, entries=list(entries), rounds=1, seconds=9)


def text(result):
    console = Console(width=200)
    with console.capture() as captured:
        console.print(*as_text(result), sep="\n")
    return captured.get()


def test_warmslot_is_held_against_the_best_setting_and_a_loss_is_named():
    result = comparison(
        entry("agents", [2, 2], ours=True),
        entry("agents", [4, 4]),
        entry("agents", [1, 1], flags="-sps 0"),
        entry("restart", [1], ours=True),
        entry("restart", [10]),
    )
    assert [row.get("first_token_ratio") for row in as_json(result)["results"]] == [2, None, None, 0.1, None]
    assert "Warmslot was slower in: agents on one system prompt." in text(result)
    assert "[bold]m on CPU" in text(result)


def test_a_failed_row_shows_its_cause_and_gives_no_ratio():
    result = comparison(entry("chat", [1], ours=True), Entry("chat", is_warmslot=False, failure="out of memory"))
    assert "first_token_ratio" not in as_json(result)["results"][0]
    assert "out of memory" in text(result)


@pytest.mark.parametrize(("drafted", "is_advised"), [([1, 2], True), ([1, 4.1], False), ([1.99, 3.99], False)])
def test_drafting_is_advised_only_beyond_the_noise(drafted, is_advised):
    result = comparison(entry("edit", [2, 4], ours=True), entry("edit", drafted, ours=True, flags=DRAFTING))
    assert bool(as_json(result)["suggested_args"]) == is_advised
    assert (f"args: {DRAFTING}" in text(result)) == is_advised


@pytest.mark.parametrize(
    ("edit", "story", "is_named", "is_set"),
    [([1, 2], [2, 4], True, True), ([1, 2], [3, 5], True, False), ([1, 4.1], [2, 4], False, False)],
)
def test_tuning_sets_drafting_only_if_it_gains_and_loses_nowhere(edit, story, is_named, is_set):
    entries = [entry(name, [2, 4], ours=True) for name in ("edit", "story")]
    entries += [entry("edit", edit, ours=True, flags=DRAFTING), entry("story", story, ours=True, flags=DRAFTING)]
    verdict = DraftingVerdict.of(entries)
    assert (DRAFTING in verdict.remarks[0]) == is_named
    assert list(verdict.args) == DRAFTING.split() * is_set
    assert any("Prose is 0.75 times" in remark for remark in verdict.remarks) == (is_named and not is_set)


def test_a_model_that_fits_an_empty_gpu_has_only_its_free_memory():
    busy = [Device("CUDA0", "A card", megabytes=24 * 1024, free_megabytes=1024)]
    assert free_memory(8 * GB, busy) == (GB, "the GPU")
    assert free_memory(40 * GB, busy)[0] > GB
