"""A few seeds. `python -m tests.long.seeds` runs 10,000."""

import re

import pytest

from tests.simulation import past_bugs
from tests.simulation.faults import DISRUPTIVE, HARMLESS
from tests.simulation.fleet import FLEET_FAULTS, STORE_FAULTS, Fleet
from tests.simulation.world import World

FEWEST_SEEDS, MOST_SEEDS = 20, 300
EVENTS = (
    "save",
    "restore",
    "early_save",
    "early_restore",
    "resume_point",
    "idle_slice",
    "retry",
    "pause",
    "background pauses",
    "clients that left",
    "forgotten requests",
    "forgotten snapshots",
)


def test_every_invariant_holds():
    unseen = {*DISRUPTIVE, *HARMLESS, *EVENTS}
    for seed in range(MOST_SEEDS):
        world = World(seed).run()
        assert not world.failure, f"`python -m tests.simulation {seed}` shows the run"
        unseen -= set(+world.counts)
        if not unseen and seed >= FEWEST_SEEDS:
            break
    assert not unseen


def test_every_invariant_holds_on_machines_that_share_a_faulty_store():
    unseen = {"fetch", "upload", "collected objects", *(f"fleet: {kind}" for kind in (*STORE_FAULTS, *FLEET_FAULTS))}
    for seed in range(MOST_SEEDS):
        fleet = Fleet(seed).run()
        assert not fleet.failure, f"`python -m tests.simulation {seed} fleet` shows the run"
        unseen -= set(+fleet.counts)
        if not unseen and seed >= FEWEST_SEEDS / 2:
            break
    assert not unseen


def test_a_seed_replays_the_run_of_a_fleet():
    assert Fleet(0).run().trace == Fleet(0).run().trace != []


@pytest.mark.parametrize("seed", range(2))
def test_a_seed_replays_its_run(seed):
    assert World(seed).run().trace == World(seed).run().trace != []


def first_failure(bug, **faults):
    """Any change to Warmslot changes what a seed does, so none is named. `faults` make the search short."""

    def run(seed):
        world = World(seed)
        vars(world.faults).update(faults)
        return world.run().failure

    for seed in range(MOST_SEEDS):
        if World(seed).scenario.capabilities.snapshots:
            with bug():
                failure = run(seed)
            if failure and not run(seed):
                return failure
    return None


def test_it_finds_a_lease_that_outlives_its_server():
    faults = {"kinds": ["kill"], "may_fail_requests": True, "slow_share": 0.9, "moments": ["slow thread"]}
    assert re.search("busy slot|what we believe", first_failure(past_bugs.lease_follows_its_server, **faults))


def test_it_finds_a_reservation_that_is_not_aborted():
    failure = first_failure(past_bugs.reservation_is_kept)
    assert "does not end" in failure or "reservation" in failure


def test_it_finds_blocks_that_are_not_collected():
    assert "stray file" in first_failure(past_bugs.blocks_are_kept)
