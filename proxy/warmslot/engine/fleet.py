"""All models, and which one answers a request."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator

from warmslot.config.loading import Setup
from warmslot.engine.deployment import Deployment
from warmslot.engine.generation import Emit
from warmslot.engine.journal import Journal, Trace
from warmslot.engine.resources import Resources
from warmslot.engine.runner import Runner
from warmslot.errors import RequestError, ShuttingDownError
from warmslot.plugin import Record, Reply, Request
from warmslot.tasks import Tasks

log = logging.getLogger(__name__)


class Fleet:
    def __init__(self, setup: Setup, resources: Resources) -> None:
        self.setup = setup
        self.resources = resources
        self.deployments: dict[str, Deployment] = {}
        self.journal = Journal()
        self.ready = False
        self._draining = False
        self._in_flight: Counter[str] = Counter()
        self._interruptions: set[asyncio.Timeout] = set()
        self._tasks = Tasks()

    async def start(self, setup: Setup) -> None:
        self.setup = setup
        self.deployments = {name: Deployment(name, setup, self.resources) for name in setup.config.models}
        # One at a time: each server sizes itself by the memory that it finds free.
        for deployment in self.deployments.values():
            await deployment.load()
        self.ready = True

    async def drain(self) -> None:
        """Refuse new requests, and give the others time to end."""
        self.ready, self._draining = False, True
        if count := self._in_flight.total():
            log.info("Waiting for %d requests to end. Press Ctrl-C again to stop now.", count)
        deadline = time.monotonic() + self.setup.config.limits.drain_seconds
        try:
            while self._in_flight.total() and time.monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        finally:
            for interruption in self._interruptions:
                interruption.reschedule(0)

    async def stop(self) -> None:
        self.ready = False
        await asyncio.gather(*(deployment.unload() for deployment in self.deployments.values()))
        await self._tasks.wait(1)
        await self._tasks.cancel()

    def find(self, name: str | None) -> Deployment:
        if self._draining:
            raise ShuttingDownError()
        if not self.ready:
            raise RequestError("The models are loading.", status=503, code="loading", retry_after=2)
        name = name or self.setup.config.default_model
        for deployment in self.deployments.values():
            if name == deployment.name or name in deployment.card.aliases:
                return deployment
        if not name or len(self.deployments) == 1:
            return next(iter(self.deployments.values()))
        message = f"There is no model {name[:100]!r}. The models are: {', '.join(self.deployments)}."
        raise RequestError(message, status=404, code="model_not_found", param="model")

    @contextlib.asynccontextmanager
    async def using(self, name: str | None) -> AsyncIterator[Runner]:
        """A model, kept loaded for the length of the block."""
        runner = self.find(name).runner
        assert runner
        yield runner

    async def answer(self, request: Request, emit: Emit | None) -> Reply:
        deployment = self.find(request.model)
        request.requested_model, request.model = request.model, deployment.name
        record = Record(id=request.id, model=request.model, scope=request.scope, started=time.time())
        trace = Trace(record)
        try:
            deployment = await self._choose(request, deployment)
            request.model = record.model = deployment.name
            return await self._admit(deployment, request, emit, trace)
        except RequestError as error:
            record.status, record.error = error.status, error.code or "invalid_request"
            raise
        except asyncio.CancelledError:
            record.status, record.error = 499, "client_left"
            raise
        except Exception:
            record.status, record.error = 500, "internal_error"
            raise
        finally:
            record.total_seconds, record.notes = time.time() - record.started, request.notes
            self._tasks.spawn(self._conclude(deployment, trace))

    async def _choose(self, request: Request, named: Deployment) -> Deployment:
        cards = {name: deployment.card for name, deployment in self.deployments.items()}
        chosen = await named.chain.first_text("choose_model", request=request, models=cards)
        if chosen is not None and chosen not in self.deployments:
            raise RequestError(f"A plugin chose the unknown model {chosen!r}.", status=500, code="plugin_error")
        return self.deployments[chosen] if chosen else named

    async def _admit(self, deployment: Deployment, request: Request, emit: Emit | None, trace: Trace) -> Reply:
        runner, name = deployment.runner, deployment.name
        assert runner
        slots = runner.launched.layout.slots * deployment.config.replicas
        if self._in_flight[name] >= slots + self.setup.config.limits.queue:
            message = f"The queue of model `{name}` is full."
            raise RequestError(message, status=429, code="queue_full", retry_after=1)
        self._in_flight[name] += 1
        interruption = asyncio.timeout(None)
        self._interruptions.add(interruption)
        try:
            async with interruption:
                return await runner.answer(request, emit, trace)
        except TimeoutError:
            raise ShuttingDownError() from None
        finally:
            self._interruptions.remove(interruption)
            self._in_flight[name] -= 1

    async def _conclude(self, deployment: Deployment, trace: Trace) -> None:
        if trace.afterwork:
            await asyncio.wait(trace.afterwork)
        self.journal.add(trace.record)
        await deployment.chain.notify("request_ended", record=trace.record)
