"""Which models to load and unload. No I/O, and time is an argument.

Models load in the order in which they were asked for, one at a time, since each server sizes itself by the
memory that it finds free. One that must make way first has a turn several times as long as its swap, so that
alternating traffic spends most of its time being served.
"""

import enum
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

Needs: TypeAlias = Mapping[frozenset[str], int]
"""Bytes, by the devices among which they may be spread."""

STAY_SWAPS = 4
MIN_STAY_SECONDS = 1.0
MAX_GRACE_SECONDS = 2.0
"""An idle model's turn ends early, but not in the gap between two calls of an agent."""


class State(enum.Enum):
    UNLOADED = enum.auto()
    LOADING = enum.auto()
    LOADED = enum.auto()
    UNLOADING = enum.auto()


@dataclass(eq=False, kw_only=True)
class ModelState:
    size: int = 0
    needs: Needs = field(default_factory=dict)
    pinned: bool = False
    unload_after: float | None = None

    state: State = State.UNLOADED
    users: int = 0
    loaded_at: float = 0.0
    last_used: float = 0.0
    swap_seconds: float = 0.0

    had_short_gap: bool = True
    """Whether its last idle spell was short, so that the next is worth waiting out."""
    waiting_since: float | None = None
    """When the oldest request that waits for this model arrived."""

    dismissed: bool = False
    """It must be unloaded whatever the traffic: the operator said so, or its configuration changed."""

    closed: bool = False
    """New requests wait, so that the running ones can end."""

    def ask(self, now: float) -> None:
        if not self.users and self.waiting_since is None and self.swap_seconds:
            self.had_short_gap = now - self.last_used <= self._grace_seconds

    @property
    def min_stay_ends(self) -> float:
        full = self.loaded_at + max(STAY_SWAPS * self.swap_seconds, MIN_STAY_SECONDS)
        return full if self.users else min(full, self.last_used + self._grace_seconds * self.had_short_gap)

    @property
    def _grace_seconds(self) -> float:
        return min(self.swap_seconds / 2, MAX_GRACE_SECONDS)

    @property
    def expires(self) -> float:
        is_unused = not self.users and self.waiting_since is None
        return self.last_used + self.unload_after if self.unload_after and is_unused else math.inf


@dataclass(frozen=True)
class Budget:
    models: float = math.inf
    memory: float = math.inf

    devices: Mapping[str, int] = field(default_factory=dict)
    """The bytes that each GPU, and RAM, has for models."""

    def holds(self, models: Collection[ModelState]) -> bool:
        return self._allows(models) and not self._full_devices(models)

    def is_in_the_way(self, model: ModelState, models: Collection[ModelState]) -> bool:
        """Whether it takes something of which these models together lack some."""
        full = self._full_devices(models)
        return not self._allows(models) or any(devices & full for devices in model.needs)

    def _allows(self, models: Collection[ModelState]) -> bool:
        return len(models) <= self.models and sum(model.size for model in models) <= self.memory

    def _full_devices(self, models: Collection[ModelState]) -> frozenset[str]:
        """Only a model that is still to load can lack room: the loaded ones have theirs."""
        wanted = {devices for model in models if model.state is State.UNLOADED for devices in model.needs}
        needs = [need for model in models for need in model.needs.items()]
        full: set[str] = set()
        for devices in wanted:
            taken = sum(size for others, size in needs if others & devices)
            if taken > sum(self.devices.get(name, math.inf) for name in devices):
                full |= devices
        return frozenset(full)


@dataclass
class Decision:
    close: set[ModelState] = field(default_factory=set)
    """To be unloaded as soon as their requests have ended."""

    load: ModelState | None = None
    review_at: float = math.inf


def decide(models: Collection[ModelState], budget: Budget, now: float) -> Decision:
    loaded = [model for model in models if model.state is State.LOADED]
    decision = Decision({model for model in loaded if model.dismissed or model.expires <= now})
    staying = [model for model in loaded if model not in decision.close]
    decision.review_at = min((model.expires for model in staying), default=math.inf)
    if any(model.state is State.LOADING for model in models):
        return decision

    wanted = [model for model in models if model.state is State.UNLOADED and model.waiting_since is not None]
    newcomers = sorted(wanted, key=lambda model: model.waiting_since or 0)[:1]
    for model in sorted((model for model in staying if not model.pinned), key=_dispensability):
        # A model that is over the budget by itself still runs, alone.
        is_alone = not newcomers and sum(not other.pinned for other in staying) == 1
        if is_alone or budget.holds([*staying, *newcomers]):
            break
        if not budget.is_in_the_way(model, [*staying, *newcomers]):
            continue
        staying.remove(model)
        if model.closed or model.min_stay_ends <= now:
            decision.close.add(model)
        else:
            decision.review_at = min(decision.review_at, model.min_stay_ends)

    present = [model for model in models if model.state is not State.UNLOADED]
    if newcomers and (len(present) == len(staying) or budget.holds([*present, *newcomers])):
        decision.load = newcomers[0]
    return decision


def _dispensability(model: ModelState) -> tuple[bool, bool, float]:
    return not model.closed, bool(model.users), model.last_used
