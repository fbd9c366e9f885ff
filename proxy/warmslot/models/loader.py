"""Loading and unloading models as `swap_policy` decides, and holding requests meanwhile."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator
from dataclasses import replace

from warmslot.cache.store import SnapshotStore
from warmslot.config.schema import Config
from warmslot.errors import SetupError
from warmslot.file_watch import stamps_of
from warmslot.llamacpp.devices import RAM
from warmslot.models.entry import Entry, User
from warmslot.models.local import LocalDeployment
from warmslot.models.swap_policy import Budget, Decision, ModelState, Needs, State, decide
from warmslot.plugin import Caller
from warmslot.slots.backend import LocalBackend
from warmslot.tasks import Tasks

log = logging.getLogger(__name__)

FAILURE_SECONDS = 5
"""A model that failed to load is not tried again for this long."""
COSTLY_FAILURE_SECONDS = 600
"""Nor for this long, if another would have to make way and its files have not changed."""
LULL_SECONDS = 30
"""A model must be unused for this long before it is loaded anew with no request in need of that."""


class ModelLoader:
    def __init__(self, store: SnapshotStore) -> None:
        self._store = store
        self._budget = Budget()
        self._entries: dict[LocalDeployment, Entry] = {}
        self._loads = Tasks()
        self._unloads = Tasks()
        self._displaced: list[Entry] = []
        """Those that have made way for the next load."""
        self._timer: asyncio.TimerHandle | None = None
        self._stopped = False
        self._is_settled = False
        """Whether nothing waits for a model to fall idle."""

    @property
    def deployments(self) -> list[LocalDeployment]:
        """Those that have been asked for, and have not both left the configuration and been unloaded."""
        return list(self._entries)

    def configure(self, config: Config) -> None:
        self._budget = replace(
            self._budget, models=config.max_loaded_models or math.inf, memory=config.memory_budget or math.inf
        )
        for entry in self._entries.values():
            entry.failed_at = -math.inf
        self._review()

    def state(self, deployment: LocalDeployment) -> State:
        """A model that only waits for its requests to end counts as unloading."""
        entry = self._entries.get(deployment)
        if not entry:
            return State.UNLOADED
        return State.UNLOADING if entry.state is State.LOADED and entry.dismissed else entry.state

    def has_room(self, deployment: LocalDeployment) -> bool:
        present = {other for other in self._entries if self.state(other) is not State.UNLOADED} | {deployment}
        models = [ModelState(size=one.size, needs=self._needs(one), state=self.state(one)) for one in present]
        return len(present) == 1 or self._budget.holds(models)

    async def size_up(self, deployment: LocalDeployment) -> None:
        """Learn what a model would take, and where. Raises `SetupError` if it is known not to load."""
        await deployment.prepare()
        if self.state(deployment) is not State.UNLOADED:
            return
        await self._vet(deployment)
        # A GPU has the most free before any model is loaded on it.
        known = self._budget.devices
        room = {name: max(size, known.get(name, 0)) for name, size in deployment.footprint.room.items()}
        self._budget = replace(self._budget, devices={**known, **room})

    @contextlib.asynccontextmanager
    async def using(self, deployment: LocalDeployment, caller: Caller | None = None) -> AsyncIterator[LocalBackend]:
        """`caller` is that of a request. Raises `SetupError` if the model does not load."""
        await self.size_up(deployment)
        entry = self._entries.get(deployment)
        if not entry:
            entry = self._entries[deployment] = Entry(deployment=deployment)
        user = User(time.monotonic(), is_background=bool(caller and caller.background))
        entry.ask(user.arrived)
        if entry.state is State.LOADED and not (entry.closed or deployment.is_outdated):
            entry.enter(user)
        else:
            await self._wait(entry, user)
        try:
            assert deployment.local
            yield deployment.local
        finally:
            if caller and not caller.background:
                entry.foreground_at = time.monotonic()
            self._leave(entry, user)

    async def unload(self, deployment: LocalDeployment) -> None:
        """Let its running requests end first. Any that wait will load it again."""
        entry = self._entries.get(deployment)
        if entry and entry.state is not State.UNLOADED:
            entry.dismissed = True
            self._review()
            await entry.unloaded.wait()

    async def restart(self, deployment: LocalDeployment) -> None:
        """Returns once it is unloaded."""
        await self.unload(deployment)
        self._loads.spawn(self._bring_back([deployment]))

    async def backends(self) -> list[LocalBackend]:
        """Of the loaded models, once those that are being unloaded have saved their slots."""
        await self._unloads.wait()
        return [deployment.local for deployment in self._entries if deployment.local]

    async def stop(self) -> None:
        self._stopped = True
        await self._loads.cancel()
        await asyncio.gather(self._unloads.wait(), *(deployment.unload() for deployment in self._entries))

    def _needs(self, deployment: LocalDeployment) -> Needs:
        footprint = deployment.footprint
        return footprint.least if self.state(deployment) is State.UNLOADED else footprint.held

    async def _vet(self, deployment: LocalDeployment) -> None:
        if deployment.failure and (entry := self._entries.get(deployment)):  # Preparing anew clears the failure.
            is_costly = not self.has_room(deployment) and stamps_of(entry.failed_files) == entry.failed_files
            if time.monotonic() < entry.failed_at + (COSTLY_FAILURE_SECONDS if is_costly else FAILURE_SECONDS):
                raise SetupError(deployment.failure)
        try:
            await deployment.vet()
        except SetupError as error:
            deployment.failure = str(error)
            raise
        await deployment.prepare()

    async def _wait(self, entry: Entry, user: User) -> None:
        waiter = asyncio.get_running_loop().create_future()
        entry.waiters[waiter] = user
        self._review()
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled() and not waiter.exception():
                self._leave(entry, user)
            else:
                entry.waiters.pop(waiter, None)
                self._review()
            raise

    def _leave(self, entry: Entry, user: User) -> None:
        entry.users -= 1
        entry.background_users -= user.is_background
        entry.last_used = time.monotonic()
        if entry.users == entry.background_users and not self._is_settled:
            self._review()

    def _review(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._stopped:
            return
        for deployment, entry in list(self._entries.items()):
            entry.refresh(self._needs(deployment))
            if deployment.is_retired and entry.state is State.UNLOADED and not entry.waiters:
                del self._entries[deployment]
        now = time.monotonic()
        decision = decide(self._entries.values(), self._budget, now)
        for entry in self._entries.values():
            self._carry_out(decision, entry, now)
        is_awaited = any(entry.waiters or entry.unload_after for entry in self._entries.values())
        self._is_settled = not (is_awaited or decision.close or decision.review_at < math.inf)
        if decision.review_at < math.inf:
            self._timer = asyncio.get_running_loop().call_later(max(decision.review_at - now, 0.01), self._review)

    def _carry_out(self, decision: Decision, entry: Entry, now: float) -> None:
        entry.closed = entry in decision.close
        if backend := entry.deployment.local:
            backend.slots.displace_background(is_on=entry in decision.hurry)
        if entry is decision.load:
            entry.state = State.LOADING
            entry.dismissed = False
            self._loads.spawn(self._load(entry))
        elif entry.closed and not entry.users:
            self._begin_unload(entry, now)
        elif entry.state is State.LOADED and not entry.closed:
            entry.admit()

    def _begin_unload(self, entry: Entry, now: float) -> None:
        entry.state = State.UNLOADING
        if not entry.dismissed and entry.expires > now and entry not in self._displaced:
            self._displaced.append(entry)
        self._unloads.spawn(self._unload(entry))

    async def _load(self, entry: Entry) -> None:
        started = time.monotonic()
        displaced = self._displaced
        self._displaced = []
        spec = entry.deployment.spec
        others = [other for other in self._entries.values() if other is not entry and other.state is not State.UNLOADED]
        try:
            await entry.deployment.load(taken=sum(other.needs.get(frozenset([RAM]), 0) for other in others))
        except Exception as error:
            if not isinstance(error, SetupError):
                log.exception("%s could not be loaded", entry.deployment.name)
            entry.deployment.failure = str(error)
            # A reload may have changed the settings meanwhile, and those have not been tried.
            entry.failed_at = time.monotonic() if entry.deployment.spec is spec else -math.inf
            entry.failed_files = stamps_of(entry.deployment.files)
            for waiter in entry.take_waiters():
                waiter.set_exception(SetupError(str(error)))
            entry.vacate()
            self._loads.spawn(self._bring_back([other.deployment for other in displaced]))
        else:
            entry.state = State.LOADED
            entry.deployment.failure = None
            entry.loaded_at = entry.last_used = time.monotonic()
            entry.swap_seconds = entry.loaded_at - started
            entry.admit()  # Before any other model can claim the room.
            self._loads.spawn(self._resume_drafting(entry))
        self._review()

    async def _resume_drafting(self, entry: Entry) -> None:
        """Replace servers that were started without drafts, once nobody needs that, or would wait for the load."""
        deployment = entry.deployment
        launched = deployment.local.launched if deployment.local else None
        while launched and launched.withholds_drafts:
            await asyncio.sleep(LULL_SECONDS)
            is_running = self.state(deployment) is State.LOADED and deployment.servers is launched.servers
            if not is_running:
                return
            is_lull = not entry.users and time.monotonic() - entry.last_used >= LULL_SECONDS
            if is_lull and deployment.may_draft:
                await self.restart(deployment)
                return

    async def _bring_back(self, deployments: list[LocalDeployment]) -> None:
        for deployment in deployments:
            is_room_wanted = any(entry.waiters for entry in self._entries.values())
            if self.has_room(deployment) and not (is_room_wanted or deployment.is_retired):
                with contextlib.suppress(SetupError):
                    async with self.using(deployment):
                        log.info("%s is loaded again", deployment.name)

    async def _unload(self, entry: Entry) -> None:
        try:
            await entry.deployment.unload()
            log.info("%s is unloaded", entry.deployment.name)
        finally:
            entry.vacate()
            self._review()
        await self._store.flush(entry.deployment.name)
