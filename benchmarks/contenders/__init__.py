"""Who replays the workloads. A contender may have several settings, of which the tables show the best."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeAlias

from benchmarks.contenders.bare import Bare
from benchmarks.contenders.base import Contender, UnableError
from benchmarks.contenders.gateways import Gateway
from benchmarks.contenders.proxy import Warmslot
from benchmarks.contenders.python_server import PythonServer
from benchmarks.rig import Rig

__all__ = ["CONTENDERS", "PEERS", "Contender", "Entrant", "UnableError"]

Entrant: TypeAlias = Callable[[Rig, Path], Contender]

GATEWAYS = ("sglang-router", "smg", "litellm")
PEERS = (*GATEWAYS, "llama-cpp-python")

CONTENDERS: dict[str, dict[str, Entrant]] = {
    "warmslot": {"": Warmslot},
    "bare": {"": Bare},
    "tuned": {f"-sps {value}": partial(Bare, tuning=["-sps", value]) for value in ("0", "0.9", "0.99")},
    **{name: {"": partial(Gateway, name=name)} for name in GATEWAYS},
    "llama-cpp-python": {"": PythonServer},
}
