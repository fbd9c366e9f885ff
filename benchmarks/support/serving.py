"""Real processes for end-to-end tests and benchmarks: Warmslot, and a bare llama-server to compare it with."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeAlias, TypeVar

import openai
import psutil
import yaml

from benchmarks.support import models
from warmslot.llamacpp.binary import command_of
from warmslot.plugin import JSON, Message

T = TypeVar("T")
Headers: TypeAlias = dict[str, str] | None

START_SECONDS = 120


def wait_for(condition: Callable[[], T | None], what: str, seconds: float = 60) -> T:
    """The limit only ends a test that has gone wrong."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return value


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Endpoint:
    """A process that serves HTTP on loopback."""

    def __init__(
        self,
        command: Sequence[object],
        port: int,
        log_path: Path,
        env: Mapping[str, str] | None = None,
        key: str | None = None,
        health: str = "/health",
    ) -> None:
        self._health = health
        self.url = f"http://127.0.0.1:{port}"
        self.port = port
        self.key = key
        self._log_path = log_path
        with log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [str(word) for word in command], stdout=log, stderr=log, env={**os.environ, **(env or {})}
            )

    def __enter__(self) -> Self:
        try:
            self.wait_until_ready()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def log(self) -> str:
        return self._log_path.read_text(errors="replace")

    def wait_until_ready(self) -> None:
        def is_ready() -> bool:
            assert self.process.poll() is None, self.log
            return self.health() == 200

        wait_for(is_ready, "the server to start", START_SECONDS)

    def health(self) -> int | None:
        with contextlib.suppress(OSError), self.open(self._health) as response:
            return int(response.status)
        return None

    def stop(self) -> int:
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGINT)
            try:
                self.process.wait(60)
            finally:
                self.process.kill()
        return self.process.wait()

    def open(self, path: str, body: object = None, headers: Headers = None, method: str | None = None) -> Any:
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        auth = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        headers = {"Content-Type": "application/json"} | auth | (headers or {})
        try:
            return urllib.request.urlopen(urllib.request.Request(self.url + path, data, headers, method=method))
        except urllib.error.HTTPError as error:
            return error

    def call(
        self, path: str, body: object = None, headers: Headers = None, method: str | None = None
    ) -> tuple[int, Any]:
        with self.open(path, body, headers, method) as response:
            return response.status, json.load(response)

    def ok(self, path: str, body: object = None, headers: Headers = None) -> Any:
        status, answer = self.call(path, body, headers)
        assert status == 200, answer
        return answer

    def events(self, path: str, body: JSON) -> Iterator[JSON]:
        with self.open(path, body | {"stream": True}) as response:
            assert response.status == 200, response.read()
            for line in response:
                if line.startswith(b"data: {"):
                    yield json.loads(line[6:])

    def chat(self, messages: Sequence[Message], headers: Headers = None, **fields: Any) -> JSON:
        body = {"messages": messages, "max_tokens": 1, "temperature": 0} | fields
        answer: JSON = self.ok("/v1/chat/completions", body, headers)
        return answer

    def sdk(self) -> openai.OpenAI:
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0)


class Bare(Endpoint):
    def __init__(self, folder: Path, model: Path, *args: object, binary: Path | None = None) -> None:
        port = free_port()
        command = [*command_of(binary or models.llama_server()), "--model", model, "--port", port, *args]
        super().__init__(command, port, folder / f"bare-{port}.log")

    def stop(self) -> int:
        """llama-server can hang if a signal comes as it cancels a task. It has only its log to finish."""
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        self.process.kill()
        return self.process.wait()


class Warmslot(Endpoint):
    """`model` holds the keys of a model named `chat`, and `settings` the top-level ones.

    Calls carry `key`. Among several plain `api_keys` it is made the admin, so that a test can read the status.
    """

    def __init__(
        self,
        folder: Path,
        model: JSON | None = None,
        *,
        env: Mapping[str, str] | None = None,
        key: str | None = None,
        **settings: Any,
    ) -> None:
        port = free_port()
        config: JSON = {"listen": f"127.0.0.1:{port}", "llama_server": models.llama_server(), "state_dir": "state"}
        if "models" not in settings:
            config["models"] = {"chat": {"model": models.one_layer_model()} | (model or {})}
        if len(keys := settings.get("api_keys", ())) > 1:
            settings["api_keys"] = [{"key": key, "admin": True} if one == key else one for one in keys]
        self.config = json.loads(json.dumps(config | settings, default=str))
        self.config_path = folder / "warmslot.yaml"
        self.save_config()
        self.state = folder / "state"
        command = [sys.executable, "-m", "warmslot", "serve", "--config", self.config_path]
        super().__init__(command, port, folder / f"warmslot-{port}.log", env, key)

    def save_config(self) -> None:
        self.config_path.write_text(yaml.safe_dump(json.loads(json.dumps(self.config, default=str)), sort_keys=False))

    def reload(self, change: Callable[[], object] | None = None) -> bool:
        """Save `config`, or call `change`, and return whether the result was taken."""

        def outcomes() -> list[str]:
            return re.findall(r"The new configuration is (in force|ignored)", self.log)

        before = len(outcomes())
        (change or self.save_config)()
        return wait_for(lambda: outcomes()[before:], "the reload")[0] == "in force"

    def loaded(self) -> list[str]:
        return [name for name, model in self.ok("/admin/status")["models"].items() if model["loaded"]]

    def servers(self) -> list[psutil.Process]:
        """The llama-server processes that it started."""
        found = []
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.Error):
                if is_alive(child) and "--model" in child.cmdline():
                    found.append(child)
        return found

    def record(self, answer: JSON) -> JSON:
        """The record of a reply, which is complete a moment after the reply."""
        identity = re.sub(r"^\w+[-_]", "", answer["id"])

        def find() -> JSON | None:
            return next((record for record in self.ok("/admin/requests")["data"] if record["id"] == identity), None)

        return wait_for(find, "the request's record")

    def status(self, model: str = "chat") -> Any:
        return self.ok("/admin/status")["models"][model]

    def settle(self, model: str = "chat") -> None:
        """Wait until no slot is busy, and nothing is left to prefill."""

        def is_calm() -> bool:
            status = self.status(model)
            slots = [slot for server in status.get("servers", ()) for slot in server["slots"]]
            return (
                not status.get("prefills") and not status["waiting"] and all(slot["state"] == "idle" for slot in slots)
            )

        wait_for(is_calm, "the slots to be idle")
