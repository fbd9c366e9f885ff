"""The class that plugins extend."""

from typing import Any, ClassVar, Self

import pluggy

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

    @classmethod
    def migrate(cls, version: int, value: Any) -> Any:
        """Convert a value stored under an older `storage_version`. None reads as absent."""
        return None
