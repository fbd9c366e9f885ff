"""A home folder that commit 814a365 wrote on the fake server, with two slots of 2,048 tokens.

The key `ann` made two chained responses, and a plugin `notes` stored a value. Snapshots are filed by the content of the
model and the binary, so `write_programs` gives those the bytes that they had, and no stored file is changed.
"""

import shutil
from pathlib import Path

from benchmarks.support import fake_server
from tests.support import gguf_stubs

HOME = Path(__file__).with_name("home_814a365")
STATE = HOME / "state"
LAST_RESPONSE = "resp_6fe127731e0d235f"


def copy_home(folder):
    """Returns the model and the binary."""
    shutil.copytree(HOME, folder, dirs_exist_ok=True)
    return write_programs(folder)


def write_programs(folder):
    model = folder / "chat.gguf"
    model.write_bytes(gguf_stubs.stub(context_length=8192, block_count=1))
    binary = folder / "llama-server"
    binary.write_text(f'#!/bin/sh\nexec "${{0%/*}}/{fake_server.program(folder).name}" "$@"\n')
    binary.chmod(0o700)
    return model, binary
