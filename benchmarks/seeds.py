"""The deterministic simulation, with many more seeds than the tests have time for."""

import gc
import time
from collections import Counter

from benchmarks.tables import markdown
from tests.simulation.past_bugs import PAST_BUGS
from tests.simulation.store_faults import MODES, Life
from tests.simulation.world import World

SEEDS = 10_000
BUG_SHARE = 0.03
"""Of the seeds: how many are run again with each bug put back."""
MOST_SHOWN = 20


def report(seed: int, count: int = SEEDS) -> str:
    gc.freeze()  # Otherwise collections go through all that has been imported.
    seeds = range((seed - 1) * count, seed * count)
    return "\n\n".join([_runs(seeds), _past_bugs(seeds[: round(BUG_SHARE * count)]), _store(seed)])


def _runs(seeds: range) -> str:
    counts: Counter[str] = Counter()
    failures: dict[int, str] = {}
    started = time.process_time()
    for seed in seeds:
        world = World(seed).run()
        counts += world.counts
        failures |= {seed: world.failure} if world.failure else {}
    milliseconds = 1000 * (time.process_time() - started) / len(seeds)
    return "\n\n".join(
        [
            f"Seeds {seeds[0]} to {seeds[-1]}: {len(failures)} failed. A run took {milliseconds:.0f} ms of CPU.",
            *[f"- Seed {seed}: {failure}" for seed, failure in failures.items()][:MOST_SHOWN],
            markdown(["Event", "Count"], [[name, f"{count:,}"] for name, count in sorted(counts.items())]),
        ]
    )


def _past_bugs(seeds: range) -> str:
    rows = []
    for bug in PAST_BUGS:
        with bug():
            rows.append([bug.__doc__, sum(bool(World(seed).run().failure) for seed in seeds)])
    return markdown(["Bug that is put back", f"Runs that fail, of {len(seeds)}"], rows)


def _store(seed: int) -> str:
    """A case that goes wrong raises."""
    operations = len(Life(seed=seed).run().operations)
    for mode in MODES:
        for nth in range(1, operations + 1):
            Life(nth, mode, seed).run()
    return (
        f"The snapshot store: each of {operations} file operations failed once, for good, and by death. All was well."
    )
