"""The right to run one request on one server."""

import abc
from typing import Any

from warmslot.llamacpp.client import Listener
from warmslot.plugin import JSON


class Lease(abc.ABC):
    """`Backend.acquire` gives one for the length of a block. The defaults suit a server that manages its own slots."""

    is_paused = False
    """Whether `stream` has ended before the reply did. It is then called again, on another lease."""

    @property
    def is_interruptible(self) -> bool:
        """Whether `stream` may be cancelled now."""
        return True

    async def prepare(self) -> None:
        """Evict what is in the way, and restore what is needed."""
        return

    @abc.abstractmethod
    async def stream(self, path: str, body: JSON, listener: Listener) -> None:
        """Give each event of the reply to `listener`, until it returns True."""

    @abc.abstractmethod
    async def post(self, path: str, body: JSON) -> Any: ...

    def generating(self, tokens: int) -> None:
        """The reply has grown to this length."""
        return

    async def raw_reply(self) -> tuple[str, int] | None:
        """The ended reply as the model wrote it, and its length in tokens, if the server shows them."""
        return None

    async def settle(self) -> None:
        """Wait until the server has stopped working on the reply, and fill in `Reply.raw`."""
        return
