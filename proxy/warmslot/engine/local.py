"""A model whose servers Warmslot runs: starting them, changing their plugins, and ending them."""

import asyncio
import contextlib
import logging

from warmslot.backends.local.backend import LocalBackend
from warmslot.backends.local.launcher import Launcher, RunningServers, environment
from warmslot.backends.local.slot_manager import SlotManager
from warmslot.backends.local.snapshot_manager import SnapshotManager
from warmslot.engine.deployment import Commit, Deployment, ModelSpec
from warmslot.engine.resources import Resources
from warmslot.errors import RequestError, SetupError
from warmslot.llamacpp import sizing
from warmslot.llamacpp.binary import Binary
from warmslot.llamacpp.capabilities import Capabilities
from warmslot.llamacpp.feature_checks import FeatureChecks
from warmslot.llamacpp.flags import UserFlags
from warmslot.llamacpp.layout import Layout
from warmslot.plugin import ModelCard
from warmslot.prompts.model import LoadedModel
from warmslot.provision import find_llama_server, has_projector
from warmslot.provision.weights import Weights
from warmslot.scheduler.cost_model import CostModel
from warmslot.tasks import in_daemon_thread

log = logging.getLogger(__name__)

SAVE_SECONDS = 60
"""How long an unload waits for its slots to be saved."""


