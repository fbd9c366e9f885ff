"""Which models to load and unload. No I/O, and time is an argument.

Models load in the order in which they were asked for, one at a time, since each server sizes itself by the
memory that it finds free. One that must make way first has a turn several times as long as its swap, so that
alternating traffic spends most of its time being served. Background requests come last, get no such turn
against others, and displace no model that others are using.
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
KEPT_SWAPS = 20
MIN_KEPT_SECONDS = 10.0
MAX_KEPT_SECONDS = 300.0
"""After a request, its model is kept from background ones for that many times its swap, within these bounds."""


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

    background_users: int = 0
    waits_in_background: bool = False
    """Whether only background requests wait for it."""
    foreground_at: float = -math.inf
    """When a request that is no background one last ended."""

    dismissed: bool = False
    """It must be unloaded whatever the traffic: the operator said so, or its configuration changed."""

    closed: bool = False
    """New requests wait, so that the running ones can end."""

    def ask(self, now: float) -> None:
        if not self.users and self.waiting_since is None and self.swap_seconds:
            self.had_short_gap = now - self.last_used <= self._grace_seconds

    def stay_ends(self, now: float, *, for_background: bool) -> float:
        """When it must make way for another model."""
        turn_ends = now if self.closed else self.min_stay_ends
        if for_background:
            return max(turn_ends, self.kept_until)
        serves_only_background = self.users and self.kept_until <= now
        return now if serves_only_background else turn_ends

    @property
    def is_needed_now(self) -> bool:
        """Whether a request that is no background one waits for it."""
        return self.waiting_since is not None and not self.waits_in_background

    @property
    def kept_until(self) -> float:
        if self.users > self.background_users or self.is_needed_now:
            return math.inf
        return self.foreground_at + min(max(KEPT_SWAPS * self.swap_seconds, MIN_KEPT_SECONDS), MAX_KEPT_SECONDS)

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

    hurry: set[ModelState] = field(default_factory=set)
    """Those of them whose background requests must step aside, as someone waits for the room."""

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
    newcomers = sorted(wanted, key=lambda model: (model.waits_in_background, model.waiting_since))[:1]
    for_background = any(model.waits_in_background for model in newcomers)
    movable = [model for model in staying if not model.pinned]
    for model in sorted(movable, key=lambda model: _dispensability(model, now, for_background=for_background)):
        # A model that is over the budget by itself still runs, alone.
        is_alone = not newcomers and sum(not other.pinned for other in staying) == 1
        if is_alone or budget.holds([*staying, *newcomers]):
            break
        if not budget.is_in_the_way(model, [*staying, *newcomers]):
            continue
        staying.remove(model)
        stay_ends = model.stay_ends(now, for_background=for_background)
        if stay_ends > now:
            decision.review_at = min(decision.review_at, stay_ends)
            continue
        decision.close.add(model)
        if newcomers and not for_background:
            decision.hurry.add(model)

    present = [model for model in models if model.state is not State.UNLOADED]
    if newcomers and (len(present) == len(staying) or budget.holds([*present, *newcomers])):
        decision.load = newcomers[0]
    return decision


def _dispensability(model: ModelState, now: float, *, for_background: bool) -> tuple[bool, bool, bool, bool, float]:
    is_kept = for_background and model.kept_until > now
    return is_kept, not model.closed, model.users > model.background_users, bool(model.users), model.last_used
