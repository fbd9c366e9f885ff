"""What this machine is, and what it has."""

import os
import platform
from collections.abc import Iterator
from ctypes.util import find_library
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

MODELS_SHARE = 0.75
"""Of memory, what models may take by default. The rest is for snapshots, other programs and the system."""


@dataclass(frozen=True)
class Memory:
    physical: int

    limit: int
    """What this process and its children may have: less than `physical` in a container or a limited service."""

    @classmethod
    def inspect(cls, root: Path = Path("/")) -> Self:
        physical = psutil.virtual_memory().total
        return cls(physical, min([physical, *_cgroup_limits(root)]))


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Those of this process's cgroup and of each that encloses it. A container sees its own at the top."""
    for _, controllers, path in (line.split(":", 2) for line in _text_of(root / "proc/self/cgroup").splitlines()):
        if controllers and "memory" not in controllers.split(","):
            continue
        file = "memory.limit_in_bytes" if controllers else "memory.max"  # Version 2 names no controllers.
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            limit = _text_of(root / "sys/fs/cgroup" / controllers / folder / file).strip()
            if limit.isdecimal():
                yield int(limit)


def _text_of(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


def is_macos() -> bool:
    return platform.system() == "Darwin"


def architecture() -> str:
    """`x64` or `arm64`, whatever the system calls them."""
    name = platform.machine()
    return {"x86_64": "x64", "aarch64": "arm64"}.get(name, name)


def system_version() -> str:
    """What decides whether a prebuilt program runs: the version of macOS, or of glibc. Empty with another C library."""
    if is_macos():
        return platform.mac_ver()[0]
    library, version = platform.libc_ver()
    return version if library == "glibc" else ""


def usable_cores() -> int:
    """The physical cores, or fewer if this process is bound to some."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        return min(cores, len(os.sched_getaffinity(0)))
    return cores


def cpu_flags() -> set[str]:
    """Holds Linux's names for the CPU's instructions, such as `avx2`. Empty on macOS."""
    return set(_text_of(Path("/proc/cpuinfo")).split())


def has_rocm() -> bool:
    has_driver = Path("/dev/kfd").exists()
    return has_driver and bool(Path("/opt/rocm").exists() or find_library("amdhip64"))


def has_vulkan(*, has_nvidia: bool) -> bool:
    has_gpu = has_nvidia or any(Path("/dev/dri").glob("renderD*"))
    return has_gpu and bool(find_library("vulkan"))
