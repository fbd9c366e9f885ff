"""Trying a build before it counts as installed."""

import asyncio
import os
from pathlib import Path

from warmslot.errors import SetupError
from warmslot.llamacpp.binary import Binary


def fault_of(binary: Path, *, needs_gpu: bool) -> str | None:
    """Why this build is of no use here, if it isn't. The probe is the one that a model's start makes."""
    try:
        probed = asyncio.run(Binary.probe(binary, os.environ))
    except SetupError as error:
        return str(error).replace(str(binary), binary.name)
    # A GPU build whose driver or libraries are missing still runs, on the CPU.
    return "it finds no GPU" if needs_gpu and not probed.gpus else None
