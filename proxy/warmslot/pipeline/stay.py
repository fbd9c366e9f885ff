"""A request's hold on its model, which keeps that loaded.

A hook may wait for another model, which may have to take this one's place in memory. So the hold is let go meanwhile.
A background request also lets go for someone else's model.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any, Self, cast

from warmslot.errors import DisplacedError
from warmslot.pipeline.backend import Backend
from warmslot.prompts.model import ServedModel


class Stay:
    backend: Backend
    """It is another one after the model has been loaded anew."""

    def __init__(self, using: Callable[[], contextlib.AbstractAsyncContextManager[Backend]], *, is_local: bool) -> None:
        self.is_loose = False
        """Whether `away` lets go of the model."""
        self._using = using
        self._is_local = is_local
        self._hold: contextlib.AsyncExitStack | None = None
        self._absences = 0
        self._returning = asyncio.Lock()

    async def __aenter__(self) -> Self:
        self.backend = await self._take_hold()
        return self

    async def __aexit__(self, *error: Any) -> None:
        if self._hold:
            await self._hold.__aexit__(*error)

    @contextlib.asynccontextmanager
    async def loosened(self) -> AsyncIterator[ServedModel]:
        """Around hooks that run before anything is tied to the present servers. Gives the model to show them."""
        self.is_loose = self._is_local
        try:
            yield cast("ServedModel", _PresentModel(self))
        finally:
            self.is_loose = False
        await self._return()  # A hook may have cancelled its call, or left it running.

    @contextlib.asynccontextmanager
    async def away(self) -> AsyncIterator[None]:
        """Around a call that a hook makes."""
        self._absences += 1
        try:
            if self.is_loose:
                await self._let_go()
            yield
        finally:
            self._absences -= 1
            task = asyncio.current_task()
            if self.is_loose and not (self._absences or (task and task.cancelling())):
                await self._return()

    async def step_aside(self) -> None:
        """Let the model be unloaded, and wait until it is back."""
        identity = self.backend.identity
        await self._let_go()
        await self._return()
        if self.backend.identity != identity:
            raise DisplacedError()

    async def _let_go(self) -> None:
        if hold := self._hold:
            self._hold = None
            await hold.aclose()

    async def _return(self) -> None:
        async with self._returning:
            if not self._hold:
                self.backend = (await self._take_hold()).with_plugins(self.backend.model.hooks)

    async def _take_hold(self) -> Backend:
        hold = contextlib.AsyncExitStack()
        backend = await hold.enter_async_context(self._using())
        self._hold = hold
        return backend


class _PresentModel:
    """The stay's model, on whichever servers it has at the time."""

    def __init__(self, stay: Stay) -> None:
        self._stay = stay

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stay.backend.model, name)
