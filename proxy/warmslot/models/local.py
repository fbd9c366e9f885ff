"""A model whose servers Warmslot runs: starting them, changing their plugins, and ending them."""

import asyncio
import contextlib
import logging
from pathlib import Path

from warmslot.errors import RequestError, SetupError
from warmslot.file_watch import Stamps, stamps_of
from warmslot.launch.command_line import environment
from warmslot.launch.launcher import Launcher
from warmslot.launch.running import RunningServers
from warmslot.llamacpp import sizing
from warmslot.llamacpp.binary import Binary
from warmslot.llamacpp.encoders import outputs_of
from warmslot.llamacpp.feature_checks import FeatureChecks
from warmslot.llamacpp.flags import UserFlags
from warmslot.models.announcer import Announcer
from warmslot.models.deployment import Commit, Deployment, ModelSpec
from warmslot.models.footprint import Footprint
from warmslot.models.resources import Resources
from warmslot.models.vetting import faults, files_named
from warmslot.observability.server_metrics import scraped
from warmslot.plugin import ModelCard
from warmslot.plugin_manager.hook_runner import HookRunner
from warmslot.provision import has_projector
from warmslot.provision.weights import Weights
from warmslot.scheduler.cost_model import CostModel
from warmslot.slots.backend import LocalBackend
from warmslot.slots.pass_through import PassThroughBackend
from warmslot.tasks import Interrupter, in_daemon_thread

log = logging.getLogger(__name__)

_KEPT = "%s\n  Its earlier settings stay in force."


