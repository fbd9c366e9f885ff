import pytest

from tests.support.gguf_stubs import write_tree
from warmslot.platform.machine import Memory


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/", {"memory.max": 5000}, 5000),
        ("0::/a/b:c", {"a/memory.max": 4000, "a/b:c/memory.max": "max", "other/memory.max": 1}, 4000),
        ("5:cpu:/x\n4:memory:/docker/f00\n0::/", {"memory/memory.limit_in_bytes": 3000}, 3000),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 9223372036854771712}, None),
        ("", {}, None),
    ],
    ids=["container", "enclosing-slice", "version-1", "unlimited", "none"],
)
def test_the_least_limit_around_the_process_counts(tmp_path, groups, files, limit):
    limits = {f"sys/fs/cgroup/{name}": f"{value}\n".encode() for name, value in files.items()}
    memory = Memory.inspect(write_tree(tmp_path, {"proc/self/cgroup": groups.encode()} | limits))
    assert memory.limit == (limit or memory.physical)
