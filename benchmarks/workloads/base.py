"""A workload: a script, and what it needs to run on."""

from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks.rig import Rig
from benchmarks.scene import Scene

TURNS = 5
"""How many turns follow a conversation's opening."""
TURN_TOKENS = 40


@dataclass(frozen=True)
class Workload:
    script: Callable[[Scene], None]
    rig: Rig = field(default_factory=Rig)
