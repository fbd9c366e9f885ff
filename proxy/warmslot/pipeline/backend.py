"""Where requests run: on this machine's servers, on others, or on the test harness's stand-in."""

import abc
from contextlib import AbstractAsyncContextManager
from typing import Self

from warmslot.errors import RequestError
from warmslot.pipeline.context import RequestContext
from warmslot.pipeline.conversations import Conversations
from warmslot.pipeline.lease import Lease
from warmslot.prompts.model import ServedModel


class Backend(abc.ABC):
    def __init__(self, model: ServedModel) -> None:
        self.model = model
        self.conversations = Conversations()

    async def route(self, ctx: RequestContext) -> Self:
        """Refuse a request that it can't serve. Returns the backend for this request's other steps."""
        return self

    @abc.abstractmethod
    def acquire(self, ctx: RequestContext) -> AbstractAsyncContextManager[Lease]:
        """Wait for a slot, or pick a worker."""

    async def may_retry(self, ctx: RequestContext, error: RequestError) -> bool:
        """Whether another attempt could succeed, unnoticed by the client."""
        return False
