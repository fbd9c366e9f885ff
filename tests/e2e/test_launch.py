"""`warmslot launch` starting Warmslot. A script stands in for the agent."""

import json
import os
import signal
import subprocess
import sys

import pytest

from benchmarks.support import models
from benchmarks.support.serving import free_port, wait_for
from warmslot.cli.agent_server import AgentServer

AGENT = """
import json, os, sys, urllib.request
sys.stdin.readline()
messages = [{"role": "user", "content": "Count the herons. " * 40}]
body = json.dumps({"model": os.environ["ANTHROPIC_MODEL"], "messages": messages, "max_tokens": 1}).encode()
url = os.environ["ANTHROPIC_BASE_URL"]
usage = json.load(urllib.request.urlopen(url + "/v1/messages", body))["usage"]
print(json.dumps([url, usage["cache_read_input_tokens"], usage["input_tokens"]]), flush=True)
sys.stdin.readline()
sys.exit(3)
"""


@pytest.fixture
def launch(tmp_path, monkeypatch):
    (tmp_path / "claude").write_text(f"#!{sys.executable}{AGENT}")
    (tmp_path / "claude").chmod(0o755)
    model = {"model": str(models.tiny_model()), "args": "--override-kv llama.context_length=int:16384 --threads 1"}
    config = tmp_path / "warmslot.yaml"
    settings = {"listen": f"127.0.0.1:{free_port()}", "llama_server": str(models.llama_server())}
    config.write_text(json.dumps(settings | {"models": {"coder": model}}))
    monkeypatch.setenv("WARMSLOT_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    started = []

    def start(*arguments):
        command = [sys.executable, "-m", "warmslot", "launch", "claude", "--config", config, *arguments]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.wait(60)
        process.stdin.close()
        process.stdout.close()


def ask(agent):
    print(file=agent.stdin, flush=True)
    return json.loads(agent.stdout.readline())


def end(agent):
    agent.stdin.close()
    return agent.wait(60)


def test_it_runs_until_the_last_agent_ends_and_the_next_start_is_warm(launch):
    first = launch()
    url, reused, _ = ask(first)
    assert reused == 0
    second = launch("--model", models.tiny_model())
    assert ask(second)[0] == url
    assert end(first) == 3
    assert AgentServer.at(url)
    second.send_signal(signal.SIGTERM)
    assert second.wait(60) == 128 + signal.SIGTERM
    assert not AgentServer.at(url)

    later = launch()
    _, reused, evaluated = ask(later)
    assert reused > 20 * evaluated
    later.kill()
    wait_for(lambda: not AgentServer.at(url), "the Warmslot of a killed launch to stop")
