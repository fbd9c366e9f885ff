"""The GPUs that a binary can use, and sharing them, or the CPU's cores, between replicas."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from warmslot.errors import SetupError
from warmslot.llamacpp.flags import DEVICE_FLAGS, THREAD_FLAGS, value_of
from warmslot.strict import suggest

_LISTED = re.compile(r"^ +([\w.:\[\]-]+): (.*) \((\d+) MiB, (\d+) MiB free\)\s*$", re.MULTILINE)
_NOT_GPUS = ("BLAS", "CPU", "RPC")
CPU_ONLY = ("none", "cpu")


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    megabytes: int
    free_megabytes: int

    def __str__(self) -> str:
        return f"{self.name}: {self.description}, {self.free_megabytes:,} of {self.megabytes:,} MB free"


def gpus_in(listing: str) -> list[Device]:
    """Read the output of `--list-devices`."""
    devices = [Device(name, text, int(size), int(free)) for name, text, size, free in _LISTED.findall(listing)]
    return [device for device in devices if device.megabytes and not device.name.startswith(_NOT_GPUS)]


def uses_gpu(gpus: Sequence[Device], chosen: Sequence[str] | None, args: Sequence[str]) -> bool:
    names = chosen if chosen is not None else [value_of(args, *DEVICE_FLAGS) or "all"]
    layers = value_of(args, "-ngl", "--gpu-layers", "--n-gpu-layers")
    return bool(gpus) and layers != "0" and any(name.lower() not in CPU_ONLY for name in names)


def placements(
    replicas: int, gpus: Sequence[Device], chosen: Sequence[str] | None, args: Sequence[str], cores: int
) -> list[list[str]]:
    """The flags that give each replica its share. `chosen` is the `devices` key; the user's `args` prevail."""
    known = [gpu.name for gpu in gpus]
    names = [name for word in chosen or () for name in word.split(",") if name.lower() not in CPU_ONLY]
    if unknown := [name for name in names if name not in known]:
        hint = suggest(unknown[0], [*known, "cpu"])
        raise SetupError(f"llama-server has no device `{unknown[0]}`. {hint} `warmslot doctor` lists the devices.")

    if not uses_gpu(gpus, chosen, args):
        flags = ["--device", "none"] if chosen is not None else []
        if replicas > 1 and not value_of(args, *THREAD_FLAGS):
            flags += ["--threads", str(max(cores // replicas, 1))]
        return [flags] * replicas
    if not names and (replicas == 1 or value_of(args, *DEVICE_FLAGS, "-ts", "--tensor-split", "-mg", "--main-gpu")):
        return [[]] * replicas
    names = names or known
    shares = [names[number::replicas] or [names[number % len(names)]] for number in range(replicas)]
    return [["--device", ",".join(share)] for share in shares]
