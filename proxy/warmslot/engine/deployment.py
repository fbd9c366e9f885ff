"""One configured model, wherever it runs."""

import abc
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeAlias

from warmslot.backends.local.backend import LocalBackend
from warmslot.config.schema import ModelConfig
from warmslot.config_loader import ResolvedConfig
from warmslot.engine.resources import Resources
from warmslot.errors import SetupError
from warmslot.llamacpp.supervisor import Server
from warmslot.plugin import JSON, ModelCard, Plugin
from warmslot.plugin_manager.database import Database, PluginStorage
from warmslot.plugin_manager.discovery import ChosenPlugin
from warmslot.plugin_manager.hook_runner import HookRunner

Commit: TypeAlias = Callable[[], None]

_LIVE_KEYS = {"aliases", "preload", "pinned", "unload_after", "memory", "plugins", "llama_server"}


@dataclass(frozen=True)
class ModelSpec:
    """All that the configuration says of one model, with its plugins made."""

    config: ModelConfig
    llama_server: Path | None
    plugins: list[ChosenPlugin]
    instances: dict[str, Plugin] = field(compare=False)
    hooks: HookRunner = field(compare=False)

    @classmethod
    def of(cls, name: str, setup: ResolvedConfig, database: Database, earlier: "ModelSpec | None" = None) -> Self:
        config, plugins = setup.config.models[name], setup.plugins[name]
        if earlier and earlier.plugins == plugins:
            instances, hooks = earlier.instances, earlier.hooks
        else:
            instances = {chosen.name: _instantiate(chosen, name, database) for chosen in plugins}
            hooks = HookRunner(instances)
        return cls(config, config.llama_server or setup.config.llama_server, plugins, instances, hooks)

    def has_servers_of(self, other: "ModelSpec") -> bool:
        ours, theirs = (spec.config.model_dump(exclude=_LIVE_KEYS) for spec in (self, other))
        return ours == theirs and self.llama_server == other.llama_server


class Deployment(abc.ABC):
    def __init__(self, name: str, spec: ModelSpec, resources: Resources) -> None:
        self.name = name
        self.spec = spec
        self.resources = resources
        self.runner: LocalBackend | None = None
        """While its servers run on this machine."""
        self.events: Counter[str] = Counter()
        self.adapters: list[JSON] = []
        """The `lora` of requests that have none, if the operator has chosen one."""
        self.in_flight = 0
        """Requests that run or wait."""
        self.is_retired = False
        self.failure: str | None = None
        """Why it did not load, the last time that was tried."""
        self._past_restarts = 0

    @property
    def restarts(self) -> int:
        return self._past_restarts + sum(server.restarts for server in self.servers)

    @property
    def servers(self) -> list[Server]:
        return self.runner.launched.servers if self.runner else []

    @property
    def config(self) -> ModelConfig:
        return self.spec.config

    @property
    def hooks(self) -> HookRunner:
        return self.spec.hooks

    @property
    @abc.abstractmethod
    def card(self) -> ModelCard: ...

    @property
    @abc.abstractmethod
    def slots(self) -> int:
        """How many requests it runs at once."""

    @abc.abstractmethod
    async def prepare(self) -> None:
        """Learn what the card needs, without loading the model."""

    @abc.abstractmethod
    async def stage(self, spec: ModelSpec) -> Commit:
        """Do all of a change that can fail. Nothing takes effect until the result is called."""


def _instantiate(chosen: ChosenPlugin, model: str, database: Database) -> Plugin:
    try:
        return chosen.plugin_class(chosen.settings, PluginStorage(database, model, chosen.name, chosen.plugin_class))
    except Exception as error:
        raise SetupError(f"Plugin `{chosen.name}` did not start: {type(error).__name__}: {error}") from None
