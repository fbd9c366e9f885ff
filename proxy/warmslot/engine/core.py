"""Which model answers a request, whether there is room for it, and the record that it leaves."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator

from warmslot.backends.remote.routing import SessionTable
from warmslot.config_loader import ResolvedConfig
from warmslot.engine.deployment import Deployment
from warmslot.engine.registry import Backend, ModelRegistry
from warmslot.engine.resources import Resources
from warmslot.errors import RequestError, SetupError, ShuttingDownError
from warmslot.observability.request_log import RequestLog, Trace
from warmslot.pipeline.generation import Emit, Generation
from warmslot.plugin import Record, Reply, Request
from warmslot.tasks import Tasks, until

log = logging.getLogger(__name__)


class Engine:
    def __init__(self, setup: ResolvedConfig, resources: Resources) -> None:
        self.setup = setup
        self.resources = resources
        self.registry = ModelRegistry(resources)
        self.request_log = RequestLog()
        self.sessions = SessionTable()
        self.ready = False
        self._draining = False
        self._interruptions: set[asyncio.Timeout] = set()
        self._traces: dict[str, Trace] = {}
        self._tasks = Tasks()

    @property
    def deployments(self) -> dict[str, Deployment]:
        return self.registry.deployments

    @property
    def in_flight(self) -> int:
        return len(self._interruptions)

    async def start(self, setup: ResolvedConfig) -> None:
        self.setup = setup
        await self.registry.start(setup)
        self.ready = True

    async def reconfigure(self, setup: ResolvedConfig) -> None:
        await self.registry.reconfigure(setup)
        self.setup = setup

    async def drain(self) -> None:
        """Refuse new requests, and give the others time to end."""
        self.ready, self._draining = False, True
        if self.in_flight:
            log.info("Waiting for %d requests to end. Press Ctrl-C again to stop now.", self.in_flight)
        deadline = time.monotonic() + self.setup.config.limits.drain_seconds
        try:
            await until(lambda: not self.in_flight or time.monotonic() > deadline)
        finally:
            for interruption in self._interruptions:
                interruption.reschedule(0)

    async def stop(self) -> None:
        self.ready = False
        await self.registry.stop()
        await self._tasks.wait(1)
        await self._tasks.cancel()

    def find(self, name: str | None) -> Deployment:
        if self._draining:
            raise ShuttingDownError()
        if not self.ready:
            raise RequestError("The models are loading.", status=503, code="loading", retry_after=2)
        return self.registry.named(name or self.setup.config.default_model)

    def generations(self, scope: str, request_id: str) -> list[Generation]:
        """The running replies of one call: one for each choice."""
        traces = (trace for key, trace in self._traces.items() if key.partition(".")[0] == request_id)
        return [trace.generation for trace in traces if trace.generation and trace.record.scope == scope]

    @contextlib.asynccontextmanager
    async def using(self, name: str | None) -> AsyncIterator[Backend]:
        """A model, loaded if need be, and kept loaded for the length of the block."""
        async with self._admitted(deployment := self.find(name)), self.registry.using(deployment) as backend:
            yield backend

    async def answer(self, request: Request, emit: Emit | None) -> Reply:
        async with self.running(request, may_reroute=True) as (backend, trace):
            return await backend.answer(request, emit, trace)

    @contextlib.asynccontextmanager
    async def running(self, request: Request, *, may_reroute: bool = False) -> AsyncIterator[tuple[Backend, Trace]]:
        """As `using`, for work that leaves a record."""
        deployment = self.find(request.model)
        request.requested_model, request.model = request.model, deployment.name
        record = Record(id=request.id, model=request.model, scope=request.scope, started=time.time())
        trace = Trace(record, quotes=self.setup.config.log_prompts)
        self._traces[request.id] = trace
        try:
            if may_reroute:
                deployment = await self._choose(request, deployment)
                request.model = record.model = deployment.name
            if deployment.adapters and not request.body.get("lora"):
                request.body["lora"] = deployment.adapters
            self.sessions.note(request)
            async with self._admitted(deployment), self.registry.using(deployment) as backend:
                yield backend, trace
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
            del self._traces[request.id]
            record.total_seconds, record.notes = time.time() - record.started, request.notes
            self._conclude(deployment, trace)

    async def _choose(self, request: Request, named: Deployment) -> Deployment:
        try:
            await named.prepare()
        except SetupError as error:
            raise _unavailable(error) from None
        cards = {name: deployment.card for name, deployment in self.deployments.items()} | {named.name: named.card}
        chosen = await named.hooks.first_text("choose_model", request=request, models=cards)
        if chosen is not None and chosen not in cards:
            raise RequestError(f"A plugin chose the unknown model {chosen!r}.", status=500, code="plugin_error")
        return self.deployments.get(chosen or "", named)

    @contextlib.asynccontextmanager
    async def _admitted(self, deployment: Deployment) -> AsyncIterator[None]:
        if deployment.in_flight >= deployment.slots + self.setup.config.limits.queue:
            message = f"The queue of model `{deployment.name}` is full."
            raise RequestError(message, status=429, code="queue_full", retry_after=1)
        deployment.in_flight += 1
        self._interruptions.add(interruption := asyncio.timeout(None))
        try:
            async with interruption:
                yield
        except SetupError as error:
            raise _unavailable(error) from None
        except TimeoutError:
            raise ShuttingDownError() from None
        finally:
            self._interruptions.remove(interruption)
            deployment.in_flight -= 1

    def _conclude(self, deployment: Deployment, trace: Trace) -> None:
        if trace.afterwork:
            trace.afterwork.pop().add_done_callback(lambda _: self._conclude(deployment, trace))
            return
        self.request_log.add(trace.record)
        if deployment.hooks.implements("request_ended"):
            self._tasks.spawn(deployment.hooks.notify("request_ended", record=trace.record))


def _unavailable(error: SetupError) -> RequestError:
    log.error("%s", error)
    return RequestError(str(error), status=503, code="model_unavailable", retry_after=5)
