"""A configured model whose servers others run."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from warmslot.backends.remote import kubernetes
from warmslot.backends.remote.backend import RemoteBackend
from warmslot.backends.remote.router import Router
from warmslot.engine.deployment import Commit, Deployment, ModelSpec
from warmslot.engine.resources import Resources
from warmslot.llamacpp.layout import DEFAULT_SLOTS
from warmslot.plugin import ModelCard
from warmslot.plugin_manager.hook_runner import HookRunner
from warmslot.tasks import Tasks, until


class RemoteDeployment(Deployment):
    relay: RemoteBackend

    def __init__(self, name: str, spec: ModelSpec, resources: Resources) -> None:
        super().__init__(name, spec, resources)
        self._relays: list[RemoteBackend] = []
        self._discovery: asyncio.Task[None] | None = None
        self._tasks = Tasks()

    @property
    def card(self) -> ModelCard:
        vision = any(worker.facts.get("vision") for worker in self.relay.router.workers.values())
        context = self.relay.model.known_context
        return ModelCard(name=self.name, aliases=tuple(self.config.aliases), vision=vision, context=context)

    @property
    def slots(self) -> int:
        return DEFAULT_SLOTS * max(len(self.relay.router.workers), 1)

    async def prepare(self) -> None:
        # This waits for every node's first check: the one that is still out may be the one that can see.
        await self.relay.router.any_order()

    async def stage(self, spec: ModelSpec) -> Commit:
        if spec.config.kubernetes:
            await kubernetes.check()
        return lambda: self._adopt(spec)

    @contextlib.asynccontextmanager
    async def using(self) -> AsyncIterator[RemoteBackend]:
        relay = self.relay
        relay.users += 1
        try:
            yield relay
        finally:
            relay.users -= 1

    async def close(self) -> None:
        await self._tasks.cancel()
        for relay in self._relays:
            await _close(relay)

    async def close_when_idle(self) -> None:
        try:
            await until(lambda: not self.in_flight)
        finally:
            await self.close()

    def _adopt(self, spec: ModelSpec) -> None:
        self.spec, config = spec, spec.config
        router = Router(config.remote_model or self.name, config.api_key)
        named = HookRunner({chosen.name: spec.instances[chosen.name] for chosen in spec.plugins if chosen.is_named})
        if self._relays:
            self._tasks.spawn(self._retire(self.relay))
        self.relay = RemoteBackend(self.name, router, (spec.hooks, named), config.context, self.events)
        self._relays.append(self.relay)
        if self._discovery:
            self._discovery.cancel()
        if config.kubernetes:
            self._discovery = self._tasks.spawn(kubernetes.follow(config.kubernetes, router.update))
        else:
            router.update({url: url for url in config.urls})

    async def _retire(self, relay: RemoteBackend) -> None:
        await until(lambda: not relay.users)
        await _close(relay)
        self._relays.remove(relay)


async def _close(relay: RemoteBackend) -> None:
    await relay.tasks.cancel()
    await relay.router.close()
