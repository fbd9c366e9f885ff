import json
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from benchmarks.support import models
from tests.support.fake_hub import FakeHub
from tests.support.fake_releases import FakeReleases
from warmslot.provision import retries


@pytest.fixture
def home(tmp_path, monkeypatch):
    folder = tmp_path / "warmslot home"
    monkeypatch.setenv("WARMSLOT_HOME", str(folder))
    return folder


@pytest.fixture
def hub(home, tmp_path, monkeypatch):
    """A Hub on loopback, with an empty download cache and an empty home."""
    with FakeHub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hf" / "hub"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield hub


@pytest.fixture
def site(home, tmp_path, monkeypatch):
    """llama.cpp's releases on loopback, with an empty home and nothing on PATH."""
    with FakeReleases() as site:
        monkeypatch.setenv("WARMSLOT_RELEASES_URL", site.url)
        monkeypatch.setenv("PATH", str(tmp_path / "path"))
        yield site


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between this process's tries, which take no time."""
    taken = []
    monkeypatch.setattr(retries, "time", SimpleNamespace(time=time.time, sleep=taken.append))
    return taken


@pytest.fixture(scope="session")
def server_binary():
    return models.llama_server()


@pytest.fixture
def serve(server_binary, tmp_path):
    """Start a bare llama-server on a model, and give a function that posts JSON to it."""
    with ExitStack() as stack:

        def start(model, *flags):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            log = tmp_path / f"server-{port}.log"
            command = [
                server_binary,
                "-m",
                model,
                "--port",
                str(port),
                "-np",
                "1",
                "-c",
                "1024",
                "-t",
                "1",
                *flags,
            ]
            with log.open("w") as output:
                server = stack.enter_context(subprocess.Popen(command, stdout=output, stderr=output))
            stack.callback(server.kill)

            def post(route, **body):
                data = json.dumps(body).encode() if body else None
                try:
                    with urllib.request.urlopen(f"http://127.0.0.1:{port}{route}", data) as response:
                        return json.load(response)
                except urllib.error.HTTPError as error:
                    error.add_note(error.read().decode())
                    raise

            while server.poll() is None:
                try:
                    post("/health")
                except OSError:
                    time.sleep(0.05)
                else:
                    return post
            pytest.fail(log.read_text())

        yield start
