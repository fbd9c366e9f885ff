"""Saying when a server leaves the machine's speed unused, and what mends that."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from warmslot.errors import SetupError
from warmslot.llamacpp.binary import Binary, ask
from warmslot.llamacpp.builds import upgrade_command
from warmslot.platform.machine import architecture, cpu_flags, is_macos

# The kernel's names for the vector instructions that matter, with llama.cpp's.
_VECTORS = {"avx2": "AVX2", "asimddp": "DOTPROD"}


@dataclass(frozen=True)
class Machine:
    """What the hardware has, whatever the binary makes of it."""

    backend: str | None
    gpus: list[str]
    vectors: list[str]

    @classmethod
    async def inspect(cls) -> Self:
        if is_macos() and architecture() == "arm64":
            return cls("metal", ["Apple silicon"], [])
        nvidia_listing = ""
        with contextlib.suppress(SetupError):
            nvidia_listing = await ask(Path("nvidia-smi"), ["-L"], None)
        return cls.of(cpu_flags(), nvidia_listing)

    @classmethod
    def of(cls, flags: set[str], nvidia_listing: str) -> Self:
        gpus = re.findall(r"^GPU \d+: (.*?)(?: \(UUID.*)?$", nvidia_listing, re.MULTILINE)
        vectors = [name for flag, name in _VECTORS.items() if flag in flags]
        return cls("cuda" if gpus else None, gpus, vectors)


def advice(machine: Machine, binary: Binary, log: Sequence[str], *, uses_gpu: bool) -> Iterator[str]:
    gpus = binary.gpus
    features = binary.cpu_features
    if machine.gpus and not gpus:
        yield (
            f"The GPU ({machine.gpus[0]}) is unused: this llama-server can't see it. "
            f"Get one that can: `{upgrade_command()} --backend {machine.backend}`"
        )
    elif gpus and not uses_gpu:
        yield f"{gpus[0].name} is unused, as `devices` or `args` asks. Remove that setting to use it."
    elif uses_gpu:
        for done, total in re.findall(r"offloaded (\d+)/(\d+) layers", "\n".join(log))[-1:]:
            if int(done) < int(total):
                yield f"Only {done} of {total} layers are on the GPU. Lower `context`, or use a smaller quantization."
    missing = [name for name in machine.vectors if features is not None and name not in features]
    if missing and not uses_gpu:
        yield (
            f"This llama-server does not use the CPU's {' or '.join(missing)}, which can make it four times slower. "
            f"Get one that does: `{upgrade_command()}`"
        )
