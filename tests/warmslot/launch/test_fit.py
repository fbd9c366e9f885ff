from pathlib import Path

import pytest

from warmslot.config.schema import GB, ModelConfig
from warmslot.launch.fit import fit
from warmslot.llamacpp.devices import Device
from warmslot.llamacpp.flags import UserFlags, number_of
from warmslot.platform.machine import Memory
from warmslot.provision.weights import Weights

CARD = Device("CUDA0", "A card", 8192, 8000)
MAC = Device("MTL0", "Apple M2", 5461, 5460)
SHAPE = {"block_count": 32, "attention.head_count_kv": 8, "attention.key_length": 128, "context_length": 131072}
"""A token takes 128 KB, so 8,192 take 1 GB."""


def fitted(limit=64, gpus=(), taken=0, size=5, shape=None, **keys):
    """The sizes are in GB, on a machine with 64."""
    config = ModelConfig(model="hf:a/b", **keys)
    metadata = {"general.architecture": "m"} | {f"m.{key}": value for key, value in (SHAPE | (shape or {})).items()}
    weights = Weights(Path("m.gguf"), None, [], size * GB, metadata, sees=False, encoder=None)
    return fit(config, weights, UserFlags.parse(config.args).passed, gpus, Memory(64 * GB, limit * GB), taken * GB)


@pytest.mark.parametrize(
    ("case", "floor", "wanted"),
    [
        ({}, 8192, 0),
        ({"min_context": 32768}, 32768, 0),
        ({"min_context": 32768, "shape": {"context_length": 2048}}, 2048, 0),
        ({"args": "-fitc 6144"}, 6144, 0),
        ({"args": "-c 0"}, 131072, 0),
        ({"min_context": 32768, "limit": 8}, 12288, 32768),
        ({"min_context": 32768, "limit": 16, "taken": 8}, 12288, 32768),
        ({"min_context": 32768, "limit": 8, "gpus": [CARD]}, 32768, 0),
        ({"min_context": 32768, "limit": 8, "gpus": [MAC]}, 12288, 32768),
        ({"min_context": 32768, "limit": 8, "args": "--rpc far:1"}, 32768, 0),
        ({"min_context": 32768, "limit": 8, "args": "-np 2"}, 6144, 32768),
        ({"min_context": 32768, "limit": 8, "size": 100}, 14336, 32768),
    ],
)
def test_the_floor_holds_as_far_as_memory_does(case, floor, wanted):
    found = fitted(**case)
    assert (number_of(found.flags, "--fit-ctx"), found.wanted, found.layout.total) == (floor, wanted, None)


@pytest.mark.parametrize(
    ("case", "gigabytes"),
    [({}, 16), ({"limit": 8}, 58), ({"taken": 8}, 24), ({"replicas": 2}, 40), ({"gpus": [CARD]}, 0)],
)
def test_on_a_cpu_the_servers_margin_leaves_it_only_its_share(case, gigabytes):
    assert number_of(fitted(**case).flags, "--fit-target") == 1024 * gigabytes


def test_a_replica_leaves_room_for_another_on_its_gpu():
    assert number_of(fitted(gpus=[CARD], replicas=2).flags, "--fit-target") == CARD.megabytes // 2 + 1024


@pytest.mark.parametrize(
    ("case", "total"),
    [
        ({"args": "--fit off"}, None),
        ({"args": "--fit off", "limit": 8}, 12288),
        ({"args": "-ngl 0", "limit": 16}, 57344),
        ({"args": "-nkvo", "limit": 16, "gpus": [CARD]}, 57344),
        ({"context": 32768, "limit": 8}, 32768),
        ({"context": 131072, "limit": 8}, 12288),
        ({"context": 131072, "limit": 8, "shape": {"attention.sliding_window": 512}}, 131072),
    ],
)
def test_a_context_that_the_server_would_not_cut_is_cut_where_it_cannot_fit(case, total):
    assert fitted(**case).layout.total == total
