"""Admitting requests, finding their model, and running each in a task of its own."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import AsyncIterator, Iterator, Sequence

from warmslot.config_loader import ResolvedConfig
from warmslot.engine.admission import Admission
from warmslot.engine.call_reports import CallReports, note_served
from warmslot.engine.forgetting import texts
from warmslot.engine.forgetting.forgetter import Forgetter
from warmslot.engine.inner import InnerCalls
from warmslot.erasure import Erasure
from warmslot.errors import RequestError, SetupError, ShuttingDownError
from warmslot.models.deployment import Deployment
from warmslot.models.registry import AnyBackend, ModelRegistry
from warmslot.models.remote import RemoteDeployment
from warmslot.models.resources import Resources
from warmslot.observability.request_log import RequestLog
from warmslot.pipeline import answering
from warmslot.pipeline import run as pipeline
from warmslot.pipeline.context import Endpoint, RequestContext
from warmslot.pipeline.generation import Emit, Generation
from warmslot.pipeline.stay import Stay
from warmslot.plugin import Caller, Message, ModelCard, Reply, Request
from warmslot.plugin_manager.hook_runner import HookRunner
from warmslot.plugin_manager.journal import Journal
from warmslot.plugin_manager.retention import journaled
from warmslot.remote.backend import RemoteBackend
from warmslot.remote.routing import SessionTable
from warmslot.tasks import Interrupter, Tasks, until
from warmslot.usage.totals import quota_refusal

log = logging.getLogger(__name__)


class Engine:
    def __init__(self, setup: ResolvedConfig, resources: Resources) -> None:
        self.setup = setup
        self.resources = resources
        self._running: dict[RequestContext, asyncio.Task[None]] = {}
        self._admission = Admission(self._running)
        self._previews: set[RequestContext] = set()
        self.registry = ModelRegistry(resources, self._hooks_in_use)
        self.request_log = RequestLog()
        self.sessions = SessionTable()
        self.is_open = False
        self.ready = False
        self._is_draining = False
        self._clients = Interrupter()
        self._tasks = Tasks()
        self._inner = InnerCalls(self.registry, self.answer)
        self.reports = CallReports(self._tasks, self.registry.plugins.collect)
        self.forgetter = Forgetter(
            setup.config, resources, self.registry, self.request_log, self.reports, self._end_requests_of
        )

    @property
    def deployments(self) -> dict[str, Deployment]:
        return self.registry.deployments

    @property
    def cards(self) -> dict[str, ModelCard]:
        return {name: deployment.card for name, deployment in self.deployments.items()}

    @property
    def in_flight(self) -> int:
        return len(self._clients)

    async def open(self, setup: ResolvedConfig) -> None:
        """Start the plugins and finish any forgetting, but load no model."""
        self.setup = setup
        await self.registry.open(setup)
        await self.forgetter.start()
        self.is_open = True

    async def start(self, setup: ResolvedConfig) -> None:
        await self.open(setup)
        await self.registry.start()
        self.ready = True

    async def reconfigure(self, setup: ResolvedConfig) -> None:
        await self.registry.reconfigure(setup)
        self.setup = setup

    async def drain(self) -> None:
        """Refuse new requests, and give the others time to end."""
        self.ready = False
        self._is_draining = True
        self.resources.store.hand_over()
        if self.in_flight:
            log.info("Waiting for %d requests to end. Press Ctrl-C again to stop now.", self.in_flight)
        deadline = time.monotonic() + self.setup.config.limits.drain_seconds
        try:
            await until(lambda: not self.in_flight or time.monotonic() > deadline)
        finally:
            self._clients.interrupt(ShuttingDownError)

    async def stop(self) -> None:
        self.ready = False
        try:
            await self._tasks.wait(self.resources.patience)
        finally:
            await self.forgetter.stop()
            await self._tasks.cancel()
            await self.registry.stop()

    def find(self, name: str | None) -> Deployment:
        if self._is_draining:
            raise ShuttingDownError()
        if not self.ready:
            raise RequestError("The models are loading.", status=503, code="loading", retry_after=2)
        return self.registry.named(name or self.setup.config.default_model)

    def check_health(self) -> None:
        """Raises unless requests can be answered. One broken model among others that work does not count."""
        default = self.find(None)
        loaded = [deployment for deployment in self.deployments.values() if deployment.servers]
        down = [one for one in loaded if not any(server.is_healthy for server in one.servers)]
        if default.failure and not loaded:
            self.registry.try_again(default)  # No request will have it loaded while this says not to send any.
            down = [default]
        if default in down or (down and down == loaded):
            message = "llama-server is down, or makes no progress."
            raise RequestError(message, status=503, code="model_unavailable", retry_after=2)

    def generations(self, scope: str, request_id: str) -> list[Generation]:
        """The running replies of one call: one for each choice."""
        ours = (
            ctx for ctx in self._running if (ctx.record.scope, ctx.record.id.partition(".")[0]) == (scope, request_id)
        )
        return [ctx.generation for ctx in ours if ctx.generation]

    async def prepare(self, deployment: Deployment, ctx: RequestContext | None = None) -> None:
        """Fetch and read a model's files, without loading it."""
        with self._admitted(deployment, ctx):
            await deployment.prepare()

    @contextlib.asynccontextmanager
    async def using(self, name: str | None, caller: Caller | None = None) -> AsyncIterator[AnyBackend]:
        """For calls that take no slot and leave no record: a model, kept loaded for the length of the block."""
        deployment = self.find(name)
        with self._admitted(deployment):
            async with self._clients.scope(), self.registry.using(deployment, caller) as backend:
                yield backend

    @contextlib.asynccontextmanager
    async def previewing(self, request: Request) -> AsyncIterator[AnyBackend]:
        """Like `using`, for a request that is only rendered or counted. Its model's plugins may still refuse it."""
        deployment = self._address(request)
        ctx = RequestContext(request, deployment.hooks)
        self._previews.add(ctx)
        note_served(ctx)
        try:
            async with pipeline.unrecorded(ctx), self.using(deployment.name, request.caller) as backend:
                await ctx.roster.start(backend.model.hooks, request)
                ready = backend
                if isinstance(backend, RemoteBackend) and request.kind == "chat":
                    ready = await backend.for_rendering()
                with self._inner.holding(ctx):
                    yield ready.with_plugins(ctx.roster.joined(ready.model.hooks))
        finally:
            self._previews.remove(ctx)
            self.registry.plugins.collect()

    async def answer(
        self, request: Request, endpoint: Endpoint | None = None, emit: Emit | None = None, stops: Sequence[str] = ()
    ) -> Reply:
        deployment = self._address(request)
        ctx = RequestContext(request, deployment.hooks, endpoint, emit, stops)
        ctx.may_quote = self.setup.config.log_prompts
        # A whole reply is counted before its client has it, so that the client's next call finds it in the totals.
        ctx.outcome.add_done_callback(lambda _: self._count(ctx) if ctx.record.status == 200 else None)
        task = self._tasks.spawn(self._run(ctx, deployment))
        self._running[ctx] = task
        task.add_done_callback(lambda _: self._ended(ctx))
        note_served(ctx, task)
        try:
            async with self._clients.scope():
                return await asyncio.shield(ctx.outcome)
        except (asyncio.CancelledError, ShuttingDownError) as error:
            # With a lease the server may be working for it, which must be seen to its end.
            if ctx.abandon(error if isinstance(error, Exception) else None) and not ctx.lease:
                task.cancel()
            raise

    async def forget_messages(
        self, scope: str, messages: Sequence[Message], model: str, *, everywhere: bool = True
    ) -> None:
        """Delete the scope's cached states that hold these messages, here and on the workers of their `model`.

        A conversation may have changed models, so `everywhere` also asks other models' workers that are up.
        """
        # A request that has been answered is still to be remembered, by plugins too.
        settling = [task for ctx, task in self._running.items() if ctx.record.scope == scope and ctx.outcome.done()]
        if settling:
            await asyncio.wait(settling, timeout=self.resources.patience)
        await texts.forget(self.resources.store, self.registry.loader, scope, messages)
        self.request_log.unquote(scope)
        for name, deployment in list(self.deployments.items()):
            is_own = model == name or model in deployment.config.aliases
            if isinstance(deployment, RemoteDeployment) and (is_own or everywhere):
                async with deployment.using() as backend:
                    await backend.forget(scope, messages, insists=is_own)

    def _end_requests_of(self, erasure: Erasure) -> list[RequestContext]:
        theirs = [ctx for ctx in self._running if erasure.owns(ctx.request.scope, ctx.request.caller.scope)]
        for ctx in theirs:
            error = RequestError("Its sender is being forgotten, so it was ended.", status=410, code="forgotten")
            self._admission.end(ctx, error)
        return theirs

    def _address(self, request: Request) -> Deployment:
        serves_client = bool(request.made_by and self.in_flight)  # A drain lets that client's request end.
        deployment = self.registry.named(request.model) if serves_client else self.find(request.model)
        request.requested_model = request.model
        request.model = deployment.name
        request.vision = deployment.card.vision
        request.inner_call = self._inner.ask
        return deployment

    async def _run(self, ctx: RequestContext, named: Deployment) -> None:
        async with pipeline.recorded(ctx, self.request_log.add):
            with journaled(self.resources.database, ctx.request) as journal:
                chosen = await self._choose(ctx, named)
                if not await answering.ask_plugins(ctx, ctx.roster.joined(chosen.hooks)):
                    await self._ask_model(ctx, chosen, journal)

    async def _choose(self, ctx: RequestContext, named: Deployment) -> Deployment:
        """Show the request to the plugins, which may refuse it or send it to another model."""
        await ctx.roster.start(ctx.hooks, ctx.request)
        if refusal := quota_refusal(self.resources.usage, ctx.request.caller, time.time()):
            raise refusal
        if not named.is_prepared:
            await self.prepare(named, ctx)
        deployments = self.deployments | {named.name: named}
        chosen = deployments[await pipeline.choose_model(ctx, self.cards | {named.name: named.card})]
        await ctx.roster.start(chosen.hooks, ctx.request)  # Its refusal must come before its load.
        return chosen

    async def _ask_model(self, ctx: RequestContext, chosen: Deployment, journal: Journal) -> None:
        if chosen.adapters and ctx.endpoint.generates and not ctx.request.body.get("lora"):
            ctx.request.body["lora"] = chosen.adapters
        self.sessions.note(ctx.request)
        with self._admitted(chosen, ctx), chosen.suited_to(ctx):
            ctx.outcome.add_done_callback(lambda _: chosen.admitted.discard(ctx))
            using = functools.partial(self.registry.using, chosen, ctx.request.caller)
            async with Stay(using, is_local=not chosen.config.is_remote) as stay:
                journal.is_holding = True
                ctx.outcome.add_done_callback(lambda _: self._release(journal, ctx))
                with self._inner.holding(ctx, stay):
                    await pipeline.run(ctx, stay)

    def _release(self, journal: Journal, ctx: RequestContext) -> None:
        is_refused = 400 <= ctx.record.status < 499  # At 499 the client has left, and may well come back.
        self.resources.database.release(journal, keep=not is_refused)

    def _hooks_in_use(self) -> Iterator[HookRunner]:
        for ctx in (*self._running, *self._previews):
            yield ctx.hooks
            yield from ctx.roster.in_use
        yield from (report.hooks for report in self.reports.unsent if report.hooks)

    def _ended(self, ctx: RequestContext) -> None:
        del self._running[ctx]
        if ctx.record.status != 200:
            self._count(ctx)
        self.registry.plugins.collect()

    def _count(self, ctx: RequestContext) -> None:
        """A caller that has spent its day's tokens loses what it has queued, or a burst would go far beyond them."""
        usage = self.resources.usage
        now = time.time()
        caller = ctx.request.caller
        was_counted = usage.add(ctx.record, now, is_person=caller.person is not None)
        if not (was_counted and quota_refusal(usage, caller, now)):
            return
        for deployment in self.deployments.values():
            queued = [one for one in self._admission.waiting_at(deployment) if one.request.caller.name == caller.name]
            for other in queued:
                if refusal := quota_refusal(usage, other.request.caller, now):
                    self._admission.turn_away(other, refusal, deployment)

    @contextlib.contextmanager
    def _admitted(self, deployment: Deployment, ctx: RequestContext | None = None) -> Iterator[None]:
        try:
            with self._admission.place(deployment, self.setup.config.limits.queue, ctx):
                yield
        except SetupError as error:
            log.error("%s", error)
            raise RequestError(str(error), status=503, code="model_unavailable", retry_after=5) from None