class LocalDeployment(Deployment):
    def __init__(self, name: str, spec: ModelSpec, resources: Resources) -> None:
        super().__init__(name, spec, resources)
        self.size = 0
        """Bytes that its servers are expected to take."""
        self._launcher: Launcher | None = None
        self._proven: ModelSpec | None = None
        """The spec that last loaded."""
        self._announced: Capabilities | None = None
        self._costs: dict[str, CostModel] = {}
        self._preparing = asyncio.Lock()
        self._adopt(spec, None)

    @property
    def card(self) -> ModelCard:
        return self._card

    @property
    def slots(self) -> int:
        return self._layout.slots * self.config.replicas

    @property
    def is_outdated(self) -> bool:
        return self.runner is not None and (self._proven is not self.spec or self.runner.launched.has_changed_build)

    async def prepare(self) -> None:
        while not self._weights:
            async with self._preparing:
                spec = self.spec
                weights = self._weights or await _fetch(spec)
                if spec is self.spec:
                    self._adopt(spec, weights)

    async def load(self) -> None:
        try:
            await self._load(self.spec)
        except SetupError as error:
            if not self._proven or self._proven is self.spec:
                raise
            log.error("%s\n  Its earlier settings stay in force.", error)
            self._adopt(self._proven, None)
            await self._load(self.spec)

    async def unload(self) -> None:
        """Save the slots, and end the servers. The caller has let the requests end."""
        runner, self._past_restarts, self.runner = self.runner, self.restarts, None
        if not runner:
            return
        if runner.launched.has_changed_build:
            self._launcher = None
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(SAVE_SECONDS):
                    await runner.pool.save_all()
        finally:
            await runner.monitor.stop()
            await runner.pool.tasks.cancel()
            await asyncio.gather(*(server.stop() for server in runner.launched.servers))

    async def stage(self, spec: ModelSpec) -> Commit:
        runner, running = self.runner, self._proven
        if not (runner and running and self._launcher):
            return lambda: self._adopt(spec, None)
        weights = await _fetch(spec)  # The old servers go on serving during a download.
        successor = None
        if spec.has_servers_of(running) and spec.hooks is running.hooks:
            successor = runner
        elif spec.has_servers_of(running) and await self._launcher.suits(spec.hooks):
            successor = runner.with_plugins(await self._start_plugins(spec, runner.launched, runner.pool), spec.hooks)

        def commit() -> None:
            if successor and self.runner is runner:
                self.runner, self._proven = successor, spec
            self._adopt(spec, weights)

        return commit

    def _adopt(self, spec: ModelSpec, weights: Weights | None) -> None:
        if not spec.has_servers_of(self.spec):
            self.adapters = []  # Their numbers may now mean other files.
        self.spec, self._weights = spec, weights
        config, flags = spec.config, UserFlags.parse(spec.config.args)
        self._layout = Layout.of(config, flags)
        if weights:
            estimate = sizing.server_bytes(weights.size, self._layout, weights.metadata, flags.passed)
            self.size = config.memory or estimate * config.replicas
        context = config.context or sizing.conversation_tokens(self._layout, weights.metadata if weights else {})
        self._card = ModelCard(
            name=self.name,
            aliases=tuple(config.aliases),
            vision=bool(weights.sees if weights else config.mmproj or has_projector(config.model or "")),
            context=self.runner.model.context if self.runner and not self.is_outdated else context,
        )

    async def _load(self, spec: ModelSpec) -> None:
        launcher = await self._launcher_for(spec)
        self._launcher = None  # It knows the binary as it was, which may be why a launch fails.
        launched = await launcher.launch(spec.hooks)
        async with contextlib.AsyncExitStack() as on_failure:
            for server in launched.servers:
                on_failure.push_async_callback(server.stop)
            await self.resources.store.adopt(launched.former_fingerprint, launched.fingerprint)
            pool = self._pool(launched)
            model = await self._start_plugins(spec, launched, pool)
            on_failure.pop_all()
        is_first = launched.capabilities != self._announced or not (self._proven and spec.has_servers_of(self._proven))
        self.runner = LocalBackend(launched, model, pool, spec.hooks, spec.config)
        self._launcher, self._proven, self._announced = launcher, spec, launched.capabilities
        self.events["load"] += 1
        if spec is self.spec:
            self._adopt(spec, launcher.weights)
        log.info("%s is ready: %s", self.name, self.runner)
        for advice in launched.advice if is_first else ():
            log.warning("%s: %s", self.name, advice)
        for loss in pool.snapshots.checks.lost.values() if is_first else ():
            log.warning("%s has lost %s", self.name, loss)

    async def _launcher_for(self, spec: ModelSpec) -> Launcher:
        path = await in_daemon_thread(lambda: find_llama_server(spec.llama_server))
        if self._launcher and spec is self._proven and self._launcher.can_launch_again(path):
            return self._launcher
        binary, weights = await asyncio.gather(Binary.probe(path, environment(spec.config.env)), _fetch(spec))
        return Launcher(self.name, spec.config, weights, binary, self.resources.site)

    def _pool(self, launched: RunningServers) -> SlotManager:
        # What was measured before a swap still holds after it.
        costs = self._costs.get(launched.fingerprint) or CostModel(launched.capabilities)
        costs.capabilities = launched.capabilities
        self._costs = {launched.fingerprint: costs}
        layout = launched.layout
        shared_tokens = (layout.capacity or launched.servers[0].context) if layout.shared else None
        # A verdict that serving contradicts is forgotten, so that the next load runs the self-test again.
        checks = FeatureChecks(self.name, launched.capabilities, self.events, launched.capabilities_file.remove)
        snapshots = SnapshotManager(self.resources.store, self.name, launched.fingerprint, costs, checks)
        pool = SlotManager(launched.servers, snapshots, shared_tokens=shared_tokens)
        pool.events = self.events
        return pool

    async def _start_plugins(self, spec: ModelSpec, launched: RunningServers, pool: SlotManager) -> LoadedModel:
        model = LoadedModel(self.name, launched, pool, spec.hooks, spec.config.context)
        try:
            await spec.hooks.run("model_started", model=model)
        except RequestError as error:
            raise SetupError(f"Model `{self.name}` did not start: {error}") from None
        return model


async def _fetch(spec: ModelSpec) -> Weights:
    return await in_daemon_thread(lambda: Weights.fetch(spec.config.model or "", spec.config.mmproj))
