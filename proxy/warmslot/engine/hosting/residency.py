"""Loading and unloading models as `swaps` decides, and holding requests meanwhile."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from warmslot.config.schema import Config
from warmslot.engine.hosting.local import LocalDeployment
from warmslot.engine.hosting.swaps import Room, State, Tenant, decide
from warmslot.engine.turns.runner import Runner
from warmslot.errors import SetupError
from warmslot.slots.store import SnapshotStore
from warmslot.tasks import Tasks

log = logging.getLogger(__name__)

FAILURE_SECONDS = 5
"""A model that failed to load is not tried again for this long, since each try may unload another."""


@dataclass(eq=False, kw_only=True)
class _Resident(Tenant):
    deployment: LocalDeployment
    waiters: dict[asyncio.Future[None], float] = field(default_factory=dict)
    unloaded: asyncio.Event = field(default_factory=asyncio.Event)
    failed_at: float = -math.inf


class Residency:
    def __init__(self, store: SnapshotStore) -> None:
        self._store = store
        self._room = Room()
        self._residents: dict[LocalDeployment, _Resident] = {}
        self._loads, self._unloads = Tasks(), Tasks()
        self._timer: asyncio.TimerHandle | None = None
        self._stopped = False
        self._is_settled = False
        """Whether nothing waits for a model to fall idle."""
        self.on_first_load: Callable[[Runner], None] = lambda runner: None

    def configure(self, config: Config) -> None:
        self._room = Room(config.max_loaded_models or math.inf, config.memory_budget or math.inf)
        for resident in self._residents.values():
            resident.failed_at = -math.inf
        self._review()

    def state(self, deployment: LocalDeployment) -> State:
        return self._residents[deployment].state if deployment in self._residents else State.UNLOADED

    def has_room(self, deployment: LocalDeployment) -> bool:
        present = {other for other in self._residents if self.state(other) is not State.UNLOADED} | {deployment}
        return len(present) == 1 or self._room.holds([Tenant(size=other.size) for other in present])

    @contextlib.asynccontextmanager
    async def using(self, deployment: LocalDeployment) -> AsyncIterator[Runner]:
        """Raises `SetupError` if the model does not load."""
        await deployment.prepare()  # Its size is known only then.
        if not (resident := self._residents.get(deployment)):
            resident = self._residents[deployment] = _Resident(deployment=deployment)
        resident.ask(time.monotonic())
        if resident.state is State.LOADED and not (resident.closed or deployment.is_outdated):
            resident.users += 1
        else:
            await self._wait(resident)
        try:
            assert deployment.runner
            yield deployment.runner
        finally:
            self._leave(resident)

    async def unload(self, deployment: LocalDeployment) -> None:
        """Let its running requests end first. Any that wait will load it again."""
        if (resident := self._residents.get(deployment)) and resident.state is not State.UNLOADED:
            resident.dismissed = True
            self._review()
            await resident.unloaded.wait()

    async def stop(self) -> None:
        self._stopped = True
        await self._loads.cancel()
        await asyncio.gather(self._unloads.wait(), *(deployment.unload() for deployment in self._residents))

    async def _wait(self, resident: _Resident) -> None:
        if time.monotonic() < resident.failed_at + FAILURE_SECONDS:
            raise SetupError(resident.deployment.failure)
        waiter = asyncio.get_running_loop().create_future()
        resident.waiters[waiter] = time.monotonic()
        self._review()
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled() and not waiter.exception():
                self._leave(resident)
            else:
                resident.waiters.pop(waiter, None)
                self._review()
            raise

    def _leave(self, resident: _Resident) -> None:
        resident.users -= 1
        resident.last_used = time.monotonic()
        if not (resident.users or self._is_settled):
            self._review()

    def _review(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._stopped:
            return
        for deployment, resident in list(self._residents.items()):
            resident.size, resident.pinned = deployment.size, deployment.config.pinned
            resident.unload_after = deployment.config.unload_after
            resident.waiting_since = next(iter(resident.waiters.values()), None)
            resident.dismissed |= deployment.is_outdated or (deployment.is_retired and not resident.waiters)
            if deployment.is_retired and resident.state is State.UNLOADED and not resident.waiters:
                del self._residents[deployment]
        decision = decide(self._residents.values(), self._room, now := time.monotonic())
        for resident in self._residents.values():
            resident.closed = resident in decision.close
            if resident is decision.load:
                resident.state, resident.dismissed = State.LOADING, False
                self._loads.spawn(self._load(resident))
            elif resident.closed and not resident.users:
                resident.state = State.UNLOADING
                self._unloads.spawn(self._unload(resident))
            elif resident.state is State.LOADED and not resident.closed:
                _admit(resident)
        is_awaited = any(resident.waiters or resident.unload_after for resident in self._residents.values())
        self._is_settled = not (is_awaited or decision.close or decision.review_at < math.inf)
        if decision.review_at < math.inf:
            self._timer = asyncio.get_running_loop().call_later(max(decision.review_at - now, 0.01), self._review)

    async def _load(self, resident: _Resident) -> None:
        started = time.monotonic()
        try:
            await resident.deployment.load()
        except Exception as error:
            if not isinstance(error, SetupError):
                log.exception("%s could not be loaded", resident.deployment.name)
            resident.deployment.failure, resident.failed_at = str(error), time.monotonic()
            for waiter in _take_waiters(resident):
                waiter.set_exception(SetupError(str(error)))
            _vacate(resident)
        else:
            resident.state, resident.deployment.failure = State.LOADED, None
            resident.loaded_at = resident.last_used = time.monotonic()
            resident.swap_seconds = resident.loaded_at - started
            _admit(resident)  # Before any other model can claim the room.
            if resident.deployment.runner and resident.deployment.events["load"] == 1:
                self.on_first_load(resident.deployment.runner)
        self._review()

    async def _unload(self, resident: _Resident) -> None:
        try:
            await resident.deployment.unload()
            log.info("%s is unloaded", resident.deployment.name)
        finally:
            _vacate(resident)
            self._review()
        await self._store.flush()


def _take_waiters(resident: _Resident) -> list[asyncio.Future[None]]:
    waiters, resident.waiters = resident.waiters, {}
    return [waiter for waiter in waiters if not waiter.done()]


def _admit(resident: _Resident) -> None:
    for waiter in _take_waiters(resident):
        resident.users += 1
        waiter.set_result(None)


def _vacate(resident: _Resident) -> None:
    resident.state = State.UNLOADED
    resident.unloaded.set()
    resident.unloaded.clear()
