"""Where requests run: on this machine's servers, or on others."""

import abc
import copy
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Self, TypeAlias

from warmslot.errors import RequestError
from warmslot.pipeline.context import RequestContext
from warmslot.pipeline.conversations import Conversations
from warmslot.pipeline.lease import Lease
from warmslot.plugin import Miss
from warmslot.plugin_manager.hook_runner import HookRunner
from warmslot.prompts.model import ServedModel

Explain: TypeAlias = Callable[[], Awaitable[Miss | None]]


class Backend(abc.ABC):
    def __init__(self, model: ServedModel) -> None:
        self.model = model
        self.conversations = Conversations()

    @property
    def guards_urls(self) -> bool:
        """Whether its server has our rules on which URLs it fetches."""
        return False

    @property
    def identity(self) -> object:
        """Equal for two loads of a model if a request that has begun on one can go on on the other."""
        return self.model.name

    def with_plugins(self, hooks: HookRunner) -> Self:
        """A backend on the same servers. Requests that have begun keep the plugins that they began with."""
        if hooks is self.model.hooks:
            return self
        successor = copy.copy(self)
        successor.model = replace(self.model, hooks=hooks)
        return successor

    async def route(self, ctx: RequestContext) -> Self:
        """Refuse a request that it can't serve. Returns the backend for this request's other steps."""
        return self

    @abc.abstractmethod
    def acquire(self, ctx: RequestContext) -> AbstractAsyncContextManager[Lease]:
        """Wait for a slot, or pick a worker."""

    async def conclude(self, ctx: RequestContext) -> Explain | None:
        """Prepare for the next turn, once this one's slot is free. Returns what finds the cause of its miss."""
        return None

    async def may_retry(self, ctx: RequestContext, error: RequestError) -> bool:
        """Whether another attempt could succeed, unnoticed by the client."""
        return False
