"""What a llama-server binary can do. Its version number says nothing, so its help text is read."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from warmslot.errors import SetupError
from warmslot.servers.devices import Device, gpus_in

# Builds without --cache-ram also lack the count of reused tokens, on which all placement rests.
REQUIRED_FLAGS = ("--cache-ram", "--slot-save-path", "--kv-unified", "--chat-template-file")
ANSWER_SECONDS = 120


@dataclass(frozen=True)
class Binary:
    path: Path
    flags: frozenset[str]
    gpus: list[Device]

    @classmethod
    async def probe(cls, path: Path, env: Mapping[str, str]) -> Self:
        help_text, listing = await asyncio.gather(ask(path, ["--help"], env), ask(path, ["--list-devices"], env))
        flags = frozenset(re.findall(r"(?<![\w-])--?[a-z][\w-]*", help_text))
        if "--ctx-size" not in flags:
            raise SetupError(f"{path} does not answer --help as llama-server does: {help_text[-500:].strip()}")
        if missing := [flag for flag in REQUIRED_FLAGS if flag not in flags]:
            raise SetupError(
                f"{path} is too old: it has no {', '.join(missing)}. Warmslot needs llama.cpp build 7423 or "
                "later. Update it, or build one with scripts/build_llamacpp.sh."
            )
        return cls(path, flags, gpus_in(listing))


async def ask(path: Path, args: Sequence[str], env: Mapping[str, str] | None) -> str:
    """All that a program prints."""
    pipe = asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            path, *args, stdin=asyncio.subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=env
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
