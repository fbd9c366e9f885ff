"""What a llama-server binary can do, with any model. Version numbers say nothing, so it is run and asked."""

import asyncio
import functools
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from warmslot.errors import SetupError
from warmslot.llamacpp.builds import CONDA_BUILD, upgrade_command
from warmslot.llamacpp.devices import Device, gpu_failure_in, gpus_in

# Builds without --cache-ram also lack the count of reused tokens, on which all placement rests.
REQUIRED_FLAGS = ("--cache-ram", "--slot-save-path", "--kv-unified", "--chat-template-file")
ANSWER_SECONDS = 120
_DEBUG = dict.fromkeys(("LLAMA_ARG_LOG_VERBOSITY", "LLAMA_LOG_VERBOSITY"), "5")
"""Only then does a listing tell which GPUs are integrated. Older builds read the second name."""


@dataclass(frozen=True)
class Binary:
    path: Path
    flags: frozenset[str]
    gpus: list[Device]

    cpu_features: list[str] | None
    """The instructions that it was built to use. None if it does not say."""

    log_flags: list[str]
    """They make it log where a model's layers go, but no prompts."""

    gpu_failure: str | None = None

    @classmethod
    async def probe(cls, path: Path, env: Mapping[str, str]) -> Self:
        help_text, listing = await asyncio.gather(
            ask(path, ["--help"], env), ask(path, ["--list-devices"], {**env, **_DEBUG})
        )
        flags = frozenset(re.findall(r"(?<![\w-])--?[a-z][\w-]*", help_text))
        if "--ctx-size" not in flags:
            raise SetupError(f"{path} does not answer --help as llama-server does: {help_text[-500:].strip()}")
        if missing := [flag for flag in REQUIRED_FLAGS if flag not in flags]:
            raise SetupError(
                f"{path} is too old: it has no {', '.join(missing)}. Warmslot needs llama.cpp build {CONDA_BUILD} or "
                f"later. Update it, or run `{upgrade_command()}`."
            )
        log_flags = ["--log-verbosity", "4"] if "4: trace" in help_text else []
        with tempfile.TemporaryDirectory() as folder:
            # It says what it was built for only on its way to loading a model.
            log = await ask(path, ["--model", f"{folder}/none.gguf", "--host", f"{folder}/s.sock", *log_flags], env)
        return cls(path, flags, gpus_in(listing), cpu_features_in(log), log_flags, gpu_failure_in(listing))

    @property
    def converts_f16_slowly(self) -> bool:
        """An x86 build without F16C converts each f16 value in software, which makes attention slow."""
        return "SSE3" in (self.cpu_features or ()) and "F16C" not in (self.cpu_features or ())


def command_of(path: Path) -> list[str]:
    """llama.app's one program, `llama`, has the server as a subcommand."""
    return [str(path), "serve"] if path.name == "llama" else [str(path)]


def build_of(path: Path) -> str:
    """Blocks, the first time that this file is asked."""
    return _build_of(path, path.stat().st_mtime_ns)


@functools.lru_cache(maxsize=4)
def _build_of(path: Path, _modified: int) -> str:
    return build_in(asyncio.run(ask(path, ["--version"], None)))


def build_in(version: str) -> str:
    """What a server gives as `build_info`, from its answer to `--version`. Older builds have no version number."""
    found = re.search(r"version: (?:\S+ \(build )?(\d+)(?:, commit | \()([^)]+)\)", version)
    return f"b{found[1]}-{found[2]}" if found else ""


def cpu_features_in(log: str) -> list[str] | None:
    line = re.search(r"system_info:.*?CPU :(.*)", log)
    return re.findall(r"(\w+) = 1\b", line[1]) if line else None


async def ask(path: Path, args: Sequence[str], env: Mapping[str, str] | None, cwd: Path | None = None) -> str:
    """All that a program prints."""
    pipe = asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            *command_of(path), *args, stdin=asyncio.subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=env, cwd=cwd
        )
    except OSError as error:
        raise SetupError(f"Can't run {path}: {error.strerror}") from None
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            out, err = await process.communicate()
    except TimeoutError:
        raise SetupError(f"{path} did not answer {args[0]} within {ANSWER_SECONDS} s") from None
    finally:
        if process.returncode is None:
            process.kill()
    return (err + out).decode(errors="replace")
