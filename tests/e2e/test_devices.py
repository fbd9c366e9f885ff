"""A short suite on the GPU code path, through Vulkan's software device, and on a model split over RPC."""

import contextlib
import re
import socket
import subprocess

import pytest

from benchmarks.support import debian, models, programs
from benchmarks.support.forcing import scripted_file
from benchmarks.support.serving import Warmslot, free_port, wait_for
from benchmarks.support.talk import Conversation, reused, user

PLAIN = {"grammar": 'root ::= "a"'}


def small(folder, *args):
    """The software device compiles a shader for each kind of operation, which takes seconds. The puppet needs few."""
    return {
        "model": scripted_file(folder, "steady"),
        "slots": 1,
        "context": 512,
        "args": ["-t", 1, "--no-warmup", *args],
    }


def are_warm(rivals, warmslot):
    return all(reused(one.ask(warmslot, 3, **PLAIN)) > 100 for one in rivals)


def keeps_conversations_through_evictions_and_a_restart(start):
    rivals = [Conversation(name, 20) for name in "ab"]
    with start() as warmslot:
        assert (warmslot.status()["lost"], warmslot.status()["snapshots"]) == ({}, "full")
        for conversation in rivals:
            conversation.ask(warmslot, **PLAIN)
        assert are_warm(rivals, warmslot)
    with start() as warmslot:
        assert are_warm(rivals, warmslot)
        assert (warmslot.status()["restarts"], warmslot.status()["events"]["restore"]) == (0, 2)


@pytest.mark.slow
def test_vulkan(tmp_path):
    binary = programs.prepared("debian-llama.cpp-vulkan", debian.unpack_vulkan) / "llama-server"
    keeps_conversations_through_evictions_and_a_restart(
        lambda: Warmslot(tmp_path, small(tmp_path, "-ngl", 9), llama_server=binary)
    )
    with Warmslot(tmp_path, small(tmp_path, "-ngl", 1), llama_server=binary) as warmslot:
        assert "Only 1 of 2 layers are on the GPU" in warmslot.log


@pytest.fixture
def rpc(tmp_path):
    """Its address, and a function that starts it, or kills and starts it again."""
    folder, port, processes = models.current_server().parent, free_port(), []

    def is_listening():
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True
        return False

    def stop():
        while processes:
            processes[-1].kill()
            processes.pop().wait()

    def start():
        stop()
        command = [next(folder.glob("*rpc-server")), "--host", "127.0.0.1", "--port", str(port), "--threads", "1"]
        processes.append(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
        wait_for(is_listening, "the RPC server")

    start()
    yield f"127.0.0.1:{port}", start
    stop()


def test_rpc(tmp_path, rpc):
    address, restart = rpc

    def start():
        return Warmslot(tmp_path, small(tmp_path, "--rpc", address, "-ngl", 9), llama_server=models.current_server())

    keeps_conversations_through_evictions_and_a_restart(start)
    with start() as warmslot:
        assert "RPC0" in str(warmslot.ok("/admin/logs"))
        restart()
        assert warmslot.chat([user("Still there?")], **PLAIN)["choices"]
        assert warmslot.status()["restarts"] == 1


@pytest.mark.slow
def test_every_layer_fits_at_the_context_that_is_named(tmp_path, rpc):
    """Unlike the software device's, an RPC server's free memory is the same whatever else runs."""
    address, _ = rpc
    binary = models.current_server()
    listing = subprocess.run([binary, "--rpc", address, "--list-devices"], capture_output=True, text=True).stdout
    margin = int(re.search(r"RPC0.* (\d+) MiB free", listing)[1]) - 200
    model = {"model": models.large_kv_model(), "args": ["-t", 1, "--rpc", address, "--fit-target", margin]}
    with Warmslot(tmp_path, model, llama_server=binary) as warmslot:
        assert warmslot.status()["context"] == 8192
        named = re.search(r"Only \d of 9 layers .* with a context of ([\d,]+) tokens", warmslot.log)
    context = int(named[1].replace(",", ""))
    for tokens, all_fit in ((context, True), (context + 1024, False)):
        with Warmslot(tmp_path, model | {"context": tokens}, llama_server=binary) as warmslot:
            assert ("9 of 9 layers" in warmslot.log) == all_fit
