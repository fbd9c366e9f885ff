"""`warmslot-server` in the place of llama-server."""

import contextlib
import os
import subprocess
import sys

from benchmarks.support import models
from benchmarks.support.serving import Endpoint, free_port
from benchmarks.support.talk import Conversation

COMMAND = [sys.executable, "-m", "warmslot.cli.drop_in"]


def test_two_run_at_once_and_each_keeps_its_conversations(tmp_path):
    env = {
        "WARMSLOT_HOME": str(tmp_path),
        "WARMSLOT_LLAMA_SERVER": str(models.llama_server()),
        "LLAMA_ARG_THREADS": "1",
    }
    flags = ["-m", models.one_layer_model(), "-c", "2048", "-np", "1", "--api-key", "k", "-a", "chat", "-cram", "64"]
    conversations = {free_port(): Conversation(name) for name in "ab"}

    @contextlib.contextmanager
    def running(ports):
        with contextlib.ExitStack() as stack:
            commands = {port: [*COMMAND, *flags, "--port", str(port)] for port in ports}
            servers = [Endpoint(line, port, tmp_path / f"{port}.log", env, "k") for port, line in commands.items()]
            for server in servers:
                stack.callback(server.stop)
            yield [stack.enter_context(server) for server in servers]

    with running(conversations) as servers:
        for server in servers:
            assert conversations[server.port].ask(server)["model"] == "chat"
            assert server.call("/v1/models", headers={"Authorization": "Bearer wrong"})[0] == 401
    # The one that did not get the first folder must still find its own when it starts alone.
    (mark,) = tmp_path.glob("instances/*/1/address")
    with running([int(mark.read_text().rpartition(":")[2])]) as (server,):
        assert conversations[server.port].is_warm(server)
    subprocess.run([sys.executable, "-m", "warmslot", "cache", "clear"], env=os.environ | env, check=True)
    with running([server.port]) as (server,):
        assert not conversations[server.port].is_warm(server)


def test_it_does_not_run_itself_as_llama_server(tmp_path):
    (script := tmp_path / "llama-server").write_text(f'#!/bin/sh\nexec {" ".join(COMMAND)} "$@"\n')
    script.chmod(0o700)
    env = os.environ | {"WARMSLOT_LLAMA_SERVER": str(script)}
    ended = subprocess.run([script, "-m", "a.gguf"], env=env, capture_output=True, text=True)
    assert (ended.returncode, "is warmslot-server itself" in ended.stderr) == (1, True)
