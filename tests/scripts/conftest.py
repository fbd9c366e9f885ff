import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

BASICS = "bash sh cat chmod cp dirname getconf grep mkdir mktemp mv paste rm sort tr uname"


class Machine:
    """A pretend machine: an empty home, and a PATH that holds only what a test puts there."""

    def __init__(self, folder):
        self.folder = folder
        self.bin = folder / "path"
        self.bin.mkdir()
        self.env = {"PATH": str(self.bin), "HOME": str(folder / "my home")}
        self.install(*BASICS.split())

    def install(self, *names):
        search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        for name in names:
            found = shutil.which(name, path=search)
            assert found, f"these tests need {name}"
            (self.bin / name).symlink_to(found)

    def fake(self, name, script):
        program = self.bin / name
        program.parent.mkdir(parents=True, exist_ok=True)
        program.unlink(missing_ok=True)
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        return program

    def run(self, *command):
        return subprocess.run(command, cwd=self.folder, env=self.env, capture_output=True, text=True)


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)
