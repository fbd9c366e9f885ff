"""The memory that a model's servers take on each device: as estimated, and then as their logs tell."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from warmslot.config.schema import ModelConfig
from warmslot.launch import fit
from warmslot.launch.command_line import environment
from warmslot.llamacpp import sizing
from warmslot.llamacpp.devices import MB, RAM, Device, gpus_used
from warmslot.llamacpp.flags import UserFlags
from warmslot.llamacpp.load_report import LoadReport
from warmslot.models.swap_policy import Needs
from warmslot.platform.machine import Memory
from warmslot.provision.weights import Weights

DRIVER_BYTES = 300 * MB
"""What a process takes on a GPU beside the buffers that it logs. A guess."""


@dataclass
class Footprint:
    room: dict[str, int] = field(default_factory=dict)
    """The bytes that each of its devices had for models when it was asked."""

    least: Needs = field(default_factory=dict)
    """What it needs to load with every layer where it belongs."""

    held: Needs = field(default_factory=dict)
    """What it has while it is loaded."""

    _names: Mapping[str, str] = field(default_factory=dict)
    _shares_ram: bool = False
    _is_fixed: bool = False

    @classmethod
    def estimate(cls, config: ModelConfig, weights: Weights, listed: Sequence[Device], memory: Memory) -> Self:
        args = UserFlags.parse(config.args).passed
        if "--rpc" in args:
            return cls()
        env = environment(config.env)
        gpus = gpus_used(listed, config.devices, args)
        room = {gpu.name_in(env): max(gpu.free_megabytes * MB - fit.MARGIN, 0) for gpu in gpus}
        layout = fit.least_layout(config, weights, args)
        size = config.memory or config.replicas * sizing.loaded_bytes(weights.size, layout, weights.metadata, args)
        on_gpus = min(size, sum(max(gpu.megabytes * MB - fit.MARGIN, 0) for gpu in gpus))
        shares_ram = any(gpu.shares_ram(memory) for gpu in gpus)
        least = {frozenset(room): on_gpus, frozenset([RAM]): size if shares_ram else size - on_gpus}
        least = {devices: size for devices, size in least.items() if size}
        names = {gpu.name: gpu.name_in(env) for gpu in listed}
        return cls(room | {RAM: fit.usable(memory)}, least, least, names, shares_ram, bool(config.layout.capacity))

    def measure(self, reports: Sequence[LoadReport]) -> None:
        if not (self.room and all(report.memory for report in reports)):
            return
        sizes = Counter[str]()
        for name, size in (item for report in reports for item in report.memory.items()):
            if name in self._names:
                sizes[self._names[name]] += size + DRIVER_BYTES
            if name not in self._names or self._shares_ram:
                sizes[RAM] += size
        self.held = {frozenset([name]): size for name, size in sizes.items()}
        if any(report.excess_tokens and report.gpu_layers < report.layers for report in reports):
            return  # It would have taken more, had there been room.
        measured = {devices: sum(sizes[name] for name in devices) for devices in self.least}
        # A server that chooses its context may have taken more than it needs.
        self.least = measured if self._is_fixed else {key: min(size, self.least[key]) for key, size in measured.items()}
