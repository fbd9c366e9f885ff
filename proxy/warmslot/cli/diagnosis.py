"""What `warmslot doctor` finds."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

from warmslot.cache.shared.tier import Share
from warmslot.cache.shared.trial import try_store
from warmslot.config_loader import ResolvedConfig
from warmslot.errors import RequestError, SetupError
from warmslot.launch.command_line import environment
from warmslot.llamacpp.advice import Hardware, advice
from warmslot.llamacpp.binary import Binary, ask
from warmslot.llamacpp.capabilities import Feature
from warmslot.models.announcer import summary
from warmslot.models.deployment import ModelSpec
from warmslot.models.local import LocalDeployment
from warmslot.models.remote import RemoteDeployment
from warmslot.models.resources import Resources, open_resources
from warmslot.observability.units import duration, size
from warmslot.platform.machine import usable_cores
from warmslot.plugin_manager.instances import PluginInstances
from warmslot.provision import find_llama_server

FEATURES = {
    "--mmproj": "images",
    "--flash-attn": "flash attention",
    "--reasoning-budget": "reasoning",
    "--rerank": "reranking",
    "--rpc": "RPC",
}


class Doctor:
    def __init__(self, setup: ResolvedConfig) -> None:
        # With no disk, it can run beside a Warmslot that holds the state folder.
        cache = setup.config.cache.model_copy(update={"disk": 0})
        self._setup = replace(setup, config=setup.config.model_copy(update={"cache": cache}))
        self._said: set[str] = set()
        self.failures = 0

    async def report(self) -> AsyncIterator[str]:
        config = self._setup.config
        local = [model for model in config.models.values() if not model.is_remote]
        configured = [model.llama_server or config.llama_server for model in local]
        for path in dict.fromkeys(configured if config.models else [config.llama_server]):
            for line in await self._binary(find_llama_server(path)):
                yield line
        async with open_resources(self._setup) as resources:
            for name in config.models:
                yield f"\nModel {name}"
                try:
                    lines = await self._model(name, resources)
                except (SetupError, RequestError) as error:
                    self.failures += 1
                    lines = [f"FAILED: {error}"]
                for line in lines:
                    yield f"  {line}"
            if share := resources.store.share:
                yield f"\nShared cache {share.location}"
                for line in await self._store(share):
                    yield f"  {line}"

    async def _store(self, share: Share) -> list[str]:
        try:
            trial = await try_store(share)
        except OSError as error:
            self.failures += 1
            return [f"FAILED: {error}"]
        holds = "No machine with this `shared_secret` has used it yet."
        if trial.size is not None:
            holds = f"It holds {size(trial.size)} of {size(share.limit)}."
        rates = f"writes {size(trial.write_rate)}/s, and reads {size(trial.read_rate)}/s on one connection"
        return [f"It answers in {duration(trial.latency)}, {rates}.", holds]

    async def _binary(self, path: Path) -> list[str]:
        env = environment({})
        binary = await Binary.probe(path, env)
        hardware = await Hardware.inspect()
        version = [line for line in (await ask(path, ["--version"], env)).splitlines() if "version" in line]
        notes = list(advice(hardware, binary, uses_gpu=bool(binary.gpus)))
        self._said.update(notes)
        return [
            f"llama-server {path}",
            *(f"  {line}" for line in version[:1]),
            f"  CPU: {usable_cores()} cores; built for {', '.join(binary.cpu_features or ['it does not say'])}",
            *([f"  GPU: {gpu}" for gpu in binary.gpus] or ["  GPU: none"]),
            f"  Features: {', '.join(name for flag, name in FEATURES.items() if flag in binary.flags)}",
            *(f"  WARNING: {note}" for note in notes),
        ]

    async def _model(self, name: str, resources: Resources) -> list[str]:
        spec = ModelSpec.of(name, self._setup, PluginInstances(resources.database))
        if spec.config.is_remote:
            return await self._remote(RemoteDeployment(name, spec, resources))
        deployment = LocalDeployment(name, spec, resources)
        await deployment.load()
        try:
            backend = deployment.local
            assert backend
            identity = await backend.sharing.join()
            return [
                str(spec.config.model),
                str(backend),
                *summary(backend.launched),
                f"Memory: about {deployment.size / 1024**2:,.0f} MB",
                f"Images: {'yes' if deployment.card.vision else 'no'}",
                f"Proved: {', '.join(one for one in Feature if backend.launched.capabilities.has(one)) or 'nothing'}",
                *([f"Shares snapshots with machines that show {identity.name[:12]} here"] if identity else []),
                *(f"WARNING: lost {loss}" for loss in backend.slots.checks.lost.values()),
                *(f"Replica {n}: {' '.join(flags)}" for n, flags in enumerate(backend.launched.placements) if flags),
                *(f"WARNING: {note}" for note in backend.launched.advice if note not in self._said),
            ]
        finally:
            await deployment.unload()

    async def _remote(self, deployment: RemoteDeployment) -> list[str]:
        (await deployment.stage(deployment.spec))()
        try:
            with contextlib.suppress(RequestError):
                await deployment.prepare()
            workers = deployment.backend.router.workers.values()
            self.failures += not any(worker.up for worker in workers)
            lines = [f"{worker.url}: {worker.kind if worker.up else worker.failure}" for worker in workers]
            return lines or ["No server found."]
        finally:
            await deployment.close()
