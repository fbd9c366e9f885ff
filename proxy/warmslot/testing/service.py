"""Warmslot's engine and HTTP layer, as the harness runs them: on a private socket, and watched."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web

from warmslot.api.app import Api
from warmslot.api.auth import Keys
from warmslot.config_loader import ResolvedConfig
from warmslot.engine.core import Engine
from warmslot.launch.host import Host
from warmslot.models.resources import Resources, open_resources
from warmslot.pipeline.context import RequestContext
from warmslot.platform import sockets
from warmslot.plugin import Caller, Request


class WatchedEngine(Engine):
    def __init__(self, setup: ResolvedConfig, resources: Resources) -> None:
        super().__init__(setup, resources)
        self.seen: list[tuple[RequestContext, Request]] = []
        """In order of arrival, each with the request that it began with."""

    async def until_idle(self) -> None:
        """Until the hooks that follow a reply have run, and the next turn's prefix is evaluated."""
        while work := [*self._running.values(), *self._idle_work()]:
            await asyncio.wait(work)
        for report in list(self.reports.unsent):
            await report.sent.wait()

    def _idle_work(self) -> list[asyncio.Task[None]]:
        managers = [deployment.local.slots for deployment in self.deployments.values() if deployment.local]
        return [asyncio.create_task(slots.tasks.wait()) for slots in managers if slots.idle_work]

    async def _run(self, ctx: RequestContext, *arguments: Any, **options: Any) -> None:
        self.seen.append((ctx, ctx.request))
        await super()._run(ctx, *arguments, **options)


class _OpenTo(Keys):
    def __init__(self, caller: Caller) -> None:
        super().__init__([])
        self._caller = caller

    def find(self, headers: Mapping[str, str]) -> Caller:
        return self._caller


@dataclass
class Running:
    engine: WatchedEngine
    api: Api
    client: aiohttp.ClientSession

    @contextlib.contextmanager
    def open_to(self, caller: Caller) -> Iterator[None]:
        """Unless there are `api_keys`, whoever no plugin authenticates is this caller."""
        keys = self.api.keys
        if not self.engine.setup.config.api_keys:
            self.api.keys = _OpenTo(caller)
        try:
            yield
        finally:
            self.api.keys = keys


@contextlib.asynccontextmanager
async def running(setup: ResolvedConfig, host: Host, socket: Path) -> AsyncIterator[Running]:
    """The caller stops the engine, if its plugins are to hear of that."""
    async with open_resources(setup, host) as resources, contextlib.AsyncExitStack() as stack:
        engine = WatchedEngine(setup, resources)
        api = Api(engine)
        runner = web.AppRunner(api.app, access_log=None, handler_cancellation=True)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.UnixSite(runner, socket).start()
        await engine.start(setup)
        async with aiohttp.ClientSession("http://localhost", connector=sockets.connector(socket)) as client:
            yield Running(engine, api, client)
