"""Starts that are slow, and starts that hang."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

from warmslot.errors import SetupError
from warmslot.llamacpp.process import Command
from warmslot.llamacpp.supervisor import Server

# As a load onto a GPU without mmap: it is silent, computes little, and its memory does not grow.
LOADING = """
import sys, time
buffer = bytearray(int(sys.argv[1]))
with open("/dev/zero", "rb", buffering=0) as file:
    for _ in range(40):
        file.readinto(buffer)
        time.sleep(0.05)
sys.exit(7)
"""


@pytest.mark.parametrize(("piece", "ending"), [(2**20, "exited with status 7"), (1, "has made no progress")])
async def test_a_start_that_only_reads_is_no_hang(piece, ending):
    with tempfile.TemporaryDirectory() as folder:
        command = Command([sys.executable, "-IS", "-c", LOADING, str(piece)], os.environ, Path(folder))
        with pytest.raises(SetupError, match=ending):
            await Server("m", command, Path(folder), hang_seconds=0.6).start()
