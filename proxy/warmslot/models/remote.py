"""A configured model whose servers others run."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator

from warmslot.llamacpp.layout import DEFAULT_SLOTS
from warmslot.models.deployment import Commit, Deployment, ModelSpec
from warmslot.models.resources import Resources
from warmslot.plugin import ModelCard
from warmslot.plugin_manager.hook_runner import HookRunner
from warmslot.remote import kubernetes
from warmslot.remote.backend import RemoteBackend
from warmslot.remote.router import Router
from warmslot.tasks import Tasks, until


class RemoteDeployment(Deployment):
    backend: RemoteBackend

    def __init__(self, name: str, spec: ModelSpec, resources: Resources) -> None:
        super().__init__(name, spec, resources)
        self._users: Counter[RemoteBackend] = Counter()
        """The present backend, and those of earlier specs until their requests have ended."""
        self._discovery: asyncio.Task[None] | None = None
        self._tasks = Tasks()

    @property
    def card(self) -> ModelCard:
        router = self.backend.router
        vision = any(worker.facts.vision for worker in router.workers.values())
        return ModelCard(name=self.name, aliases=tuple(self.config.aliases), vision=vision, context=router.context)

    @property
    def outage(self) -> str | None:
        workers = self.backend.router.workers.values()
        if not all(worker.outage for worker in workers):
            return None
        return next((f"No worker is up. The first is {one.outage}" for one in workers), "No worker has been found")

    @property
    def slots(self) -> int:
        return DEFAULT_SLOTS * max(len(self.backend.router.workers), 1)

    @property
    def is_prepared(self) -> bool:
        return self.backend.router.is_checked

    async def prepare(self) -> None:
        # This waits for every worker's first check: the one that is still out may be the one that can see.
        await self.backend.router.any_order()

    async def stage(self, spec: ModelSpec) -> Commit:
        if spec.config.kubernetes:
            await kubernetes.check()
        return lambda: self._adopt(spec)

    @contextlib.asynccontextmanager
    async def using(self) -> AsyncIterator[RemoteBackend]:
        backend = self.backend
        backend.refresh()
        self._users[backend] += 1
        try:
            yield backend
        finally:
            self._users[backend] -= 1

    async def close(self) -> None:
        await self._tasks.cancel()
        for backend in self._users:
            await backend.close()

    async def close_when_idle(self) -> None:
        try:
            await until(lambda: not (self.admitted or self._users.total()))
        finally:
            await self.close()

    def _adopt(self, spec: ModelSpec) -> None:
        self.spec = spec
        config = spec.config
        plugins = spec.plugins
        router = Router(self.name, config)
        named = HookRunner(
            {chosen.name: plugins.instances[chosen.name] for chosen in plugins.chosen if chosen.is_named}
        )
        if self._users:
            self._tasks.spawn(self._retire(self.backend))
        self.backend = RemoteBackend(self.name, router, spec.hooks, named, self.events, lambda: self.is_shared)
        self._users[self.backend] = 0
        if self._discovery:
            self._discovery.cancel()
        if config.kubernetes:
            self._discovery = self._tasks.spawn(kubernetes.follow(config.kubernetes, router.update))
        else:
            router.update({url: url for url in config.urls})

    async def _retire(self, backend: RemoteBackend) -> None:
        await until(lambda: not self._users[backend])
        await backend.close()
        del self._users[backend]
