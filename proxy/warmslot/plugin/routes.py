"""HTTP routes."""

import enum
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from warmslot.errors import RequestError, openai_error
from warmslot.plugin.messages import JSON
from warmslot.plugin.model import ModelCard
from warmslot.plugin.request import Caller

if TYPE_CHECKING:
    from aiohttp import web


class Rights(enum.Enum):
    """Who may call a route. Where no keys are set, everyone is an admin."""

    NONE = enum.auto()
    """Anyone, from anywhere, as for a health check."""

    PAGE = enum.auto()
    """Anyone who uses an allowed host name. For files with no data in them: a browser can't send a key for those."""

    KEY = enum.auto()
    """Any key but a `monitor` one."""

    MONITOR = enum.auto()
    """An admin, or a `monitor` key. For answers that hold nobody's name or text."""

    ADMIN = enum.auto()


class Call(Protocol):
    """One HTTP call."""

    @property
    def http(self) -> "web.Request": ...

    @property
    def params(self) -> Mapping[str, str]:
        """The values of the `{names}` in the route's path."""

    @property
    def caller(self) -> Caller: ...

    @property
    def scope(self) -> str:
        """As `Request.scope`."""

    @property
    def models(self) -> Mapping[str, ModelCard]: ...

    @property
    def loaded(self) -> Collection[str]:
        """The names of the models whose servers run on this machine."""

    def model(self, name: str) -> ModelCard:
        """The model that would answer a request with this name. Raises `RequestError` if there is none."""

    async def load(self, name: str) -> None:
        """Load a model, as a request for it would."""

    async def post(self, path: str, body: JSON) -> Any:
        """What another route's handler returns for `body`, such as `/v1/embeddings`. The caller needs its rights."""

    def promise_json(self) -> None:
        """The handler will return a JSON value. If that takes long, the client is sent spaces meanwhile."""

    async def json(self) -> JSON:
        """The body, within `limits.body`. Raises `RequestError` unless it is a JSON object."""


@dataclass(frozen=True)
class Route:
    method: str

    path: str
    """In aiohttp's syntax, such as `/notes/{id}`."""

    handler: Callable[[Any], Awaitable[Any]]
    """Takes a `Call`. It returns a JSON value, a text, or an aiohttp response, or raises `RequestError`."""

    rights: Rights = Rights.KEY
    error_body: Callable[[RequestError], JSON] = openai_error
