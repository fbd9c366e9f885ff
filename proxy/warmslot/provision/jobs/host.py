"""What this machine has, and so which of a release's archives may suit it."""

import re
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from warmslot.llamacpp.builds import Backend, version_of
from warmslot.platform import machine

Version = tuple[int, ...]

_ARCHIVE = re.compile(
    r"llama-b\d+-bin-(?P<system>ubuntu|macos)(?:-(?P<backend>cuda|rocm|vulkan)(?:-(?P<toolkit>[\d.]+))?)?"
    r"-(?P<architecture>\w+)\.tar\.gz"
)
_OLDEST_GPU_OF_CUDA_13 = (7, 5)
# Upstream ships machine code for these compute capabilities, and PTX for the rest.
_PRECOMPILED = {(8, 6), (8, 9), (12, 0), (12, 1)}


@dataclass(frozen=True)
class Nvidia:
    cuda: Version
    """The newest CUDA that the driver supports."""
    capabilities: frozenset[Version]

    @classmethod
    def detect(cls) -> Self | None:
        cuda = re.search(r"CUDA[\w ]* Version *: *(\d+\.\d+)", _nvidia_smi())
        if not cuda:
            return None
        listing = _nvidia_smi("--query-gpu=compute_cap", "--format=csv,noheader")
        return cls(version_of(cuda[1]), frozenset(map(version_of, re.findall(r"^\d+\.\d+$", listing, re.MULTILINE))))

    def runs(self, toolkit: Version) -> bool:
        """A trial can't tell: a build that has no code for a GPU still lists it, and fails at the first kernel."""
        if toolkit >= (13,) and any(gpu < _OLDEST_GPU_OF_CUDA_13 for gpu in self.capabilities):
            return False
        # A driver runs the machine code of a later minor version, but can't compile its PTX.
        return toolkit <= self.cuda or (toolkit[0] == self.cuda[0] and self.capabilities <= _PRECOMPILED)


@dataclass(frozen=True)
class Host:
    """`system` and `architecture` are spelled as in upstream's file names."""

    system: str
    architecture: str
    gpu_backends: tuple[Backend, ...] = ()
    """Those worth a try, best first."""
    nvidia: Nvidia | None = None

    @classmethod
    def detect(cls) -> Self:
        architecture = machine.architecture()
        if machine.is_macos():
            return cls("macos", architecture, (Backend.METAL,) if architecture == "arm64" else ())
        nvidia = Nvidia.detect()
        signs = {
            Backend.CUDA: nvidia,
            Backend.ROCM: machine.has_rocm(),
            Backend.VULKAN: machine.has_vulkan(has_nvidia=bool(nvidia)),
        }
        return cls("ubuntu", architecture, tuple(backend for backend, sign in signs.items() if sign), nvidia)

    def archives(self, names: Iterable[str], backend: Backend) -> list[str]:
        """Those of `names` that could run here with `backend`, the newest toolkit first."""
        toolkits = {
            match.string: version_of(match["toolkit"] or "")
            for match in map(_ARCHIVE.fullmatch, names)
            if match
            and (match["system"], match["architecture"]) == (self.system, self.architecture)
            and (match["backend"] or Backend.CPU) == self._label(backend)
        }
        if backend is Backend.CUDA and self.nvidia:
            toolkits = {name: toolkit for name, toolkit in toolkits.items() if self.nvidia.runs(toolkit)}
        return sorted(toolkits, key=toolkits.__getitem__, reverse=True)

    def _label(self, backend: Backend) -> Backend:
        """Apple silicon has one archive, with Metal in it and no backend in its name."""
        is_apple_silicon = (self.system, self.architecture) == ("macos", "arm64")
        return Backend.CPU if backend is Backend.METAL and is_apple_silicon else backend

    def __str__(self) -> str:
        driver = f" with a driver for CUDA {'.'.join(map(str, self.nvidia.cuda))}" if self.nvidia else ""
        return f"{'macOS' if self.system == 'macos' else 'Linux'} on {self.architecture}{driver}"


def _nvidia_smi(*options: str) -> str:
    try:
        return subprocess.run(["nvidia-smi", *options], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
