"""`warmslot serve`, from binding the port to the last server's end."""

import asyncio
import contextlib
import gc
import logging
import os
from collections.abc import AsyncIterator, Coroutine
from dataclasses import replace
from typing import Any

from aiohttp import web

from warmslot.api.app import Api
from warmslot.api.auth import warn_about_exposure
from warmslot.api.connections import Connections
from warmslot.config.values import Address
from warmslot.config_loader import ConfigSource, ResolvedConfig, follow_folders
from warmslot.engine.core import Engine
from warmslot.errors import SetupError
from warmslot.file_watch import Stamps, stamps_of, until_saved
from warmslot.models.resources import open_resources
from warmslot.observability import logs
from warmslot.observability.example import Example
from warmslot.platform import event_loop
from warmslot.platform.sockets import raise_descriptor_limit
from warmslot.plugin_manager.imports import tried_files
from warmslot.provision import fetch_default_model
from warmslot.tasks import in_daemon_thread

log = logging.getLogger(__name__)

BACKLOG = 2048
READ_BUFFER_BYTES = 64 * 1024
FIXED_KEYS = ("listen", "state_dir", "cache", "log_format")


class Service:
    def __init__(self, source: ConfigSource, setup: ResolvedConfig) -> None:
        self._source = source
        self._setup = setup
        self._stopping = asyncio.Event()
        self._hurry = asyncio.Event()
        self._hangup = asyncio.Event()
        self._stamps = self._watched()
        self.ready = asyncio.Event()
        self.url = ""
        self.engine: Engine
        self._api: Api

    def stop(self) -> None:
        """The first call lets running requests end. The second does not wait for them."""
        (self._hurry if self._stopping.is_set() else self._stopping).set()

    async def run_until_signalled(self) -> None:
        event_loop.handle_signals(stop=self.stop, reload=self._hangup.set)
        await self.run()

    async def run(self) -> None:
        async with open_resources(self._setup) as resources:
            self.engine = Engine(self._setup, resources)
            self._api = Api(self.engine)
            try:
                async with self._listening():
                    await _until(self._stopping, self._serve())
                    await _until(self._hurry, self.engine.drain())
            finally:
                await self.engine.stop()

    @contextlib.asynccontextmanager
    async def _listening(self) -> AsyncIterator[None]:
        address = self._setup.config.listen
        runner = web.AppRunner(
            self._api.app,
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=0.5,
            read_bufsize=READ_BUFFER_BYTES,
        )
        async with contextlib.AsyncExitStack() as stack:
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            assert runner.server
            connections = Connections(
                runner.server, raise_descriptor_limit(), lambda: self._setup.config.limits.read_seconds
            )
            try:
                listener = await asyncio.get_running_loop().create_server(
                    connections.accept, address.host, address.port, backlog=BACKLOG
                )
            except OSError as error:
                cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
                raise SetupError(f"Can't listen on {address}: {cause}. Choose another with --listen.") from None
            stack.callback(listener.close)
            self.url = Address(address.host, listener.sockets[0].getsockname()[1]).url
            log.info("Listening on %s", self.url)
            self._check_exposure()
            yield

    async def _serve(self) -> None:
        """Files are followed during the start too, which a plugin may hold up until it is mended."""
        if not (self._setup.config.models or self._setup.config.models_dir):
            name, files = await in_daemon_thread(fetch_default_model)
            self._source = replace(self._source, model=str(files.model), model_name=name)
            self._setup = self._source.load()
        await _first_of(self._start_and_stay(), self._follow())

    async def _start_and_stay(self) -> None:
        await self.engine.start(self._setup)
        self._adopt(self._setup)
        gc.freeze()  # What is loaded now lives for ever, and need not be looked at in each collection.
        self.ready.set()
        log.info(
            "Ready. The OpenAI base URL is %s/v1, and the status page is %s/ui. Try:\n\n  %s\n",
            self.url,
            self.url,
            self._example(),
        )
        await self._stopping.wait()

    def _adopt(self, setup: ResolvedConfig) -> None:
        """The engine has put this configuration in force."""
        self._setup = setup
        self._source = replace(self._source, names=setup.names)
        if setup.names:
            setup.names.save()
        logs.allow_quotes(setup.config.log_prompts)

    def _check_exposure(self) -> None:
        warn_about_exposure(self._setup.config, self._api.keys)

    def _watched(self) -> Stamps:
        return stamps_of([self._source.path, *self._setup.named_files] if self._source.path else [])

    async def _follow(self) -> None:
        await asyncio.gather(self._follow_configuration(), follow_folders(lambda: self._setup, self._hangup.set))

    async def _follow_configuration(self) -> None:
        while True:
            await self._next_change()
            self._hangup.clear()
            self._stamps = self._watched()
            try:
                setup = _as_far_as_live(await asyncio.to_thread(self._source.load), self._setup)
                self._stamps = stamps_of(setup.named_files) | self._stamps
                # A plugin may hold this up, and the next save may be its mend.
                await _first_of(self._put_in_force(setup), self._next_change())
            except Exception as error:
                trace = None if isinstance(error, SetupError) else error
                log.error("The new configuration is ignored, and the old one stays in force: %s", error, exc_info=trace)
                self._stamps = stamps_of(tried_files()) | self._stamps

    async def _next_change(self) -> None:
        await _until(self._hangup, until_saved(self._stamps))

    async def _put_in_force(self, setup: ResolvedConfig) -> None:
        await self.engine.reconfigure(setup)
        self._adopt(setup)
        if outdated := ", ".join(f"`{name}`" for name in setup.outdated_plugins):
            log.warning("A restart is needed for the new code of %s. The rest of the change is in force.", outdated)
        else:
            log.info("The new configuration is in force.")
        self._check_exposure()

    def _example(self) -> str:
        config = self._setup.config
        model = config.default_model or next(iter(config.models), "NAME")
        output = self.engine.find(model).card.outputs[0] if config.models else "text"
        return Example(self.url, model, output, needs_key=bool(config.api_keys)).command


def _as_far_as_live(new: ResolvedConfig, old: ResolvedConfig) -> ResolvedConfig:
    kept = {key: getattr(old.config, key) for key in FIXED_KEYS if getattr(old.config, key) != getattr(new.config, key)}
    for key in kept:
        log.warning("A change of `%s` takes effect at the next start.", key)
    return replace(new, config=new.config.model_copy(update=kept))


async def _until(interruption: asyncio.Event, work: Coroutine[Any, Any, None]) -> None:
    await _first_of(work, interruption.wait())


async def _first_of(*works: Coroutine[Any, Any, object]) -> None:
    """When one ends, the others are cancelled."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in tasks:
        if not task.cancelled():
            task.result()
