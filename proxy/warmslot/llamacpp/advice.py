"""Saying when a server leaves the machine's speed unused, and what mends that."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from warmslot.errors import SetupError
from warmslot.llamacpp.binary import Binary, ask
from warmslot.llamacpp.builds import upgrade_command
from warmslot.llamacpp.load_report import LoadReport
from warmslot.platform.machine import architecture, cpu_flags, is_macos

# The kernel's names for the vector instructions that matter, with llama.cpp's.
_VECTORS = {"avx2": "AVX2", "asimddp": "DOTPROD"}


@dataclass(frozen=True)
class Hardware:
    """What the machine has, whatever the binary makes of it."""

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


def advice(hardware: Hardware, binary: Binary, *, uses_gpu: bool) -> Iterator[str]:
    gpus = binary.gpus
    features = binary.cpu_features
    if binary.gpu_failure and not gpus:
        yield f"The GPU is unused, as its driver did not start. llama-server says: {binary.gpu_failure}"
    elif hardware.gpus and not gpus:
        yield (
            f"The GPU ({hardware.gpus[0]}) is unused: this llama-server can't see it. "
            f"Get one that can: `{upgrade_command()} --backend {hardware.backend}`"
        )
    elif gpus and not uses_gpu:
        yield f"{gpus[0].name} is unused, as `devices` or `args` asks. Remove that setting to use it."
    missing = [name for name in hardware.vectors if features is not None and name not in features]
    if missing and not uses_gpu:
        yield (
            f"This llama-server does not use the CPU's {' or '.join(missing)}, which can make it four times slower. "
            f"Get one that does: `{upgrade_command()}`"
        )


def layer_advice(report: LoadReport, context: int) -> Iterator[str]:
    """`context` is what one slot of that server can hold."""
    if report.gpu_layers < report.layers:
        state = f"Only {report.gpu_layers} of {report.layers} layers are on the GPU."
    elif report.split_layers:
        state = f"The experts of {report.split_layers} of {report.layers} layers are on the CPU."
    else:
        return
    if report.excess_tokens is None:
        yield f"{state} Leave out -ngl for as many as fit, lower `context`, or use a smaller quantization."
    elif fitting := report.context_for_all(context):
        yield f"{state} All would fit with a context of {fitting:,} tokens, in place of {context:,}."
    else:
        yield f"{state} At no context would all fit. Free some of the GPU's memory, or use a smaller quantization."
