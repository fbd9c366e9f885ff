"""The loader's record of one model: its state, and the requests that use it or wait for it."""

import asyncio
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from warmslot.file_watch import Stamps
from warmslot.models.local import LocalDeployment
from warmslot.models.swap_policy import ModelState, Needs, State


class User(NamedTuple):
    arrived: float
    is_background: bool


@dataclass(eq=False, kw_only=True)
class Entry(ModelState):
    deployment: LocalDeployment
    waiters: dict[asyncio.Future[None], User] = field(default_factory=dict)
    unloaded: asyncio.Event = field(default_factory=asyncio.Event)
    failed_at: float = -math.inf
    failed_files: Stamps = field(default_factory=dict)

    def refresh(self, needs: Needs) -> None:
        """Take in what has changed since the last decision."""
        deployment = self.deployment
        self.size = deployment.size
        self.needs = needs
        self.pinned = deployment.config.pinned
        self.unload_after = deployment.config.unload_after
        self.dismissed |= deployment.is_outdated or (deployment.is_retired and not self.waiters)
        first = min(self.waiters.values(), key=lambda user: (user.is_background, user.arrived), default=None)
        self.waiting_since = first.arrived if first else None
        self.waits_in_background = bool(first and first.is_background)

    def enter(self, user: User) -> None:
        self.users += 1
        self.background_users += user.is_background

    def take_waiters(self) -> dict[asyncio.Future[None], User]:
        waiters = self.waiters
        self.waiters = {}
        return {waiter: user for waiter, user in waiters.items() if not waiter.done()}

    def admit(self) -> None:
        for waiter, user in self.take_waiters().items():
            self.enter(user)
            waiter.set_result(None)

    def vacate(self) -> None:
        self.state = State.UNLOADED
        self.unloaded.set()
        self.unloaded.clear()
