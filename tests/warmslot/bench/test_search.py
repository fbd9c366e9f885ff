from warmslot.bench.search import candidates, search
from warmslot.bench.tuning import untuned

OPTIONS = {"--threads": ["2", "4"], "--flash-attn": ["on", "off"]}


async def test_gains_add_up_and_a_setting_that_fails_is_passed_over():
    async def measure(choice):
        if choice.get("--flash-attn") == "on":
            return None
        return 8 / int(choice.get("--threads", 2)) - (choice.get("--flash-attn") == "off")

    verdict = await search(OPTIONS, measure)
    assert (verdict.choice, verdict.default_seconds, verdict.seconds) == (
        {"--threads": "4", "--flash-attn": "off"},
        4,
        1,
    )


async def test_a_lucky_run_is_not_believed():
    times = iter([1, 0.5, 1, 1, 1, 1, 0.99])

    async def measure(_):
        return next(times)

    assert (await search(OPTIONS, measure)).choice == {}


def test_sizes_that_behave_alike_are_tried_once():
    options = candidates(200, cores=4, logical_cores=8)
    assert (options["--threads"], options["--ubatch-size"], options["--batch-size"]) == (
        ["2", "3", "4", "8"],
        ["64", "128"],
        [],
    )
    assert candidates(3000, 1, 1)["--batch-size"] == ["256", "512", "4096"]


def test_other_flags_stay():
    assert untuned(["-t", "3", "-fa", "--mlock", "-ub", "64", "-ngl", "9", "--flash-attn", "on"]) == [
        "--mlock",
        "-ngl",
        "9",
    ]
