"""The configured models, kept in step with the configuration."""

import asyncio
import contextlib
import difflib
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from warmslot.config.reference import is_on_hub
from warmslot.config.schema import Config
from warmslot.config_loader import ResolvedConfig
from warmslot.errors import RequestError, SetupError
from warmslot.models.deployment import Commit, Deployment, ModelSpec
from warmslot.models.loader import ModelLoader
from warmslot.models.local import LocalDeployment
from warmslot.models.remote import RemoteDeployment
from warmslot.models.resources import Resources
from warmslot.plugin import Caller
from warmslot.plugin_manager.hook_runner import HookRunner
from warmslot.plugin_manager.instances import PluginInstances, PluginSet
from warmslot.remote.backend import RemoteBackend
from warmslot.slots.backend import LocalBackend
from warmslot.tasks import Tasks

log = logging.getLogger(__name__)

MAX_NAMES_SHOWN = 20
MEND_SECONDS = 1
"""How often the files of models that have failed are looked at."""
AnyBackend: TypeAlias = LocalBackend | RemoteBackend


class ModelRegistry:
    def __init__(self, resources: Resources, running: Callable[[], Iterable[HookRunner]]) -> None:
        """`running` gives the hooks of the requests that have not ended."""
        self.deployments: dict[str, Deployment] = {}
        self.loader = ModelLoader(resources.store)
        self.plugins = PluginInstances(resources.database, self._hooks_in_use)
        self.on_change: Callable[[ResolvedConfig, PluginSet], Commit] = lambda setup, plugins: lambda: None
        """Stages a configuration, with its server-wide plugins."""
        self._running = running
        self._resources = resources
        self._preloaded: list[LocalDeployment] = []
        self._chores = Tasks()
        self._unlisted: dict[str, str] = {}
        self._notes: set[str] = set()

    async def open(self, setup: ResolvedConfig) -> None:
        await self._configure(setup)

    async def start(self) -> None:
        for deployment in self._preloaded:
            await self._preload(deployment)
        self._chores.spawn(self._read_cards())
        self._chores.spawn(self._notice_mends())

    async def reconfigure(self, setup: ResolvedConfig) -> None:
        """All of a change takes effect, or, after a `SetupError`, none. No request is dropped."""
        self._chores.spawn(self._catch_up(await self._configure(setup)))

    async def stop(self) -> None:
        await self._chores.cancel()
        remote = [deployment for deployment in self.deployments.values() if isinstance(deployment, RemoteDeployment)]
        await asyncio.gather(self.loader.stop(), *(deployment.close() for deployment in remote))
        await self.plugins.close()

    def named(self, name: str | None, *, exactly: bool = False) -> Deployment:
        """Unless `exactly`, a lone model answers to any name."""
        for deployment in self.deployments.values():
            if name == deployment.name or name in deployment.config.aliases:
                return deployment
        if found := self.deployments.get(self._unlisted.get(name or "", "")):
            return found
        if self.deployments and not exactly and (not name or len(self.deployments) == 1):
            return next(iter(self.deployments.values()))
        names = list(self.deployments) or ["none yet"]
        if len(names) > MAX_NAMES_SHOWN:
            names = [*difflib.get_close_matches((name or "")[:100], names, 5, 0), "and more, at /v1/models"]
        message = f"There is no model {(name or '')[:100]!r}. The models are: {', '.join(names)}."
        raise RequestError(message, status=404, code="model_not_found", param="model")

    def using(
        self, deployment: Deployment, caller: Caller | None = None
    ) -> contextlib.AbstractAsyncContextManager[AnyBackend]:
        if isinstance(deployment, RemoteDeployment):
            return deployment.using()
        assert isinstance(deployment, LocalDeployment)
        return self.loader.using(deployment, caller)

    def state(self, deployment: Deployment) -> str:
        """One of remote, unloaded, loading, loaded and unloading."""
        return self.loader.state(deployment).name.lower() if isinstance(deployment, LocalDeployment) else "remote"

    async def unload(self, deployment: Deployment) -> None:
        if isinstance(deployment, LocalDeployment):
            await self.loader.unload(deployment)

    def try_again(self, deployment: Deployment) -> None:
        """Load a model in the background."""

        async def load() -> None:
            with contextlib.suppress(SetupError):
                async with self.using(deployment):
                    return

        if self.state(deployment) == "unloaded":
            self._chores.spawn(load())

    def _hooks_in_use(self) -> Iterator[HookRunner]:
        yield from self._running()
        for deployment in {*self.deployments.values(), *self.loader.deployments}:
            yield from deployment.hooks_in_use

    async def _configure(self, setup: ResolvedConfig) -> list[LocalDeployment]:
        """Returns the models that should now be loaded."""
        with self.plugins.changing():
            await self._change(setup)
        for note in (note for note in setup.notes if note not in self._notes):
            log.warning("%s", note)
        self._unlisted = setup.unlisted
        self._notes = set(setup.notes)
        self.loader.configure(setup.config)
        earlier = self._preloaded
        self._preloaded = self._to_preload(setup.config)
        outdated = [deployment for deployment in self._local() if deployment.is_outdated]
        return list(dict.fromkeys([*outdated, *(one for one in self._preloaded if one not in earlier)]))

    async def _change(self, setup: ResolvedConfig) -> None:
        deployments: dict[str, Deployment] = {}
        plugins = {"": self.plugins.get("", setup.server_plugins)}
        commits = [self.on_change(setup, plugins[""])]
        for name, config in setup.config.models.items():
            known = self.deployments.get(name)
            spec = ModelSpec.of(name, setup, self.plugins)
            if not known or known.config.is_remote != config.is_remote:
                known = (RemoteDeployment if config.is_remote else LocalDeployment)(name, spec, self._resources)
                commits.append(await known.stage(spec))
            elif spec != known.spec:
                commits.append(await known.stage(spec))
            deployments[name] = known
            plugins[name] = spec.plugins

        for commit in commits:
            commit()
        for retired in set(self.deployments.values()) - set(deployments.values()):
            retired.is_retired = True
            if isinstance(retired, RemoteDeployment):
                self._chores.spawn(retired.close_when_idle())
        self.deployments = deployments
        self.plugins.commit(plugins)

    def _local(self) -> list[LocalDeployment]:
        return [deployment for deployment in self.deployments.values() if isinstance(deployment, LocalDeployment)]

    def _to_preload(self, config: Config) -> list[LocalDeployment]:
        default = self.named(config.default_model) if self.deployments else None
        wanted = [
            deployment
            for deployment in self._local()
            if (deployment.config.pinned or deployment is default or deployment.config.preload)
            and deployment.config.preload is not False
        ]
        return sorted(wanted, key=lambda deployment: not deployment.config.pinned)

    async def _preload(self, deployment: LocalDeployment) -> None:
        await self.loader.size_up(deployment)
        if deployment.config.pinned or self.loader.has_room(deployment):
            async with self.loader.using(deployment):
                return
        log.info("%s has no room to be preloaded. It loads when it is asked for.", deployment.name)

    async def _catch_up(self, deployments: list[LocalDeployment]) -> None:
        for deployment in deployments:
            try:
                await self._preload(deployment)
            except SetupError as error:
                log.error("%s", error)
        self.plugins.collect()
        await self._read_cards()

    async def _notice_mends(self) -> None:
        """A failure is judged again when the model's files change. Nothing is loaded or downloaded for that."""
        while True:
            await asyncio.sleep(MEND_SECONDS)
            for deployment in self._local():
                is_idle = self.state(deployment) == "unloaded" and not deployment.admitted
                if is_idle and deployment.may_be_mended and (deployment.is_prepared or _is_on_disk(deployment)):
                    deployment.forget_files()
                    with contextlib.suppress(SetupError):
                        await self.loader.size_up(deployment)

    async def _read_cards(self) -> None:
        """A local file tells its model's context at little cost. Nothing is downloaded for that."""
        for deployment in self._local():
            if _is_on_disk(deployment):
                try:
                    await deployment.prepare()
                except SetupError as error:
                    log.warning("%s: %s", deployment.name, error)


def _is_on_disk(deployment: LocalDeployment) -> bool:
    return not any(name and is_on_hub(name) for name in (deployment.config.model, deployment.config.mmproj))
