"""A job's process ends with its parent, and neither an interruption nor a rival spoils a download."""

import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

from benchmarks.support.serving import wait_for
from warmslot.config.reference import HubReference
from warmslot.provision import downloads, fetch_model

WEIGHTS = b"GGUF" + bytes(100_000)
# As in the proxy, the fetch runs in a daemon thread.
PARENT = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs inherit it ignored.
import logging, threading, warmslot.provision
logging.basicConfig(level="INFO")
fetch = threading.Thread(target=lambda: print(warmslot.provision.fetch_model("hf:org/m").model), daemon=True)
fetch.start()
fetch.join()
"""


@pytest.fixture
def start_parent(hub):
    hub.repos["org/m"] = {"m.gguf": WEIGHTS}
    hub.stall = "m.gguf"
    with ExitStack() as stack:

        def start():
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            parent = stack.enter_context(subprocess.Popen([sys.executable, "-c", PARENT], **pipes))
            stack.callback(parent.kill)
            assert hub.stalled.wait(60)
            return parent

        yield start


def wait_until_gone(process):
    with suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.02)


@pytest.mark.timeout(90)
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_download_ends_with_its_parent_and_the_next_run_fetches_only_the_rest(start_parent, hub, tmp_path, ending):
    hub.share = 0.9
    arrived = int(0.9 * len(WEIGHTS))
    parent = start_parent()
    [child] = psutil.Process(parent.pid).children()
    wait_for(lambda: next(tmp_path.rglob("blobs/*.partial")).stat().st_size == arrived, "nine tenths")
    parent.send_signal(ending)
    wait_until_gone(child)

    assert not [file for pattern in ("*.gguf", "model-*.json") for file in tmp_path.rglob(pattern)]
    hub.resume.set()
    assert fetch_model("hf:org/m").model.read_bytes() == WEIGHTS
    assert hub.starts == [0, arrived]


def test_a_killed_download_is_reported_and_not_taken_for_finished(start_parent, hub, tmp_path):
    parent = start_parent()
    [child] = psutil.Process(parent.pid).children()
    child.kill()

    assert "Error: The download process was killed" in parent.communicate()[1]
    downloads.remove(HubReference("org/m"))
    assert not list(tmp_path.rglob("blobs/*"))
    hub.resume.set()
    assert fetch_model("hf:org/m").model.read_bytes() == WEIGHTS


def test_two_processes_share_one_download(start_parent, hub):
    first, second = start_parent(), start_parent()
    assert any("Waiting for another process" in line for line in second.stderr)
    hub.resume.set()

    assert first.communicate()[0] == second.communicate()[0] != ""
    assert hub.downloads == ["m.gguf"]
