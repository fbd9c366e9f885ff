"""What this machine is, and what it has."""

import os
import platform
from ctypes.util import find_library
from pathlib import Path

import psutil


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
    try:
        return set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return set()


def has_rocm() -> bool:
    has_driver = Path("/dev/kfd").exists()
    return has_driver and bool(Path("/opt/rocm").exists() or find_library("amdhip64"))


def has_vulkan(*, has_nvidia: bool) -> bool:
    has_gpu = has_nvidia or any(Path("/dev/dri").glob("renderD*"))
    return has_gpu and bool(find_library("vulkan"))
