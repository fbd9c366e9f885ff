"""The simulation, with many more seeds than the tests have time for."""

import gc
import math
import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from typing import Annotated

import typer

from benchmarks.tables import markdown
from tests.simulation.fleet import Fleet
from tests.simulation.past_bugs import PAST_BUGS
from tests.simulation.world import World

FLEET_SHARE = 0.1
"""Of the seeds: how many are also run on several machines that share a store."""
BUG_SHARE = 0.03
"""Of the seeds: how many are run again with each bug put back."""


def main(
    first: int = 0,
    count: Annotated[int, typer.Option(min=1)] = 10_000,
    processes: Annotated[int, typer.Option(min=1)] = os.cpu_count() or 1,
):
    """Run seeds, print each one that fails as it does, and show that bugs which are put back are found."""
    seeds = range(first, first + count)
    # Without the freeze, each collection goes through all that has been imported.
    with ProcessPoolExecutor(processes, initializer=gc.freeze) as pool:
        failed = _run_seeds(pool, seeds, World)
        failed += _run_seeds(pool, seeds[: math.ceil(FLEET_SHARE * count)], Fleet)
        _find_past_bugs(pool, seeds[: round(BUG_SHARE * count)])
    sys.exit(bool(failed))


def _run_seeds(pool, seeds, kind):
    events = Counter()
    failed = 0
    cpu_seconds = 0
    runs = pool.map(_run, [kind] * len(seeds), seeds, chunksize=10)
    for seed, (failure, counts, seconds) in zip(seeds, runs, strict=True):
        events += counts
        cpu_seconds += seconds
        if failure:
            failed += 1
            print(f"{kind.__name__}, seed {seed}: {failure}", flush=True)
    milliseconds = 1000 * cpu_seconds / len(seeds)
    print(f"Seeds {seeds[0]} to {seeds[-1]}: {failed} failed. A run took {milliseconds:.0f} ms of CPU.\n")
    print(markdown(["Event", "Count"], sorted(events.items())), end="\n\n", flush=True)
    return failed


def _find_past_bugs(pool, seeds):
    rows = [[bug.__doc__, sum(pool.map(_fails_with, [bug] * len(seeds), seeds))] for bug in PAST_BUGS]
    print(markdown(["Bug that is put back", f"Runs that fail, of {len(seeds)}"], rows))


def _run(kind, seed):
    started = time.process_time()
    world = kind(seed).run()
    return world.failure, world.counts, time.process_time() - started


def _fails_with(bug, seed):
    with bug():
        return bool(World(seed).run().failure)


if __name__ == "__main__":
    typer.run(main)
