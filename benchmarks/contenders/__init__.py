"""Who replays the workloads. A contender may have several settings, of which the tables show the best."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeAlias

from benchmarks.contenders.bare import Bare
from benchmarks.contenders.base import Contender, UnableError
from benchmarks.contenders.gateways import Gateway
from benchmarks.contenders.ollama import Ollama
from benchmarks.contenders.proxy import Warmslot
from benchmarks.contenders.python_server import PythonServer
from benchmarks.rig import Rig

__all__ = ["CONTENDERS", "GATEWAYS", "PEERS", "Contender", "Entrant", "UnableError", "tunings"]

Entrant: TypeAlias = Callable[[Rig, Path], Contender]

GATEWAYS = ("sglang-router", "smg", "litellm")
PEERS = ("ollama", "llama-cpp-python", *GATEWAYS)

SIMILARITIES = [f"-sps {value}" for value in ("0", "0.9")]
CHECKPOINTING = ["--checkpoint-min-step 0", "--checkpoint-min-step 0 -sps 0.9"]
FULL_WINDOWS = ["--swa-full", "--swa-full -sps 0.9"]


def tunings(model: str) -> list[str]:
    """The settings that can make a difference to that kind of model."""
    flags = {"hybrid": CHECKPOINTING, "sliding-window": CHECKPOINTING + FULL_WINDOWS}.get(model, [])
    return [f"tuned {one}" for one in (*SIMILARITIES, *flags)]


CONTENDERS: dict[str, dict[str, Entrant]] = {
    "warmslot": {"": Warmslot},
    "bare": {"": Bare},
    "tuned": {flags: partial(Bare, tuning=flags.split()) for flags in (*SIMILARITIES, *CHECKPOINTING, *FULL_WINDOWS)},
    **{name: {"": partial(Gateway, name=name)} for name in GATEWAYS},
    "ollama": {"": Ollama, "OLLAMA_MULTIUSER_CACHE=1": partial(Ollama, multiuser=True)},
    "llama-cpp-python": {"": PythonServer},
}
