"""What differs by operating system."""

import subprocess
import sys

import pytest

from warmslot.platform import processes

ON_WINDOWS = """
import sys, types
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "readline", "resource", "termios", "uvloop"]))
from warmslot import platform
from {module} import {entry} as start
platform.os = types.SimpleNamespace(name="nt")
start()
"""


@pytest.mark.parametrize(("module", "entry"), [("warmslot.cli", "app"), ("warmslot.cli.drop_in", "main")])
def test_a_system_without_posix_modules_gets_a_sentence(module, entry):
    # These two libraries need such modules on Linux, and have other code for Windows.
    program = "import filelock, psutil" + ON_WINDOWS.format(module=module, entry=entry)
    outcome = subprocess.run([sys.executable, "-c", program, "check"], capture_output=True, text=True)
    assert (outcome.returncode, outcome.stderr) == (1, "Warmslot runs on Linux and macOS. On Windows, run it in WSL.\n")


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the limit.")
@pytest.mark.parametrize(("megabytes", "status"), [(10, 0), (200, 1)])
def test_a_child_cannot_take_more_than_its_memory_limit(megabytes, status):
    with processes.start_python("-c", "bytearray(int(input()) << 20)") as child:
        processes.limit_memory(child.pid, 100 << 20)
        child.communicate(b"%d\n" % megabytes)
    assert child.returncode == status
