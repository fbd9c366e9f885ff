"""Several machines that share a store. Each request may go to another, and each machine has its own faults too."""

import asyncio
import math
import shutil
from collections import Counter
from dataclasses import replace
from unittest import mock

from tests.simulation.faults import Faults
from tests.simulation.scenario import CONTEXT
from tests.simulation.store import FaultyStore
from tests.simulation.world import World
from tests.support.snapshots import listed
from warmslot.cache.shared import collector
from warmslot.cache.shared.layout import MANIFESTS, OBJECTS, Layout
from warmslot.cache.shared.vault import Vault, stretched
from warmslot.errors import RequestError
from warmslot.slots import snapshot_manager
from warmslot.tasks import until

SECRET = "simulated"
STORE_FAULTS = ("slow", "hang", "fail", "fill", "damage", "mend", "mend")
FLEET_FAULTS = ("replace", "restart", "forget", "collect", "collect")


class Machine(World):
    """It has the fleet's clock, chance and records, and its own folder, servers and engine."""

    def __init__(self, fleet, number):
        vars(self).update(vars(fleet))
        self.require = fleet.require
        self.note = lambda *facts: fleet.note(f"[{number}]", *facts)
        self.folder = fleet.folder / f"machine-{number}"
        self.processes = []
        layout = {"slots": self.random.randint(1, 3), "shared_context": CONTEXT}
        self.scenario = replace(fleet.scenario, layout=layout)
        self.faults = Faults(self)
        self.is_up = False
        self.folder.mkdir()
        for name in self.scenario.models:
            (self.folder / f"{name}.gguf").write_text(name)

    async def start(self):
        await super().start()
        self.is_up = True

    async def shut_down(self):
        self.is_up = False
        await super().shut_down()
        self.counts += self.store.shared.site.events


class Fleet(World):
    def __init__(self, seed):
        super().__init__(seed)
        random = self.random
        scenario = self.scenario
        lost = {feature: how for feature, how in scenario.capabilities.lost.items() if feature == "exact_prompts"}
        scenario.capabilities = replace(scenario.capabilities, lost=lost)
        scenario.cache |= {"disk": random.choice([64_000, 10**7, 10**7]), "shared": "/none", "shared_secret": SECRET}
        scenario.cache["shared_size"] = random.choice([40_000, 150_000, 10**7])
        scenario.patience = 60
        self.faults.may_fail_requests = False
        self.kinds = random.sample(STORE_FAULTS, random.randint(0, 4)) + random.sample(FLEET_FAULTS, 3)
        self.bucket = FaultyStore(self)
        self.bucket.vault = Vault(self.bucket, stretched(SECRET))
        self.machines = []
        self.pieces = set()
        self.banned = set()
        """Scopes that send no more requests."""
        self.forgotten = set()
        self._asking = Counter()
        self.engine = self.forgetter = self

    def run(self, script=None):
        def pieces(layout, owner, block, real=Layout.pieces):
            found = list(real(layout, owner, block))
            self.pieces.update(piece.key for piece in found)
            return found

        with (
            mock.patch.object(snapshot_manager, "SHARED_TOKENS", 32),
            mock.patch.object(collector, "INTERVAL_SECONDS", 20),
            mock.patch.object(Layout, "pieces", pieces),
        ):
            return super().run(script)

    @property
    def deployments(self):
        """To its users, the fleet is one engine."""
        engines = [machine.engine for machine in self.machines if machine.is_up]
        return dict(enumerate(one for engine in engines for one in engine.deployments.values()))

    async def until_free(self, scope, account):
        """A scope that has been forgotten never returns."""

    async def answer(self, request, endpoint, emit):
        if request.scope in self.banned:
            raise RequestError("It has left.", code="forgotten")
        machine = self.random.choice([machine for machine in self.machines if machine.is_up])
        self._asking[request.scope] += 1
        try:
            return await machine.engine.answer(request, endpoint, emit)
        finally:
            self._asking[request.scope] -= 1

    async def _play(self):
        self.machines += [Machine(self, number) for number in range(self.random.randint(2, 3))]
        for machine in self.machines:
            await machine.start()
        self.clock.slow_share = self.faults.slow_share / 5
        traffic = asyncio.gather(*map(self._talk, self.users))
        async with self._within("a request does not end"):
            while not traffic.done():
                await asyncio.wait([traffic], timeout=self.random.expovariate(0.3))
                self.note("FAULT", kind := self.random.choice(self.kinds))
                self.counts[f"fleet: {kind}"] += 1
                await getattr(self, f"_{kind}")()
            await traffic
        self.clock.slow_share = 0
        await self._mend()
        await self._come_to_rest()
        await asyncio.sleep(1)
        self.require_no(f"a task outlives the shutdown: {task.get_coro().__qualname__}" for task in self._other_tasks())

    async def _talk(self, user):
        for _ in range(2):
            await user.run()
            await asyncio.sleep(self.random.choice([0, 4, 10]))

    async def _come_to_rest(self):
        """Once all have flushed and one has collected, nothing is left of what was forgotten, and the bound holds."""
        await asyncio.sleep(70)
        *others, last = self.machines
        for machine in self.machines:
            await machine.rest()
            held = [one.content for one in listed(machine.store)]
            held += [content for backend in machine._backends() for content in backend.held()]
            self.require(not any(one.owner in self.forgotten for one in held), "a machine holds what was forgotten")
        for machine in others:
            await machine.shut_down()
        await last.store.shared._collector.collect()
        layout = Layout(self.bucket.vault)
        for scope in self.forgotten:
            self.require(not self.bucket.keys(MANIFESTS + layout.folder(scope)), "what was forgotten is in the store")
        if not (self.bucket.keys("drafts/") or self.bucket.is_damaged):
            keys = self.bucket.keys(OBJECTS) + self.bucket.keys(MANIFESTS)
            size = sum(len(self.bucket.objects[key]) for key in keys)
            self.require(size <= self.scenario.cache["shared_size"], "the store is over its limit")
        await last.shut_down()

    async def _slow(self):
        self.bucket.latency = self.random.choice([0.05, 0.5])

    async def _hang(self):
        self.bucket.latency = math.inf

    async def _fail(self):
        self.bucket.failing_share = self.random.choice([0.02, 0.2, 1])

    async def _fill(self):
        self.bucket.is_full = True

    async def _damage(self):
        for _ in range(self.random.randint(1, 5)):
            self.bucket.damage()

    async def _mend(self):
        self.bucket.mend()

    async def _restart(self, *, is_emptied=False):
        machine = self.random.choice(self.machines)
        machine.is_up = False
        await until(lambda: not machine.engine.in_flight)
        await machine.shut_down()
        if is_emptied:
            with self.disk.unwatched():
                shutil.rmtree(machine.folder / "state")
        await machine.start()

    async def _replace(self):
        await self._restart(is_emptied=True)

    async def _collect(self):
        collectors = [machine.store.shared._collector for machine in self.machines]
        await asyncio.gather(*(one.collect() for one in collectors), return_exceptions=True)

    async def _forget(self):
        """Its last requests may still be settling on the other machines."""
        scope = self.random.choice(self.scenario.scopes)
        self.banned.add(scope)
        self.counts["forget"] += 1
        await until(lambda: not self._asking[scope])
        report = await self.random.choice(self.machines).engine.forgetter.forget(scope, [scope])
        if not report.problems:
            self.forgotten.add(scope)
