"""The nodes of one remote model, and the order in which to try them."""

import asyncio
import contextlib
import secrets
from collections.abc import Mapping
from dataclasses import replace

from warmslot.engine.remote.node import ANSWER_SECONDS, Node
from warmslot.engine.remote.placement import ASKED, Trail, best, ranked
from warmslot.errors import RequestError
from warmslot.tasks import Tasks, until

MAX_TRIES = 3


class Cluster:
    def __init__(self, model: str, key: str | None) -> None:
        self.model = model
        self.key = key
        self.nodes: dict[str, Node] = {}
        self.is_listed = False
        """Whether it has been told its nodes yet."""
        self._watches: dict[Node, asyncio.Task[None]] = {}
        self._tasks = Tasks()
        self._changed = asyncio.Event()

    @property
    def live(self) -> list[Node]:
        return [node for node in self.nodes.values() if node.up]

    def update(self, names: Mapping[str, str]) -> None:
        """Take the URLs that there now are, each with the name that it is ranked by."""
        for url in self.nodes.keys() - names.keys():
            self._tasks.spawn(self._retire(self.nodes.pop(url)))
        for url, name in names.items():
            if url not in self.nodes:
                node = self.nodes[url] = Node(url, name, self.model, self.key, self._changed.set)
                self._watches[node] = self._tasks.spawn(node.watch())
        self.is_listed = True
        self._changed.set()

    async def close(self) -> None:
        await self._tasks.cancel()
        for node in self._watches:
            node.client.close()

    async def any_order(self, *, has_images: bool = False) -> list[Node]:
        return (await self._ranked(secrets.token_hex(8), has_images=has_images))[:MAX_TRIES]

    async def order(self, trail: Trail, headers: Mapping[str, str], *, has_images: bool) -> list[Node]:
        nodes = await self._ranked(trail.first, has_images=has_images)
        asked = nodes[:ASKED]
        if len(asked) > 1 and all(node.is_warmslot for node in asked):
            answers = await asyncio.gather(*(node.offer(trail.keys, headers) for node in asked))
            # Requests that are on their way to a node are not in its own count yet.
            offers = {
                node: replace(offer, busy=offer.busy + node.in_flight)
                for node, offer in zip(asked, answers, strict=True)
                if offer
            }
            if offers:
                chosen = list(offers)[best(list(offers.values()), is_opening=trail.is_opening)]
                nodes.sort(key=lambda node: node is not chosen)
        return nodes[:MAX_TRIES]

    async def _ranked(self, key: str, *, has_images: bool) -> list[Node]:
        # Until each node has had its first check, fronts would not rank the same ones.
        with contextlib.suppress(TimeoutError):
            while not self.is_listed or any(not (node.up or node.failure) for node in self.nodes.values()):
                self._changed.clear()
                await asyncio.wait_for(self._changed.wait(), 0.2 if self.live else ANSWER_SECONDS + 1)
        if live := [node for node in self.live if has_images and node.facts.get("vision")] or self.live:
            return ranked(key, {node: node.name for node in sorted(live, key=lambda node: node.url)})
        cause = next((f"The first is {node.failure}." for node in self.nodes.values()), "None has been found.")
        raise RequestError(
            f"No server of the model is up. {cause}", status=503, code="model_unavailable", retry_after=2
        )

    async def _retire(self, node: Node) -> None:
        await until(lambda: not node.in_flight)
        self._watches.pop(node).cancel()
        node.client.close()
