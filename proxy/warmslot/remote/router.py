"""The workers of one remote model, and the order in which to try them."""

import asyncio
import contextlib
import secrets
from collections.abc import Mapping
from dataclasses import replace

from warmslot.config.schema import ModelConfig
from warmslot.errors import RequestError
from warmslot.prompts.conversation import Conversation
from warmslot.remote.routing import ASKED, best, keys_of, ranked
from warmslot.remote.worker import ANSWER_SECONDS, Worker
from warmslot.tasks import Tasks, until

MAX_TRIES = 3


class Router:
    def __init__(self, name: str, config: ModelConfig) -> None:
        self._model = config.remote_model or name
        self._config = config
        self.workers: dict[str, Worker] = {}
        self.is_listed = False
        """Whether it has been told its workers yet."""
        self._watches: dict[Worker, asyncio.Task[None]] = {}
        self._tasks = Tasks()
        self._changed = asyncio.Event()

    @property
    def live(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.up]

    @property
    def is_checked(self) -> bool:
        """Whether each worker has had its first check. Until then, routers would not rank the same ones."""
        return self.is_listed and all(worker.up or worker.failure for worker in self.workers.values())

    @property
    def context(self) -> int | None:
        sizes = [self._config.context, *(worker.facts.context for worker in self.workers.values())]
        return min(filter(None, sizes), default=None)

    @property
    def template(self) -> str | None:
        return next((text for worker in self.live if (text := worker.facts.template)), None)

    def update(self, names: Mapping[str, str]) -> None:
        """Take the URLs that there now are, each with the name that it is ranked by."""
        for url in self.workers.keys() - names.keys():
            self._tasks.spawn(self._retire(self.workers.pop(url)))
        for url, name in names.items():
            if url not in self.workers:
                worker = self.workers[url] = Worker(url, name, self._model, self._config, self._changed.set)
                self._watches[worker] = self._tasks.spawn(worker.watch())
        self.is_listed = True
        self._changed.set()

    async def close(self) -> None:
        await self._tasks.cancel()
        for worker in self._watches:
            await worker.client.close()

    async def any_order(self, *, has_images: bool = False) -> list[Worker]:
        return (await self._ranked(secrets.token_hex(8), has_images=has_images))[:MAX_TRIES]

    async def order(self, conversation: Conversation, headers: Mapping[str, str], *, has_images: bool) -> list[Worker]:
        workers = await self._ranked(conversation.scope + conversation.first, has_images=has_images)
        asked = workers[:ASKED]
        if len(asked) > 1 and all(worker.is_warmslot for worker in asked):
            answers = await asyncio.gather(*(worker.load(keys_of(conversation), headers) for worker in asked))
            # Requests that are on their way to a worker are not in its own count yet.
            loads = {
                worker: replace(load, busy=load.busy + worker.in_flight)
                for worker, load in zip(asked, answers, strict=True)
                if load
            }
            if loads:
                chosen = list(loads)[best(list(loads.values()), is_opening=conversation.is_opening)]
                workers.sort(key=lambda worker: worker is not chosen)
        return workers[:MAX_TRIES]

    async def _ranked(self, key: str, *, has_images: bool) -> list[Worker]:
        with contextlib.suppress(TimeoutError):
            while not self.is_checked:
                self._changed.clear()
                await asyncio.wait_for(self._changed.wait(), 0.2 if self.live else ANSWER_SECONDS + 1)
        seeing = [worker for worker in self.live if worker.facts.vision]
        live = seeing if has_images and seeing else self.live
        if live:
            return ranked(key, {worker: worker.name for worker in sorted(live, key=lambda worker: worker.url)})
        cause = next((f"The first is {worker.failure}." for worker in self.workers.values()), "None has been found.")
        raise RequestError(
            f"No server of the model is up. {cause}", status=503, code="model_unavailable", retry_after=2
        )

    async def _retire(self, worker: Worker) -> None:
        await until(lambda: not worker.in_flight)
        self._watches.pop(worker).cancel()
        await worker.client.close()
