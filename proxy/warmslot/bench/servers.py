"""The servers that are measured. Each has a private address and private folders, so the user's own are left alone."""

import abc
import asyncio
import contextlib
import os
import re
import secrets
import shutil
import sys
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
import yaml

from warmslot.config.schema import CacheConfig, ModelConfig
from warmslot.config.values import NO_PROJECTOR
from warmslot.config_loader import ConfigSource
from warmslot.errors import SetupError
from warmslot.launch.command_line import environment
from warmslot.llamacpp import capabilities
from warmslot.llamacpp.binary import command_of
from warmslot.llamacpp.client import Client
from warmslot.llamacpp.flags import UserFlags, value_of
from warmslot.llamacpp.process import Command
from warmslot.llamacpp.runtime_folder import runtime_folder
from warmslot.llamacpp.supervisor import Server
from warmslot.platform.processes import start_guarded
from warmslot.provision import find_llama_server
from warmslot.provision.weights import Weights

_ADDRESS = re.compile(r"Listening on (\S+)")
_READY = "Ready."


@dataclass(frozen=True, kw_only=True)
class Subject:
    """A model as its user runs it. Every server that is measured gets the same files, flags and devices."""

    name: str
    config: ModelConfig
    cache: CacheConfig
    binary: Path
    weights: Weights

    folder: Path
    """What relative paths in the user's flags start from."""

    @classmethod
    def find(cls, model: str | None, config_file: Path | None) -> Self:
        """`model` is a name in the configuration, a file or a Hub reference. None is the default model."""
        setup = ConfigSource(config_file).load()
        name = setup.config.own_name(model)
        if name is None:
            raise SetupError("Name a model, with --model or --config.")
        if name not in setup.config.models:
            setup = ConfigSource(config_file, name).load()
            name = next(reversed(setup.config.models), name)
        config = setup.config.models.get(name)
        if not (config and config.model):
            raise SetupError(f"`{name}` is not one model on this machine, so it can't be measured here.")
        return cls(
            name=name,
            config=config,
            cache=setup.config.cache,
            binary=find_llama_server(config.llama_server or setup.config.llama_server),
            weights=Weights.fetch(config.model, config.mmproj),
            folder=setup.folder,
        )

    @property
    def flags(self) -> list[str]:
        """The user's, without those for slots and context, which each measurement chooses."""
        given = UserFlags.parse(self.config.args)
        flags = given.passed
        if given.template:
            flags += ["--chat-template", given.template]
        if given.template_file:
            flags += ["--chat-template-file", given.template_file]
        if self.config.devices:
            flags += ["--device", ",".join(self.config.devices).replace("cpu", "none")]
        return flags


@contextlib.asynccontextmanager
async def bare_server(subject: Subject, flags: Sequence[str]) -> AsyncIterator[Server]:
    weights = subject.weights
    argv = [*command_of(subject.binary), "--model", str(weights.model), *flags]
    if weights.mmproj:
        argv += ["--mmproj", str(weights.mmproj)]
    with runtime_folder() as runtime:
        server = Server(subject.name, Command(argv, environment(subject.config.env), subject.folder), runtime.path)
        try:
            await server.start()
            yield server
        finally:
            await server.stop()


def pool_flags(slots: int, tokens: int) -> list[str]:
    """A unified KV cache, which is the default of the bare server and of Warmslot."""
    return ["--parallel", str(slots), "--ctx-size", str(tokens), "--kv-unified"]