class LocalDeployment(Deployment):
    def __init__(self, name: str, spec: ModelSpec, resources: Resources) -> None:
        super().__init__(name, spec, resources)
        self.size = 0
        """Bytes that its servers are expected to take."""
        self.footprint = Footprint()
        self._sized: ModelSpec | None = None
        """The spec that the footprint is of."""
        self._probed: Binary | None = None
        """The binary as it was asked for the footprint, which the next load need not ask again."""
        self._launcher: Launcher | None = None
        self._proven: ModelSpec | None = None
        """The spec that last loaded."""
        self._launched: RunningServers | None = None
        self._vetted: ModelSpec | None = None
        self._tried: Stamps = {}
        """Its local files, as they were before it was last prepared or vetted."""
        self._announcer = Announcer(name, resources)
        self._metrics: list[str] = []
        self._costs: dict[str, CostModel] = {}
        self._preparing = asyncio.Lock()
        self._loading = Interrupter()
        self._adopt(spec, None)

    @property
    def card(self) -> ModelCard:
        return self._card

    @property
    def outage(self) -> str | None:
        if not self.local:
            return self.failure
        outages = [server.outage for server in self.servers]
        return outages[0] if all(outages) else None

    @property
    def may_be_mended(self) -> bool:
        """Whether it has failed, and one of its files has changed since."""
        return bool(self.failure) and stamps_of(self._tried) != self._tried

    @property
    def slots(self) -> int:
        return self._layout.slots * self.config.replicas

    @property
    def last_launch(self) -> RunningServers | None:
        launched = self._launched
        return launched if launched and self._proven is self.spec and not launched.has_changed else None

    @property
    def is_outdated(self) -> bool:
        if not self.local:
            return False
        return self._proven is not self.spec or self.local.launched.has_changed or self._is_unsuited

    @property
    def _is_unsuited(self) -> bool:
        """Whether its servers would now leak between scopes, or leave out log probabilities."""
        if not self.local:
            return False
        launched = self.local.launched
        would_leak = self.is_shared and (launched.has_ram_cache or launched.pools_drafts)
        return would_leak or (launched.makes_drafts and not self.may_draft)

    @property
    def hooks_in_use(self) -> list[HookRunner]:
        return [self._proven.hooks] if self._proven else []

    @property
    def is_prepared(self) -> bool:
        return self._weights is not None

    @property
    def files(self) -> list[Path]:
        return self._weights.parts if self._weights else []

    def forget_files(self) -> None:
        """So that it is prepared anew."""
        self._adopt(self.spec, None)

    async def prepare(self) -> None:
        while not self._weights:
            async with self._preparing:
                spec = self.spec
                self._stamp_files()
                try:
                    weights = self._weights or await self._fetch(spec)
                except SetupError as error:
                    self.failure = str(error)
                    raise
                if spec is self.spec:
                    self.failure = None
                    self._adopt(spec, weights)

    async def vet(self) -> None:
        """Raise what can be known to stop a load, before any other model makes way for it."""
        async with self._preparing:  # Requests that come together ask the binary once, and keep their order.
            self._stamp_files()
            try:
                await self._vet(self.spec)
            except SetupError as error:
                self._fall_back(error)
            spec = self.spec
            weights = await self._fetch(spec)  # Its files may have gone since it was prepared.
            if spec is not self._sized:
                with contextlib.suppress(SetupError):  # The load reports it, and may fall back.
                    self._probed = await self._size_up(spec, weights, await self._find_binary(spec))

    def _stamp_files(self) -> None:
        """Before they are read: one that is still being copied may be whole by the time that it is refused."""
        self._tried = stamps_of(files_named(self.config, self.spec.llama_server, self.resources.paths.folder))

    async def _size_up(self, spec: ModelSpec, weights: Weights, path: Path) -> Binary:
        host = self.resources.host
        binary = await host.probe(path, environment(spec.config.env))
        self.footprint = Footprint.estimate(spec.config, weights, binary.gpus, host.memory())
        self._sized = spec
        return binary

    async def _vet(self, spec: ModelSpec) -> None:
        if spec is not self._vetted and spec is not self._proven:
            path = await self._find_binary(spec)
            vetting = faults(spec.config, path, self.resources.paths.folder, self.resources.host)
            if found := [fault async for _, fault in vetting]:
                raise SetupError("\n  ".join([f"Model `{self.name}` can't start:", *found]))
            self._vetted = spec

    def _fall_back(self, error: SetupError) -> None:
        if not self._proven or self._proven is self.spec:
            raise error
        log.error(_KEPT, error)
        self._adopt(self._proven, None)

    async def load(self, taken: int = 0) -> None:
        """`taken` is the RAM that other models have."""
        try:
            await self._load_latest(taken)
        except SetupError as error:
            self._fall_back(error)
            await self._load_latest(taken)
        if self._is_unsuited:  # The request that makes it so came during the load, and is about to be let in.
            await self.unload()
            await self.load(taken)

    async def unload(self) -> None:
        """Save the slots, and end the servers. The caller has let the requests end."""
        backend = self.local
        self._past_restarts = self.restarts
        self.local = None
        if not backend:
            return
        if backend.launched.has_changed:
            self._launcher = None
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self.resources.patience):
                    await self._scrape(backend)
                    await backend.save_all()
        finally:
            await backend.close()
        await backend.model.hooks.notify("model_stopped", model=backend.model)

    async def servers_metrics(self) -> list[str]:
        """While it is unloaded, their last answers, so that a dashboard's series have no gap."""
        if self.local:
            await self._scrape(self.local)
        return self._metrics

    async def _scrape(self, backend: LocalBackend) -> None:
        servers = backend.launched.servers if "--metrics" in self.config.args else []
        self._metrics = await asyncio.gather(*map(scraped, servers))

    async def stage(self, spec: ModelSpec) -> Commit:
        backend = self.local
        running = self._proven
        if not (backend and running and self._launcher):
            return lambda: self._adopt(spec, None)
        weights = await self._fetch(spec)  # The old servers go on serving during a download.
        try:
            if not spec.has_servers_of(running):
                await self._vet(spec)
        except SetupError as error:
            log.error(_KEPT, error)
            return lambda: None
        successor = None
        if spec.has_servers_of(running) and spec.hooks is running.hooks:
            successor = backend
        elif spec.has_servers_of(running) and await self._launcher.suits(spec.hooks):
            successor = await self._start_plugins(backend.with_plugins(spec.hooks))

        def commit() -> None:
            if successor and self.local is backend:
                self.local = successor
                self._proven = spec
                successor.share(spec.shared_prompts)
            self._adopt(spec, weights)

        return commit

    def _adopt(self, spec: ModelSpec, weights: Weights | None) -> None:
        if not spec.has_servers_of(self.spec):
            self.adapters = []  # Their numbers may now mean other files.
        if spec.hooks is not self.spec.hooks:
            self._loading.interrupt()
        self.spec = spec
        self._weights = weights
        config = spec.config
        flags = UserFlags.parse(config.args)
        self._layout = config.layout
        if weights:
            estimate = sizing.server_bytes(weights.size, self._layout, weights.metadata, flags.passed)
            self.size = config.memory or estimate * config.replicas
        context = config.context or sizing.conversation_tokens(self._layout, weights.metadata if weights else {})
        self._card = ModelCard(
            name=self.name,
            aliases=tuple(config.aliases),
            vision=bool(weights.sees if weights else has_projector(config.model or "", config.mmproj)),
            outputs=outputs_of(weights.encoder if weights else None, flags.passed),
            context=self.local.model.context if self.local and not self.is_outdated else context,
            files=tuple(weights.parts) if weights else (),
            metadata=weights.metadata if weights else {},
            build=self._launched.capabilities.build if self._launched else "",
        )

    async def _load_latest(self, taken: int) -> None:
        """A change of plugins starts the load again, as one that hangs may just have been mended."""
        while not self.local:
            async with self._loading.scope():
                await self._load(self.spec, taken)

    async def _load(self, spec: ModelSpec, taken: int) -> None:
        launcher = await self._launcher_for(spec)
        self._launcher = None  # It knows the binary as it was, which may be why a launch fails.
        launched = await launcher.launch(spec.hooks, is_shared=self.is_shared, may_draft=self.may_draft, taken=taken)
        backend = self._backend(spec, launched)
        async with contextlib.AsyncExitStack() as on_failure:
            on_failure.push_async_callback(backend.close)
            await launched.identity.adopt(self.resources.store.adopt)
            await self._start_plugins(backend)
            self.meta = await launched.meta()
            on_failure.pop_all()
        has_same_settings = bool(self._proven and spec.has_servers_of(self._proven))
        self.footprint.measure(launched.reports)
        self.local = backend
        backend.share(spec.shared_prompts)
        self._launcher = launcher
        self._launched = launched
        self._proven = spec
        self.events["load"] += 1
        if spec is self.spec:
            self._adopt(spec, launcher.weights)
        self._announcer.announce(backend, has_same_settings=has_same_settings)

    async def _launcher_for(self, spec: ModelSpec) -> Launcher:
        path = await self._find_binary(spec)
        if self._launcher and spec is self._proven and self._launcher.can_launch_again(path):
            return self._launcher
        binary = self._probed
        self._probed = None
        weights = await self._fetch(spec)
        if not (binary and binary.path == path and spec is self._sized):
            binary = await self._size_up(spec, weights, path)
        return Launcher(self.name, spec.config, weights, binary, self.resources.paths, self.resources.host)

    def _backend(self, spec: ModelSpec, launched: RunningServers) -> LocalBackend:
        # What was measured before a swap still holds after it.
        costs = self._costs.get(launched.fingerprint)
        if not costs:
            costs = CostModel(launched.capabilities)
            costs.recall(launched.rates_file.read() or {})
        costs.capabilities = launched.capabilities
        self._costs = {launched.fingerprint: costs}
        # A verdict that serving contradicts is forgotten, so that the next load runs the self-test again.
        checks = FeatureChecks(self.name, launched.capabilities, self.events, launched.capabilities_file.remove)
        placement = PassThroughBackend if launched.passes_through else LocalBackend
        return placement(launched, spec.config, spec.hooks, self.resources.store, costs, checks)

    async def _start_plugins(self, backend: LocalBackend) -> LocalBackend:
        try:
            await backend.model.hooks.run("model_started", model=backend.model)
        except RequestError as error:
            raise SetupError(f"Model `{self.name}` did not start: {error}") from None
        return backend

    async def _find_binary(self, spec: ModelSpec) -> Path:
        return await in_daemon_thread(lambda: self.resources.host.find_binary(spec.llama_server))

    async def _fetch(self, spec: ModelSpec) -> Weights:
        config = spec.config
        return await in_daemon_thread(lambda: self.resources.host.fetch_weights(config.model or "", config.mmproj))
