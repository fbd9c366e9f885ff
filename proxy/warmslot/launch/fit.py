"""Choosing how large a KV cache may be, so that a model has a useful context and the machine has memory for it.

The server's `--fit` knows a model's memory exactly, so it chooses wherever it can. But it goes down to 4,096 tokens,
keeps that even if memory is short, and knows nothing of a cgroup, other servers or the snapshots in RAM.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from warmslot.config.schema import GB, ModelConfig
from warmslot.llamacpp import sizing
from warmslot.llamacpp.devices import MB, Device
from warmslot.llamacpp.flags import LAYER_FLAGS, UserFlags, number_of, value_of
from warmslot.llamacpp.layout import Layout
from warmslot.platform.machine import MODELS_SHARE, Memory
from warmslot.provision.weights import Weights

FIT_CONTEXT = ("--fit-ctx", "-fitc")
FIT_TARGET = ("--fit-target", "-fitt")
MARGIN = GB
"""What `--fit` leaves free on each device."""
FEWEST_TOKENS = 512
PAGED_SHARE = 0.25
"""Of memory, for the KV cache of a model whose weights don't fit anyway, and are read from disk as they are needed."""


@dataclass(frozen=True)
class Fit:
    layout: Layout

    floor: int = 0
    """The least context, if the server chooses it."""

    flags: list[str] = field(default_factory=list)

    wanted: int = 0
    """The context that it should have had, if memory is too small for that."""


def least_layout(config: ModelConfig, weights: Weights, args: Sequence[str]) -> Layout:
    """The configured layout, or else the smallest that the server may choose."""
    layout = config.layout
    if layout.capacity:
        return layout
    trained = sizing.trained_context(weights.metadata)
    takes_all = UserFlags.parse(config.args).wants_full_context or not _fit_is_on(args)
    floor = trained if takes_all else min(number_of(args, *FIT_CONTEXT, default=config.min_context), trained)
    return layout.with_context(floor)


def usable(memory: Memory) -> int:
    """All but what the system and Warmslot need."""
    return memory.limit - min(MARGIN, memory.limit // 8)


def fit(
    config: ModelConfig, weights: Weights, args: Sequence[str], gpus: Sequence[Device], memory: Memory, taken: int
) -> Fit:
    """`gpus` are those that it uses, and `taken` is the RAM that other models have."""
    layout = config.layout
    least = least_layout(config, weights, args)
    if not least.capacity or value_of(args, "-c", "--ctx-size"):  # A plugin may have set it.
        return Fit(layout)
    wanted = least.capacity // least.streams
    vram = sum(gpu.megabytes * MB - MARGIN for gpu in gpus if not gpu.shares_ram(memory))
    everything = (usable(memory) - taken + vram) // config.replicas
    spare = max(int(memory.limit * MODELS_SHARE) - taken, 0) // config.replicas
    is_exact = sizing.is_exact(weights.metadata)

    def tokens_in(room: float) -> int:
        tokens = sizing.tokens_in(math.inf if "--rpc" in args else room, layout, weights.metadata, args)
        return max(tokens, FEWEST_TOKENS)

    beside_weights = everything - weights.size * (1 + sizing.BUFFERS)
    most = tokens_in(beside_weights if weights.size < everything else everything * PAGED_SHARE)
    if layout.capacity:
        # The user may know better than an estimate, unless the KV cache alone is too much.
        is_hopeless = is_exact and tokens_in(everything) < wanted
        return Fit(layout.with_context(most), wanted=wanted) if is_hopeless else Fit(layout)

    floor = min(wanted, most)
    flags = [FIT_CONTEXT[0], str(floor)]
    if not (gpus or "--rpc" in args):
        margin = max((memory.physical - spare) // MB, number_of(args, *FIT_TARGET))
        flags += [FIT_TARGET[0], str(margin)]
    elif 0 < len(gpus) < config.replicas:  # The first to start would leave the others no room.
        sharers = math.ceil(config.replicas / len(gpus))
        margin = min(gpu.megabytes for gpu in gpus) * (sharers - 1) // sharers + MARGIN // MB
        flags += [FIT_TARGET[0], str(max(margin, number_of(args, *FIT_TARGET)))]
    chosen = Fit(layout, floor, flags, wanted=wanted if floor < wanted else 0)

    # With these flags `--fit` is off, or watches only a GPU while the KV cache fills RAM.
    in_ram = value_of(args, *LAYER_FLAGS) == "0" or {"-nkvo", "--no-kv-offload"} & set(args)
    if is_exact and (in_ram or not _fit_is_on(args)):
        context = max(floor, tokens_in(spare + (0 if in_ram else vram) - weights.size))
        if context < sizing.trained_context(weights.metadata):
            return replace(chosen, layout=layout.with_context(context), floor=0, flags=[])
    return chosen


def _fit_is_on(args: Sequence[str]) -> bool:
    return value_of(args, "-fit", "--fit") not in ("off", "false", "disabled", "0")
