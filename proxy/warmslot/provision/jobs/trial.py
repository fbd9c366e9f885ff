"""Trying a build before it counts as installed."""

import asyncio
import os
import re
from pathlib import Path

from warmslot.errors import SetupError
from warmslot.llamacpp.binary import Binary

# The libraries that upstream's builds need and small systems lack, with their packages on Debian and on Fedora.
_PACKAGES = {
    "libgomp.so.1": ("libgomp1", "libgomp"),
    "libstdc++.so.6": ("libstdc++6", "libstdc++"),
    "libssl.so.3": ("libssl3", "openssl-libs"),
    "libcrypto.so.3": ("libssl3", "openssl-libs"),
}
_MISSING = re.compile(rf"({'|'.join(map(re.escape, _PACKAGES))}): cannot open shared object file")
_ADVICE = "Install it with `apt install {}` or `dnf install {}`, and then run `warmslot server install`."


def fault_of(binary: Path, *, needs_gpu: bool) -> str | None:
    """Why this build is of no use here, if it isn't. The probe is the one that a model's start makes."""
    try:
        probed = asyncio.run(Binary.probe(binary, os.environ))
    except SetupError as error:
        if missing := _MISSING.search(str(error)):
            return f"{missing[0]}. {_ADVICE.format(*_PACKAGES[missing[1]])}"
        return str(error).replace(str(binary), binary.name)
    # A GPU build whose driver or libraries are missing still runs, on the CPU.
    return "it finds no GPU" if needs_gpu and not probed.gpus else None


def names_a_package(fault: str) -> bool:
    return bool(_MISSING.search(fault))
