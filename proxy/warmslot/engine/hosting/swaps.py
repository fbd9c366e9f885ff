"""Which models to load and unload. No I/O, and time is an argument.

Models load in the order in which they were asked for, one at a time, since each server sizes itself by the
memory that it finds free. One that must make way first has a turn several times as long as its swap, so that
alternating traffic spends most of its time being served.
"""

import enum
import math
from collections.abc import Collection
from dataclasses import dataclass, field

TURN_SWAPS = 4
MIN_TURN_SECONDS = 1.0
MAX_LINGER_SECONDS = 2.0
"""An idle model's turn ends early, but not in the gap between two calls of an agent."""


class State(enum.Enum):
    UNLOADED = enum.auto()
    LOADING = enum.auto()
    LOADED = enum.auto()
    UNLOADING = enum.auto()


@dataclass(eq=False, kw_only=True)
class Tenant:
    size: int = 0
    pinned: bool = False
    unload_after: float | None = None

    state: State = State.UNLOADED
    users: int = 0
    loaded_at: float = 0.0
    last_used: float = 0.0
    swap_seconds: float = 0.0

    is_asked_at_once: bool = True
    """Whether its last idle spell was short, so that the next is worth waiting out."""
    waiting_since: float | None = None
    """When the oldest request that waits for this model arrived."""

    dismissed: bool = False
    """It must be unloaded whatever the traffic: the operator said so, or its configuration changed."""

    closed: bool = False
    """New requests wait, so that the running ones can end."""

    def ask(self, now: float) -> None:
        if not self.users and self.waiting_since is None and self.swap_seconds:
            self.is_asked_at_once = now - self.last_used <= self._linger_seconds

    @property
    def turn_ends(self) -> float:
        full = self.loaded_at + max(TURN_SWAPS * self.swap_seconds, MIN_TURN_SECONDS)
        return full if self.users else min(full, self.last_used + self._linger_seconds * self.is_asked_at_once)

    @property
    def _linger_seconds(self) -> float:
        return min(self.swap_seconds / 2, MAX_LINGER_SECONDS)

    @property
    def expires(self) -> float:
        is_unused = not self.users and self.waiting_since is None
        return self.last_used + self.unload_after if self.unload_after and is_unused else math.inf


@dataclass(frozen=True)
class Room:
    models: float = math.inf
    memory: float = math.inf

    def holds(self, tenants: Collection[Tenant]) -> bool:
        return len(tenants) <= self.models and sum(tenant.size for tenant in tenants) <= self.memory


@dataclass
class Decision:
    close: set[Tenant] = field(default_factory=set)
    """To be unloaded as soon as their requests have ended."""

    load: Tenant | None = None
    review_at: float = math.inf


def decide(tenants: Collection[Tenant], room: Room, now: float) -> Decision:
    loaded = [tenant for tenant in tenants if tenant.state is State.LOADED]
    decision = Decision({tenant for tenant in loaded if tenant.dismissed or tenant.expires <= now})
    staying = [tenant for tenant in loaded if tenant not in decision.close]
    decision.review_at = min((tenant.expires for tenant in staying), default=math.inf)
    if any(tenant.state is State.LOADING for tenant in tenants):
        return decision

    wanted = [tenant for tenant in tenants if tenant.state is State.UNLOADED and tenant.waiting_since is not None]
    newcomers = sorted(wanted, key=lambda tenant: tenant.waiting_since or 0)[:1]
    for tenant in sorted((tenant for tenant in staying if not tenant.pinned), key=_dispensability):
        # A model that is over the budget by itself still runs, alone.
        is_alone = not newcomers and sum(not other.pinned for other in staying) == 1
        if is_alone or room.holds([*staying, *newcomers]):
            break
        staying.remove(tenant)
        if tenant.closed or tenant.turn_ends <= now:
            decision.close.add(tenant)
        else:
            decision.review_at = min(decision.review_at, tenant.turn_ends)

    present = [tenant for tenant in tenants if tenant.state is not State.UNLOADED]
    if newcomers and (len(present) == len(staying) or room.holds([*present, *newcomers])):
        decision.load = newcomers[0]
    return decision


def _dispensability(tenant: Tenant) -> tuple[bool, bool, float]:
    return not tenant.closed, bool(tenant.users), tenant.last_used
