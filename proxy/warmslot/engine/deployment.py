"""One configured model: its plugins, and loading and unloading its servers."""

import asyncio
import contextlib
import logging
from dataclasses import replace

from warmslot.config.loading import Setup
from warmslot.engine.launching import Launcher, inherited_environment
from warmslot.engine.model import LoadedModel
from warmslot.engine.resources import Resources
from warmslot.engine.runner import Runner
from warmslot.errors import RequestError, SetupError
from warmslot.host.chain import Chain
from warmslot.host.database import PluginStorage
from warmslot.host.discovery import ChosenPlugin
from warmslot.plugin import ModelCard, Plugin
from warmslot.provision import fetch_model, find_llama_server
from warmslot.servers.binary import Binary
from warmslot.slots.keeper import Keeper
from warmslot.slots.pool import Pool
from warmslot.slots.rates import Rates
from warmslot.tasks import in_daemon_thread

log = logging.getLogger(__name__)

SAVE_SECONDS = 60
"""How long an unload waits for its slots to be saved."""


class Deployment:
    def __init__(self, name: str, setup: Setup, resources: Resources) -> None:
        self.name = name
        self.config = setup.config.models[name]
        self.card = ModelCard(name=name, aliases=tuple(self.config.aliases), vision=self.config.mmproj is not None)
        self.runner: Runner | None = None
        self._llama_server = setup.config.llama_server
        self._resources = resources
        self.chain = Chain({chosen.name: self._instantiate(chosen) for chosen in setup.plugins[name]})

    async def load(self) -> None:
        config, resources = self.config, self._resources
        path = await in_daemon_thread(lambda: find_llama_server(self._llama_server))
        binary = await Binary.probe(path, inherited_environment())
        files = await in_daemon_thread(lambda: fetch_model(config.model, config.mmproj))
        self.card = replace(self.card, vision=files.mmproj is not None)
        launched = await Launcher(self.name, config, files, binary, resources.site).launch(self.chain)

        async with contextlib.AsyncExitStack() as on_failure:
            for server in launched.servers:
                on_failure.push_async_callback(server.stop)
            layout, context = launched.layout, launched.servers[0].context
            keeper = Keeper(resources.store, self.name, launched.fingerprint, Rates(launched.abilities))
            pool = Pool(launched.servers, keeper, shared_tokens=(layout.total or context) if layout.shared else None)
            model = LoadedModel(self.name, launched, pool, self.chain, config.context)
            model.exact_prompts = await model.renderer.wrapper_works()
            try:
                await self.chain.run("model_started", model=model)
            except RequestError as error:
                raise SetupError(f"Model `{self.name}` did not start: {error}") from None
            on_failure.pop_all()
        self.card = replace(self.card, context=model.context)
        self.runner = Runner(launched, model, pool, self.chain, config)
        log.info(
            "%s is ready: %d slots, %d tokens a conversation%s; %s",
            self.name,
            layout.slots * config.replicas,
            model.context,
            " from a shared pool" if layout.shared and layout.slots > 1 else "",
            launched.abilities,
        )

    async def unload(self) -> None:
        """Save the slots, and end the servers. The caller has let the requests end."""
        runner, self.runner = self.runner, None
        if not runner:
            return
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(SAVE_SECONDS):
                    await runner.pool.save_all()
        finally:
            await runner.monitor.stop()
            await runner.pool.tasks.cancel()
            await asyncio.gather(*(server.stop() for server in runner.launched.servers))

    def _instantiate(self, chosen: ChosenPlugin) -> Plugin:
        storage = PluginStorage(self._resources.database, self.name, chosen.name, chosen.plugin_class)
        try:
            return chosen.plugin_class(chosen.settings, storage)
        except Exception as error:
            raise SetupError(f"Plugin `{chosen.name}` did not start: {type(error).__name__}: {error}") from None
