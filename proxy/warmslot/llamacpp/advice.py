"""Saying when a server leaves the machine's speed unused, and what mends that."""

import contextlib
import platform
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from warmslot.errors import SetupError
from warmslot.llamacpp.binary import Binary, ask
from warmslot.llamacpp.builds import upgrade_command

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
        cpu_info = nvidia_listing = ""
        with contextlib.suppress(OSError):
            cpu_info = Path("/proc/cpuinfo").read_text()
        with contextlib.suppress(SetupError):
            nvidia_listing = await ask(Path("nvidia-smi"), ["-L"], None)
        return cls.of(platform.system(), platform.machine(), cpu_info, nvidia_listing)

    @classmethod
    def of(cls, system: str, processor: str, cpu_info: str, nvidia_listing: str) -> Self:
        if (system, processor) == ("Darwin", "arm64"):
            return cls("metal", ["Apple silicon"], [])
        gpus = re.findall(r"^GPU \d+: (.*?)(?: \(UUID.*)?$", nvidia_listing, re.MULTILINE)
        words = set(cpu_info.split())
        return cls("cuda" if gpus else None, gpus, [name for flag, name in _VECTORS.items() if flag in words])


def advice(machine: Machine, binary: Binary, log: Sequence[str], *, uses_gpu: bool) -> Iterator[str]:
    gpus, features = binary.gpus, binary.cpu_features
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
