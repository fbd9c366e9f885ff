"""A configured model whose servers others run."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from warmslot.engine.deployment import Commit, Deployment, Spec
from warmslot.engine.remote import kubernetes
from warmslot.engine.remote.cluster import Cluster
from warmslot.engine.remote.relay import Relay
from warmslot.engine.resources import Resources
from warmslot.host.chain import Chain
from warmslot.plugin import ModelCard
from warmslot.servers.layout import DEFAULT_SLOTS
from warmslot.tasks import Tasks, until


class RemoteDeployment(Deployment):
    relay: Relay

    def __init__(self, name: str, spec: Spec, resources: Resources) -> None:
        super().__init__(name, spec, resources)
        self._relays: list[Relay] = []
        self._discovery: asyncio.Task[None] | None = None
        self._tasks = Tasks()

    @property
    def card(self) -> ModelCard:
        vision = any(node.facts.get("vision") for node in self.relay.cluster.nodes.values())
        context = self.relay.model.known_context
        return ModelCard(name=self.name, aliases=tuple(self.config.aliases), vision=vision, context=context)

    @property
    def slots(self) -> int:
        return DEFAULT_SLOTS * max(len(self.relay.cluster.nodes), 1)

    async def prepare(self) -> None:
        # This waits for every node's first check: the one that is still out may be the one that can see.
        await self.relay.cluster.any_order()

    async def stage(self, spec: Spec) -> Commit:
        if spec.config.kubernetes:
            await kubernetes.check()
        return lambda: self._adopt(spec)

    @contextlib.asynccontextmanager
    async def using(self) -> AsyncIterator[Relay]:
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

    def _adopt(self, spec: Spec) -> None:
        self.spec, config = spec, spec.config
        cluster = Cluster(config.remote_model or self.name, config.api_key)
        named = Chain({chosen.name: spec.instances[chosen.name] for chosen in spec.plugins if chosen.is_named})
        if self._relays:
            self._tasks.spawn(self._retire(self.relay))
        self.relay = Relay(self.name, cluster, (spec.chain, named), config.context, self.events)
        self._relays.append(self.relay)
        if self._discovery:
            self._discovery.cancel()
        if config.kubernetes:
            self._discovery = self._tasks.spawn(kubernetes.follow(config.kubernetes, cluster.update))
        else:
            cluster.update({url: url for url in config.urls})

    async def _retire(self, relay: Relay) -> None:
        await until(lambda: not relay.users)
        await _close(relay)
        self._relays.remove(relay)


async def _close(relay: Relay) -> None:
    await relay.tasks.cancel()
    await relay.cluster.close()
