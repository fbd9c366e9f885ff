import pytest

from warmslot.config.schema import ModelConfig
from warmslot.llamacpp.flags import UserFlags
from warmslot.llamacpp.layout import Layout


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, Layout(4, True, None)),
        ({"slots": 8}, Layout(8, True, None)),
        ({"context": 1000}, Layout(4, True, 1000)),
        ({"slots": 2, "context": 1000}, Layout(2, False, 2000)),
        ({"slots": 2, "context": 1000, "shared_context": 1500}, Layout(2, True, 1500)),
        ({"args": "-c 1000"}, Layout(4, True, 1000)),
        ({"args": "-c 0 -np -1"}, Layout(4, True, None)),
        ({"args": "--ctx_size=1000 --parallel 2"}, Layout(2, False, 1000)),
        ({"args": ["-c 1000", "-np 2", "-kvu"]}, Layout(2, True, 1000)),
        ({"args": "-np 2", "context": 1000}, Layout(2, False, 2000)),
    ],
)
def test_keys_and_flags_mean_what_they_say(keys, expected):
    config = ModelConfig(model="hf:a/b", **keys)
    flags = UserFlags.parse(config.args)
    assert (config.layout, flags.passed) == (expected, [])


@pytest.mark.parametrize(("args", "capacity"), [("", 4096), ("-np 2 -kvu", 2048), ("-c 3000", 3000)])
def test_a_cap_for_each_slot_sizes_the_kv_cache_unless_the_context_does(args, capacity):
    config = ModelConfig(model="hf:a/b", args=f"--kv-unified-per-slot 1024 {args}")
    assert config.layout.capacity == capacity


@pytest.mark.parametrize("args", [["-c"], ["-np", "two"], ["-n=x"]])
def test_a_flag_that_cannot_be_honoured_is_named(args):
    with pytest.raises(ValueError, match=f"^{args[0].split('=')[0]} "):
        UserFlags.parse(args)
