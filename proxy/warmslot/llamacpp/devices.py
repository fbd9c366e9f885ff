"""The GPUs that a binary can use, and sharing them, or the CPU's cores, between replicas."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from warmslot.errors import SetupError
from warmslot.llamacpp.flags import DEVICE_FLAGS, LAYER_FLAGS, THREAD_FLAGS, value_of
from warmslot.platform.machine import Memory
from warmslot.strict import suggest

_LISTED = re.compile(r"^ +([\w.:\[\]-]+): (.*) \((\d+) MiB, (\d+) MiB free\)\s*$", re.MULTILINE)
_INTEGRATED = re.compile(r"ggml_vulkan: (\d+) = .* \| uma: 1 ")
_NOT_GPUS = ("BLAS", "CPU", "RPC")
CPU_ONLY = ("none", "cpu")
RAM = "RAM"
MB = 1024**2
_VISIBLE = {"CUDA": "CUDA_VISIBLE_DEVICES", "ROCm": "HIP_VISIBLE_DEVICES", "Vulkan": "GGML_VK_VISIBLE_DEVICES"}
_FAILURE = re.compile(
    r"ggml_cuda_init: failed to initialize .*|cudaMemGetInfo failed \(.*\)|ggml_vulkan: Error: .*"
    r"|ggml_metal_device_init: error: .*|failed to load \S*ggml-(?:cuda|hip|vulkan|metal|sycl)\S*: .*"
)


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    megabytes: int
    free_megabytes: int
    is_integrated: bool = False

    def __str__(self) -> str:
        return f"{self.name}: {self.description}, {self.free_megabytes:,} of {self.megabytes:,} MB free"

    @property
    def backend(self) -> str:
        return self.name.rstrip("0123456789")

    def shares_ram(self, memory: Memory) -> bool:
        """CUDA does not say so, but such a GPU reports all of the machine's memory as its own."""
        return self.is_integrated or self.backend in ("MTL", "Metal") or self.megabytes == memory.physical // MB

    def name_in(self, env: Mapping[str, str]) -> str:
        """Its name with no GPU hidden. Each process numbers from 0 those that its variables let it see."""
        visible = env.get(_VISIBLE.get(self.backend, ""), "").replace(",", " ").split()
        names = {f"{self.backend}{number}": f"{self.backend}{real}" for number, real in enumerate(visible)}
        return names.get(self.name, self.name)


def gpus_in(listing: str) -> list[Device]:
    """Read the output of `--list-devices`."""
    integrated = [f"Vulkan{number}" for number in _INTEGRATED.findall(listing)]
    listed = _LISTED.findall(listing)
    devices = [Device(name, text, int(size), int(free), name in integrated) for name, text, size, free in listed]
    return [device for device in devices if device.megabytes and not device.name.startswith(_NOT_GPUS)]


def gpu_failure_in(log: str) -> str | None:
    """Why a backend that the binary has could not start, in its own words."""
    found = _FAILURE.search(log)
    return found[0].strip() if found else None


def gpus_used(gpus: Sequence[Device], chosen: Sequence[str] | None, args: Sequence[str]) -> list[Device]:
    """`chosen` is the `devices` key."""
    if value_of(args, *LAYER_FLAGS) == "0":
        return []
    words = ",".join(chosen) if chosen is not None else value_of(args, *DEVICE_FLAGS)
    if words is not None:
        return [gpu for gpu in gpus if gpu.name.lower() in words.lower().split(",")]
    # Left to itself, the server uses an integrated GPU only if there is no other, and a card under its first backend.
    gpus = [gpu for gpu in gpus if not gpu.is_integrated] or gpus[:1]
    backends = {gpu.description: gpu.backend for gpu in reversed(gpus)}
    return [gpu for gpu in gpus if gpu.backend == backends[gpu.description]]


def placements(
    replicas: int, gpus: Sequence[Device], chosen: Sequence[str] | None, args: Sequence[str], cores: int
) -> list[list[str]]:
    """The flags that give each replica its share. `chosen` is the `devices` key; the user's `args` prevail."""
    known = [gpu.name for gpu in gpus]
    names = [name for word in chosen or () for name in word.split(",") if name.lower() not in CPU_ONLY]
    if unknown := [name for name in names if name not in known]:
        hint = suggest(unknown[0], [*known, "cpu"])
        raise SetupError(f"llama-server has no device `{unknown[0]}`. {hint} `warmslot doctor` lists the devices.")

    used = gpus_used(gpus, chosen, args)
    if not used:
        flags = ["--device", "none"] if chosen is not None else []
        if replicas > 1 and not value_of(args, *THREAD_FLAGS):
            flags += ["--threads", str(max(cores // replicas, 1))]
        return [flags] * replicas
    if not names and (replicas == 1 or value_of(args, *DEVICE_FLAGS, "-ts", "--tensor-split", "-mg", "--main-gpu")):
        return [[]] * replicas
    names = names or [gpu.name for gpu in used]
    shares = [names[number::replicas] or [names[number % len(names)]] for number in range(replicas)]
    return [["--device", ",".join(share)] for share in shares]