class Contender(abc.ABC):
    """Answers chats between `start` and `stop`, and may be started again."""

    client: Client
    pid: int

    def __init__(self, subject: Subject, flags: Sequence[str]) -> None:
        self._subject = subject
        self._flags = [*subject.flags, *flags]
        self._running = contextlib.AsyncExitStack()

    @abc.abstractmethod
    async def start(self) -> None: ...

    async def stop(self) -> None:
        await self._running.aclose()

    def memory(self) -> int:
        """Resident bytes of its processes, and the snapshots in their runtime folder. A GPU's memory is not counted."""
        total = 0
        with contextlib.suppress(psutil.Error):  # A server that has ended fails the next request.
            parent = psutil.Process(self.pid)
            for process in [parent, *parent.children(recursive=True)]:
                total += process.memory_info().rss
                if snapshots := value_of(process.cmdline(), "--slot-save-path"):
                    total += sum(_files_in(Path(snapshots)).values())
        return total

    def written(self) -> int:
        """Bytes that it has put on disk. Call it often: a file that comes and goes between two calls is missed."""
        return 0


class Bare(Contender):
    async def start(self) -> None:
        server = await self._running.enter_async_context(bare_server(self._subject, self._flags))
        assert server.process
        self.client = server.client
        self.pid = server.process.pid


class Proxy(Contender):
    """`warmslot serve` with its default plugins, which starts with nothing in its cache."""

    def __init__(self, subject: Subject, flags: Sequence[str], scratch: Path) -> None:
        super().__init__(subject, flags)
        self._scratch = scratch
        self._state = scratch / "state"
        self._key = secrets.token_urlsafe()
        self._files: dict[tuple[str, int], int] = {}
        # The self-test's results stay, as they would for a user: it runs only once for a model and its flags.
        for path in self._state.glob("*"):
            if path.is_file():
                path.unlink()
            elif path.name != capabilities.FOLDER:
                shutil.rmtree(path)

    async def start(self) -> None:
        log = self._scratch / "warmslot.log"
        argv = [sys.executable, "-m", "warmslot", "serve", "--config", str(self._write_config())]
        with log.open("wb") as output:
            process = await start_guarded(argv, stdout=output, stderr=output)
        self._running.push_async_callback(_end, process)
        while _READY not in (text := log.read_text(errors="replace")):
            if process.returncode is not None:
                raise SetupError(f"Warmslot did not start: {text.strip()[-500:]}")
            await asyncio.sleep(0.05)
        self.client = Client(_ADDRESS.findall(text)[0], self._key)
        self.pid = process.pid
        self._running.push_async_callback(self.client.close)

    def written(self) -> int:
        self._files |= _files_in(self._state)
        return sum(self._files.values())

    def _write_config(self) -> Path:
        subject = self._subject
        model = {
            "model": str(subject.weights.model),
            "mmproj": str(subject.weights.mmproj or NO_PROJECTOR),
            "args": [_absolute(word, subject.folder) for word in self._flags],
            "env": subject.config.env,
        }
        config = {
            "listen": "127.0.0.1:0",
            "api_keys": [self._key],
            "llama_server": str(subject.binary),
            "state_dir": str(self._state),
            # A shared cache would start later rounds warm, and lose real snapshots to make room for ours.
            "cache": subject.cache.model_dump(exclude_unset=True, exclude={"shared", "shared_secret"}),
            "models": {"chat": model},
        }
        path = self._scratch / "warmslot.yaml"
        path.write_text(yaml.safe_dump(config))
        return path


async def _end(process: asyncio.subprocess.Process) -> None:
    """Warmslot saves its cache as it ends. Closing the pipe afterwards ends its guard."""
    assert process.stdin
    try:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        await process.wait()
    finally:
        process.stdin.close()


def _absolute(word: str, folder: Path) -> str:
    """Our configuration lies in another folder than the user's."""
    return str(folder / word) if os.path.isfile(folder / word) else word  # noqa: PTH113, as a word may be too long for a path


def _files_in(folder: Path) -> dict[tuple[str, int], int]:
    """Sizes by name and inode, so that a file which is written anew counts again."""
    sizes = {}
    for path in folder.rglob("*"):
        with contextlib.suppress(OSError):
            status = path.stat()
            if path.is_file():
                sizes[path.name.partition(".")[0], status.st_ino] = status.st_size
    return sizes
