"""One configured model, wherever it runs."""

import abc
import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeAlias

from warmslot.config.schema import ModelConfig
from warmslot.config_loader import ResolvedConfig
from warmslot.launch.running import RunningServers
from warmslot.llamacpp.supervisor import Server
from warmslot.models.resources import Resources
from warmslot.pipeline.context import RequestContext
from warmslot.pipeline.logprobs import rules_out_drafts
from warmslot.plugin import JSON, ModelCard
from warmslot.plugin_manager.discovery import hooks_of
from warmslot.plugin_manager.hook_runner import HookRunner
from warmslot.plugin_manager.instances import PluginInstances, PluginSet
from warmslot.slots.backend import LocalBackend

Commit: TypeAlias = Callable[[], None]

UNDRAFTED_SECONDS = 300
"""Drafting stays off for this long after a request for log probabilities, as each change takes a load."""

_LIVE_KEYS = {
    "aliases",
    "preload",
    "pinned",
    "unload_after",
    "memory",
    "plugins",
    "llama_server",
    "shared_prompts",
    "truncate",
}


@dataclass(frozen=True)
class ModelSpec:
    """All that the configuration says of one model, with its plugins made."""

    config: ModelConfig
    llama_server: Path | None
    plugins: PluginSet
    shared_prompts: list[JSON]

    has_several_scopes: bool
    """Whether the keys, or a plugin that authenticates, tell of more than one."""

    @classmethod
    def of(cls, name: str, setup: ResolvedConfig, instances: PluginInstances) -> Self:
        config = setup.config.models[name]
        program = config.llama_server or setup.config.llama_server
        authenticates = any("authenticate" in hooks_of(one.plugin_class) for one in setup.server_plugins)
        return cls(
            config,
            program,
            instances.get(name, setup.plugins[name]),
            setup.shared_prompts[name],
            has_several_scopes=authenticates or setup.config.has_several_scopes,
        )

    @property
    def hooks(self) -> HookRunner:
        return self.plugins.hooks

    def has_servers_of(self, other: "ModelSpec") -> bool:
        ours, theirs = (spec.config.model_dump(exclude=_LIVE_KEYS) for spec in (self, other))
        return ours == theirs and self.llama_server == other.llama_server


class Deployment(abc.ABC):
    def __init__(self, name: str, spec: ModelSpec, resources: Resources) -> None:
        self.name = name
        self.spec = spec
        self.resources = resources
        self.local: LocalBackend | None = None
        """While its servers run on this machine."""
        self.meta: JSON = {}
        """What the servers of `last_launch` say of the model, such as its number of parameters."""
        self.events: Counter[str] = Counter()
        self.adapters: list[JSON] = []
        """The `lora` of requests that have none, if the operator has chosen one."""
        self.admitted: set[object] = set()
        """A ticket for each request that runs or waits, and whose client has no answer yet."""
        self.is_retired = False
        self.failure: str | None = None
        """Why it did not load, the last time that was tried."""
        self._past_restarts = 0
        self._scopes: set[str] = set()
        """The first two that have asked for it."""
        self._logprob_requests = 0
        self._drafts_from = -math.inf

    @contextlib.contextmanager
    def suited_to(self, ctx: RequestContext) -> Iterator[None]:
        """Around a request's use of the model. Servers that would serve it wrongly become outdated."""
        if len(self._scopes) < 2:
            self._scopes.add(ctx.request.scope)  # A header can make a second scope at any time.
        if not (ctx.endpoint.generates and rules_out_drafts(ctx.request)):
            yield
            return
        self._logprob_requests += 1
        try:
            yield
        finally:
            self._logprob_requests -= 1
            self._drafts_from = time.monotonic() + UNDRAFTED_SECONDS

    @property
    def may_draft(self) -> bool:
        return not self._logprob_requests and time.monotonic() >= self._drafts_from

    @property
    def is_shared(self) -> bool:
        """Whether it has several scopes to keep apart."""
        return self.spec.has_several_scopes or len(self._scopes) > 1

    @property
    def restarts(self) -> int:
        return self._past_restarts + sum(server.restarts for server in self.servers)

    @property
    def servers(self) -> list[Server]:
        return self.local.launched.servers if self.local else []

    @property
    def last_launch(self) -> RunningServers | None:
        """Its servers, which may have ended. None if a load would not start the same."""
        return None

    async def servers_metrics(self) -> list[str]:
        """What each of its servers answers at `/metrics`."""
        return []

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
    def outage(self) -> str | None:
        """Why it can't answer now, as far as is known. A model that only needs loading has none."""

    @property
    @abc.abstractmethod
    def slots(self) -> int:
        """How many requests it runs at once."""

    @property
    def hooks_in_use(self) -> list[HookRunner]:
        """Those of an earlier spec that it may still call."""
        return []

    @property
    @abc.abstractmethod
    def is_prepared(self) -> bool: ...

    @abc.abstractmethod
    async def prepare(self) -> None:
        """Learn what the card needs, without loading the model."""

    @abc.abstractmethod
    async def stage(self, spec: ModelSpec) -> Commit:
        """Do all of a change that can fail. Nothing takes effect until the result is called."""
