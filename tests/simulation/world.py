"""One run: the real engine, with simulated clients above it and simulated servers below."""

import asyncio
import contextlib
import logging
import random
from collections import Counter
from unittest import mock

from tests.simulation import invariants
from tests.simulation.clock import START, Clock
from tests.simulation.disk import Disk
from tests.simulation.faults import Faults
from tests.simulation.host import SimulatedHost
from tests.simulation.process import SCOPE
from tests.simulation.scenario import WORLD, Scenario
from tests.simulation.traffic import User
from tests.support.snapshots import wrong_accounts
from warmslot.engine.core import Engine
from warmslot.llamacpp.client import Client
from warmslot.models.deployment import Deployment
from warmslot.models.resources import open_resources
from warmslot.pipeline.context import RequestContext
from warmslot.plugin_manager.hook_runner import HookRunner
from warmslot.scheduler import bets
from warmslot.scheduler.state import Grant
from warmslot.slots.lease import SlotLease
from warmslot.slots.warming import Warming
from warmslot.tasks import until

PATIENCE_SECONDS = 1500
UNORDERED = (Grant, SlotLease, Client, RequestContext, Deployment, HookRunner)
"""Classes whose instances the real code keeps in sets, and goes through."""


def _in_its_scope(warming, content, request_for=Warming._request):
    """A conversation that is warmed again has no client to say whose it is."""
    SCOPE.set(content.scope)
    return request_for(warming, content)


