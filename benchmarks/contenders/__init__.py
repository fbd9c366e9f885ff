"""Who replays the workloads. A contender may have several settings, of which the tables show the best."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeAlias

from benchmarks.contenders.bare import Bare
from benchmarks.contenders.base import Contender
from benchmarks.contenders.proxy import Warmslot
from benchmarks.rig import Rig

__all__ = ["CONTENDERS", "Contender", "Entrant"]

Entrant: TypeAlias = Callable[[Rig, Path], Contender]

CONTENDERS: dict[str, dict[str, Entrant]] = {
    "warmslot": {"": Warmslot},
    "bare": {"": Bare},
    "tuned": {f"-sps {value}": partial(Bare, tuning=["-sps", value]) for value in ("0", "0.9", "0.99")},
}
