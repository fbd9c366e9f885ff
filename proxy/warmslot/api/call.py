"""One HTTP call, as its route's handler gets it."""

import asyncio
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from aiohttp import web

from warmslot.api.auth import scope_of
from warmslot.api.body import read_json
from warmslot.api.dialects.base import BuiltInDialect
from warmslot.api.padding import Padding
from warmslot.api.uploads import UPLOAD
from warmslot.engine.core import Engine
from warmslot.errors import RequestError
from warmslot.plugin import JSON, Caller, Dialect, ModelCard, Record, Request, Rights, Route
from warmslot.tasks import compute
from warmslot.validation.choices import MAX_COPIED_BYTES, fan_out, is_slow_to_check
from warmslot.validation.generation import Delivery
from warmslot.validation.text_size import MAX_REST, check_text_size


@dataclass
class HttpCall:
    """It implements `warmslot.plugin.Call`."""

    engine: Engine
    http: web.Request
    params: Mapping[str, str]
    id: str
    caller: Caller = field(default_factory=Caller)

    posts: Mapping[str, Route] = field(default_factory=dict)
    """The routes that take a POST, by path."""

    body: JSON | None = None
    """Once it has been read."""

    requested_model: object = None
    """The body's `model`, which a dialect may take out of it."""

    notes: JSON = field(default_factory=dict)
    """What the client should be told of how its body was read."""

    padding: Padding | None = None
    """None where the answer goes to another handler, and not to the client."""

    @property
    def scope(self) -> str:
        return scope_of(self.caller, self.http.headers)

    @property
    def models(self) -> Mapping[str, ModelCard]:
        return self.engine.cards

    @property
    def loaded(self) -> Collection[str]:
        return [name for name, deployment in self.engine.deployments.items() if deployment.local]

    def model(self, name: str) -> ModelCard:
        return self.engine.find(name).card

    async def load(self, name: str) -> None:
        async with self.engine.using(name):
            pass

    async def post(self, path: str, body: JSON) -> Any:
        route = self.posts[path]
        self.check_rights(route)
        return await route.handler(replace(self, params={}, body=body, padding=None))

    def promise_json(self) -> None:
        if self.padding:
            self.padding.allow()

    def check_rights(self, route: Route) -> None:
        caller = self.caller
        if caller.admin or (caller.monitor and route.rights is Rights.MONITOR):
            return
        if caller.monitor:
            raise RequestError("A `monitor` key may only read the status and metrics.", status=403, code="monitor_only")
        if route.rights in (Rights.ADMIN, Rights.MONITOR):
            rights = "`admin: true`" if route.rights is Rights.ADMIN else "`admin: true` or `monitor: true`"
            raise RequestError(f"This route needs a key with {rights}.", status=403, code="admin_required")

    async def json(self) -> JSON:
        if self.body is None:
            self.body = await read_json(self.http, self.engine.setup.config.limits.body, self.notes)
            self.requested_model = self.body.get("model")
        return self.body

    def origin(self) -> Request:
        """A request that says who is asking, and nothing else yet."""
        return Request(
            body={},
            scope=self.scope,
            caller=self.caller,
            id=self.id,
            headers=self.http.headers,
            notes=self.notes,
            hold=self.http[UPLOAD].hold_unpacked,
        )

    def record_of(self, refusal: RequestError | None) -> Record:
        record = Record(
            id=self.id,
            model=self.requested_model[:100] if isinstance(self.requested_model, str) else "",
            scope=self.scope,
            caller=self.caller.asker.name,
            started=time.time(),
            notes={"route": self.http.path[:100]},
        )
        if refusal:
            record.note_error(refusal)
        return record

    async def requests_in(self, dialect: Dialect, body: JSON | None = None) -> list[Request]:
        """`body` is what the dialect has read, if it has."""
        if body is None:
            body = await dialect.read(self)
        origin = self.origin()
        upload = self.http[UPLOAD]
        if isinstance(dialect, BuiltInDialect):
            await self._check_text_size(body)  # Translating may already copy it.
            body = await upload.work(dialect.parse, body, origin)
        else:  # A plugin's own code may count on running in the event loop.
            body = dialect.parse(body, origin)
        await self._check_text_size(body)
        if upload.is_small and is_slow_to_check(body):
            # Not in the one thread for large bodies, where an agent's every turn would wait for them.
            requests = await asyncio.to_thread(requests_of, dialect, body, origin)
        else:
            requests = await upload.work(requests_of, dialect, body, origin)
        if len(requests) > 1:
            upload.hold(min(upload.held * (len(requests) - 1), MAX_COPIED_BYTES))
        return requests

    async def _check_text_size(self, body: JSON) -> None:
        if self.http[UPLOAD].held > MAX_REST:
            model = body.get("model") or ""
            context = self.model(model).context if isinstance(model, str) else None
            await compute(check_text_size, body, context)


def requests_of(dialect: Dialect, body: JSON, origin: Request) -> list[Request]:
    """`body` is what the dialect has parsed."""
    delivery = Delivery.read({name: body.pop(name) for name in Delivery.model_fields if name in body})
    if delivery.model is not None:
        origin.model = delivery.model
    if delivery.stream is not None:
        dialect.streaming = delivery.stream
    requests = fan_out(body, origin, is_infill=dialect.infill)
    dialect.requests = requests
    return requests
