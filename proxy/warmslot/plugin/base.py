"""The class that plugins extend."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import pluggy

from warmslot.errors import MisuseError
from warmslot.plugin.messages import Message
from warmslot.plugin.reply import Reply
from warmslot.plugin.request import Request
from warmslot.plugin.storage import ScratchStorage, Storage
from warmslot.strict import StrictModel

hook = pluggy.HookimplMarker("warmslot")


class Settings(StrictModel):
    """The base of a plugin's settings. It is a frozen pydantic model that refuses unknown keys."""


class Plugin:
    """One instance serves one model. For the server-wide hooks there is one more.

    To take settings, annotate `settings` with your own subclass of `Settings`.
    """

    settings: Settings

    storage_version: ClassVar[int] = 1
    """Raise this when the shape of what you store changes, and convert older values in `migrate`."""

    hook_seconds: ClassVar[float] = 30
    """How long an `async` hook may take, unless it has a deadline of its own. Then it is cancelled, and has failed."""

    def __init__(self, settings: Settings, storage: Storage) -> None:
        self.settings = settings
        self.storage = storage
        self.setup()

    def setup(self) -> None:
        """Override this to make the instance's own attributes."""

    def with_settings(self, **changes: Any) -> Self:
        """Another instance, to try settings on. Its storage is empty and is not kept, and no hook fires for it."""
        return type(self)(self.settings.model_validate(dict(self.settings) | changes), ScratchStorage())

    async def chat(self, request: Request, messages: Sequence[Message], *, model: str = "", **fields: Any) -> Reply:
        """Ask a model, by default the request's, in the scope and usage of the request's caller.

        `fields` are those of an OpenAI chat. The model's plugins see that chat, apart from this one.
        """
        wanted = Request(body={"messages": list(messages), **fields}, model=model)
        reply: Reply = await request.inner_call(self, request, wanted)
        return reply

    async def embed(
        self, request: Request, texts: Sequence[str], *, model: str = "", **fields: Any
    ) -> list[list[float]]:
        """A vector for each text, on the same terms as `chat`. The default model is the first that embeds."""
        if isinstance(texts, str):
            raise MisuseError("`embed` takes a list of texts, not one text")
        if not texts:
            return []
        wanted = Request(body={"input": list(texts), **fields}, kind="pooling", model=model)
        reply: Reply = await request.inner_call(self, request, wanted)
        return [result["embedding"] for result in reply.extra["results"]]

    @classmethod
    def migrate(cls, version: int, value: Any) -> Any:
        """Convert a value stored under an older `storage_version`. None reads as absent."""
        return None