class World(logging.Handler):
    """After `run`, `failure` is the first invariant that broke, and `trace` is what happened until then."""

    def __init__(self, seed):
        super().__init__()
        self.random = random.Random(seed)
        self.scenario = Scenario.draw(self.random)
        self.clock = Clock(self.random)
        self.disk = Disk()
        self.faults = Faults(self)
        self.users = [User(self) for _ in range(self.random.randint(2, 4))]
        self.engine = None
        self.processes = []
        self.saved = {}
        self.counts = Counter()
        self.absent = Counter()
        """The scopes whose clients send nothing for now."""
        self.trace = []
        self.failure = None

    def run(self, script=None):
        """A `script` is an asynchronous function that takes the place of the seed's traffic and faults."""
        self._script = script or self._play_seed
        # Simulated snapshots are so small that none would be worth moving in a lull.
        any_bet = mock.patch.object(bets, "MIN_SECONDS", 1e-9)
        warming = mock.patch.object(Warming, "_request", _in_its_scope)
        with any_bet, warming, self._taking_logs(), self.disk.mounted() as self.folder:
            try:
                self.clock.run(self._until_failure(), UNORDERED)
            except AssertionError as error:
                self.failure = self.failure or str(error)
        return self

    def note(self, *facts):
        if not self.failure:
            self.trace.append(
                f"{self.clock.now - START:10.4f} {' '.join(map(str, facts))}".replace(str(self.folder), "")
            )

    def require(self, condition, otherwise):
        if not (condition or self.failure):
            self.note("FAILURE", otherwise)
            self.failure = otherwise
            self._main.cancel()

    def require_no(self, failures):
        for failure in failures:
            self.require(False, failure)

    def emit(self, record):
        """Warmslot logs an exception only for a bug."""
        self.note(record.levelname, logging.Formatter().format(record))
        self.require(not record.exc_info, f"an exception is logged: {record.exc_info and record.exc_info[1]!r}")

    @property
    def store(self):
        return self.engine.resources.store

    def snapshot_files(self):
        return sorted([*self.store.folder.glob("*"), *self.folder.glob("state/snapshots/*/*")])

    async def start(self):
        setup = self.scenario.config(self.folder)
        self._resources = contextlib.AsyncExitStack()
        resources = await self._resources.enter_async_context(open_resources(setup, SimulatedHost(self)))
        resources.store.quiet_seconds = self.scenario.quiet_seconds
        resources.patience = self.scenario.patience
        self.engine = Engine(setup, resources)
        await self.engine.start(setup)

    async def shut_down(self):
        """As `Service` does."""
        async with self._within("shutdown does not end"):
            await self.engine.drain()
            await self.faults.calls.cancel()
            await self.engine.stop()
            await self._resources.aclose()
            await until(lambda: not self.clock.threads)
        self.require(not any(process.is_alive for process in self.processes), "a server outlives the shutdown")
        self.require(not self.store._inventory.locks, "a lock outlives the shutdown")
        self._check_store()
        for deployment in self.engine.deployments.values():
            self.counts += deployment.events

    @contextlib.contextmanager
    def _taking_logs(self):
        with contextlib.ExitStack() as stack:
            for name in ("warmslot", "asyncio"):
                stack.enter_context(mock.patch.multiple(logging.getLogger(name), handlers=[self], propagate=False))
            yield

    async def _until_failure(self):
        WORLD.set(self)
        self._main = asyncio.create_task(self._play())
        await asyncio.wait([self._main])
        if not self._main.cancelled() and (error := self._main.exception()):
            logging.getLogger("warmslot").error("The run failed", exc_info=error)

    async def _play(self):
        for name in self.scenario.models:
            (self.folder / f"{name}.gguf").write_text(name)
        await self.start()
        await self._script()
        await self.rest()
        await self.shut_down()
        await asyncio.sleep(1)
        self.require_no(f"a task outlives the shutdown: {task.get_coro().__qualname__}" for task in self._other_tasks())

    async def _play_seed(self):
        traffic = asyncio.gather(*(user.run() for user in self.users))
        await self.faults.run(traffic)
        async with self._within("a request does not end"):
            await traffic
            await self.faults.stop()
        await self._recover()

    async def _recover(self):
        """With the faults over, everything comes to rest, and works."""
        for process in self.processes:
            if process.server.stalled_until > self.clock.now:
                process.crash()  # Nothing notices a hang in a server that has no work.
        await asyncio.sleep(1)
        if any(deployment.failure for deployment in self.engine.deployments.values()):
            await self.engine.reconfigure(self.engine.setup)  # Otherwise a failed load may be remembered for minutes.
        await self.rest()
        self.faults.may_fail_requests, self.faults.are_over = False, True
        user = self.random.choice(self.users)
        # A new request, as one that has met three crashes is refused for minutes.
        user.messages[3:] = [{"role": "user", "content": "And now?"}]
        async with self._within("a request does not end"):
            await user.turn()

    async def rest(self):
        pause = 0.05
        while ((left := invariants.unfinished(self.engine)) or self.clock.threads) and pause < 100:  # noqa: ASYNC110
            await asyncio.sleep(pause := 1.5 * pause)
        self.require_no(left)
        self.check_beliefs()
        self._count_guesses()
        self._check_store()

    def check_beliefs(self):
        """This runs at each call to a server, and so before any request can be planned on a wrong belief."""
        for backend in self._backends():
            self.require_no(invariants.in_the_way(backend.slots.scheduler))
            if backend.slots.sends_slot_ids:
                self.require_no(invariants.wrong_beliefs(backend))

    def _count_guesses(self):
        """Where the server chooses the slots, which one it took is a guess. Those are only counted."""
        for backend in self._backends():
            if not backend.slots.sends_slot_ids:
                self.counts["guesses"] += 1
                self.counts["wrong guesses"] += any(invariants.wrong_beliefs(backend))

    def _backends(self):
        return [deployment.local for deployment in self.engine.deployments.values() if deployment.local]

    def _check_store(self):
        with self.disk.unwatched():
            self.require_no(wrong_accounts(self.store))
            self.require_no(invariants.wrong_snapshots(self.store, self.saved))
            if not self.counts["break_disk"]:
                self.require_no(invariants.stray_files(self.store, self.snapshot_files()))

    def _other_tasks(self):
        ours = ("World._play", "Fleet._play", "World._until_failure")
        return [task for task in asyncio.all_tasks() if task.get_coro().__qualname__ not in ours]

    @contextlib.asynccontextmanager
    async def _within(self, otherwise):
        timer = asyncio.get_running_loop().call_later(PATIENCE_SECONDS, self.require, False, otherwise)
        yield
        timer.cancel()
