from unittest import mock

import pytest

from tests.simulation.store_faults import MODES, Life
from warmslot.cache.folder import SnapshotFolder

STEP = 37
"""`python -m tests.long.stores` tries every operation."""


def try_operations(mode):
    for nth in range(1 + MODES.index(mode), len(Life().run().operations) + 1, STEP):
        assert len(Life(nth, mode).run().operations) >= nth


def test_with_no_fault_what_fits_survives():
    life = Life().run()
    assert life.survivors == ["a, and more", "b", "kept", "old", "too much"]
    assert {"open", "read", "write", "replace", "unlink", "symlink", "mkdir", "stat"} <= set(life.operations)


@pytest.mark.parametrize("mode", MODES)
def test_after_a_fault_at_a_file_operation_a_snapshot_is_right_or_absent_and_no_file_is_stray(mode):
    try_operations(mode)


def test_it_finds_a_store_that_leaves_its_leftovers():
    with mock.patch.object(SnapshotFolder, "keep_only"), pytest.raises(AssertionError, match="stray"):
        try_operations("die")
