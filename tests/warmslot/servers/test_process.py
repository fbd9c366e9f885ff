import os
from collections import deque

import pytest

from warmslot.errors import SetupError
from warmslot.servers.binary import Binary
from warmslot.servers.metadata import read_metadata
from warmslot.servers.process import Command, Process

LOG = """\
0.00.1 I main: loading
0.00.2 W slot update_slots: id  0 | task 4 | old: ... my secret
error in my secret's second line
0.00.3 W slot update_slots: id  0 | task 4 |        1     520
0.00.4 E cudaMalloc failed: out of memory
"""


async def test_the_cause_of_an_exit_comes_from_the_log_which_keeps_no_prompt(tmp_path):
    log = deque()
    process = await Process.start(Command(["sh", "-c", 'printf %s "$0"; exit 3', LOG], os.environ, tmp_path), log)
    await process.ended
    assert process.cause == "llama-server exited with status 3:\n  cudaMalloc failed: out of memory"
    assert list(log) == ["I main: loading", "E cudaMalloc failed: out of memory"]


@pytest.mark.parametrize(("output", "cause"), [("--ctx-size --kv-unified", "too old"), ("hello", "does not answer")])
async def test_a_binary_that_will_not_do_is_refused(tmp_path, output, cause):
    path = tmp_path / "llama-server"
    path.write_text(f"#!/bin/sh\necho '{output}'\n")
    path.chmod(0o755)
    with pytest.raises(SetupError, match=cause):
        await Binary.probe(path, os.environ)


def test_a_cut_header_is_reported(tmp_path):
    (tmp_path / "cut.gguf").write_bytes(b"GGUF" + bytes(12) + b"\xff" * 20)
    with pytest.raises(SetupError, match="damaged"):
        read_metadata(tmp_path / "cut.gguf")
