"""The names of llama.cpp's builds, and the systems that its releases run on."""

import re
from enum import StrEnum

from warmslot.errors import SetupError
from warmslot.platform import machine

TESTED_BUILD = "11669"
TESTED_TAG = f"b{TESTED_BUILD}"
CONDA_BUILD = "9222"
LATEST = "latest"
BUILD_SCRIPT = "scripts/build_llamacpp.sh"
# What upstream's files need, from the tested build on.
_MIN_GLIBC = ("glibc", "2.38")
_MIN_MACOS = ("macOS", "13.3")


class Backend(StrEnum):
    CUDA = "cuda"
    ROCM = "rocm"
    VULKAN = "vulkan"
    METAL = "metal"
    CPU = "cpu"


def parse_tag(text: str) -> str:
    """A bare number stands for its `b` tag."""
    if not re.fullmatch(rf"b?\d{{1,9}}|v\d{{1,4}}(\.\d{{1,4}}){{2}}|{LATEST}", text, re.ASCII):
        raise SetupError(f"{text!r} is not a llama.cpp release. Write it as {TESTED_TAG}, v0.7.0 or {LATEST}.")
    return f"b{text}" if text.isdigit() else text


def parse_backend(text: str) -> Backend | None:
    """None for `auto`."""
    try:
        return None if text == "auto" else Backend(text)
    except ValueError:
        raise SetupError(f"There is no backend {text!r}. Choose from auto, {', '.join(Backend)}.") from None


def unmet_requirement() -> str | None:
    """What upstream's current releases need and this system lacks."""
    name, needed = _MIN_MACOS if machine.is_macos() else _MIN_GLIBC
    found = machine.system_version()
    if version_of(found) >= version_of(needed):
        return None
    return f"{name} {needed}, and this system has {found or 'none'}"


def upgrade_command() -> str:
    """What gets this system the tested build."""
    return BUILD_SCRIPT if unmet_requirement() else "warmslot server install"


def version_of(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))
