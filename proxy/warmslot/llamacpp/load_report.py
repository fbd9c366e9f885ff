"""Where a server has put its model, as the log of its start tells."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from warmslot.llamacpp.devices import MB, RAM
from warmslot.llamacpp.sizing import CELL_PADDING

_FIT_ENDS = "fitting params to free memory took"
_DEVICE = re.compile(r"using device (\S+) \((.*)\) \([^()]*\) - \d+ MiB free")
_BUFFER = re.compile(r": +(\S+) +(model|KV|RS|LoRA|output|compute) buffer size = +([\d.]+) MiB")
_LAYERS = re.compile(r"offloaded (\d+)/(\d+) layers")
_CELLS = re.compile(r"llama_kv_cache\w*: size = +([\d.]+) MiB \( *(\d+) cells")
_SHORTFALL = re.compile(r"need to (?:reduce device memory by|use) (\d+) MiB")
_SAVED = re.compile(r"context size reduced from \d+ to \d+ -> need (\d+) MiB less")
_OVERFLOWING = re.compile(r" layers \( *(\d+) overflowing\)")


@dataclass(frozen=True)
class LoadReport:
    gpus: dict[str, str] = field(default_factory=dict)
    """The description of each that it uses, by its name."""

    layers: int = 0
    gpu_layers: int = 0

    split_layers: int = 0
    """Of those on a GPU, the ones whose experts are on the CPU."""

    memory: Counter[str] = field(default_factory=Counter)
    """Bytes on each GPU, and in `RAM`. Empty if the log does not say."""

    kv_bytes: int = 0

    excess_tokens: float | None = None
    """How much less context would have let the GPUs hold all. None unless `--fit` has moved something off them."""

    @classmethod
    def of(cls, lines: Sequence[str]) -> Self:
        # Some builds log each trial of `--fit` as if it were a load.
        fitting, _, load = "\n".join(lines).rpartition(_FIT_ENDS)
        gpus = dict(_DEVICE.findall(load))
        memory = Counter[str]()
        kv_bytes = 0
        for buffer, kind, megabytes in _buffers(load):
            memory[_holder(buffer, gpus)] += round(megabytes * MB)
            kv_bytes += round(megabytes * MB) if kind in ("KV", "RS") else 0
        # A build that could use a GPU counts layers as offloaded even with none. A second count is a draft model's.
        layers = _LAYERS.search(load) if gpus else None
        return cls(
            gpus,
            layers=int(layers[2]) if layers else 0,
            gpu_layers=int(layers[1]) if layers else 0,
            split_layers=sum(map(int, _OVERFLOWING.findall(fitting))),
            memory=memory,
            kv_bytes=kv_bytes,
            excess_tokens=_excess_tokens(fitting, load),
        )

    def __str__(self) -> str:
        if not self.gpus:
            return "CPU"
        names = " and ".join(f"{name} ({description})" for name, description in self.gpus.items())
        return f"{names}, {self.gpu_layers} of {self.layers} layers"

    def context_for_all(self, context: int) -> int:
        """The context at which the GPUs would hold every layer, given the one it has. 0 if there is none."""
        return max(int(context - (self.excess_tokens or 0)) // CELL_PADDING * CELL_PADDING, 0)


def _buffers(load: str) -> list[tuple[str, str, float]]:
    """A compute buffer may be logged again when it is resized."""
    found = [(buffer, kind, float(megabytes)) for buffer, kind, megabytes in _BUFFER.findall(load)]
    computing = {entry[0]: entry for entry in found if entry[1] == "compute"}
    return [entry for entry in found if entry[1] != "compute"] + list(computing.values())


def _holder(buffer: str, gpus: dict[str, str]) -> str:
    """Buffers have such names as CUDA0, MTL0_Mapped and RPC0[host:port], or CUDA_Host and CPU_REPACK in RAM."""
    name = re.split(r"[_\[]", buffer)[0]
    return name if name in gpus and not buffer.endswith("_Host") else RAM


def _excess_tokens(fitting: str, load: str) -> float | None:
    shortfall = _SHORTFALL.search(fitting)
    cache = _CELLS.search(load)  # A sliding window's comes second, and does not grow with the context.
    if not (shortfall and cache and float(cache[1])) or "failed to fit" in fitting:
        return None
    saved = _SAVED.search(fitting)
    megabytes = int(shortfall[1]) + 1 - (int(saved[1]) if saved else 0)  # The log rounds down.
    return max(megabytes, 1) * int(cache[2]) / float(cache[1])
