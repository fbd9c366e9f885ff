"""`POST /admin/forget`."""

import logging
from typing import Annotated

from pydantic import Field

from warmslot.api.auth import person_scope
from warmslot.api.call import HttpCall
from warmslot.api.routes.admin import AdminBody, admin_route
from warmslot.engine.core import Engine
from warmslot.errors import RequestError
from warmslot.plugin import JSON
from warmslot.usage.totals import key_name_of

log = logging.getLogger(__name__)

MAX_NAME_CHARS = 1024


class _Body(AdminBody):
    name: Annotated[str, Field(max_length=MAX_NAME_CHARS)]


async def forget_name(engine: Engine, name: str) -> JSON:
    names = engine.forgetter.names
    scopes = names.scopes_of(name)
    if not scopes and name.partition("/")[2]:
        scopes = {person_scope(scope, name) for scope in names.scopes_of(key_name_of(name))}
    if not (name and (scopes or name in engine.resources.usage.names)):
        message = f"No key or person is called {name[:100]!r}. A person is KEY_NAME/PERSON, as `warmslot usage` shows."
        raise RequestError(message, status=404, code="name_not_found", param="name")
    return (await engine.forgetter.forget(name, scopes)).finished()


async def _forget(call: HttpCall) -> JSON:
    name = _Body.read(await call.json()).name
    if not call.engine.is_open:
        raise RequestError("Warmslot is starting.", status=503, code="loading", retry_after=2)
    report = await forget_name(call.engine, name)
    log.info("A name was forgotten, as %s asked.", call.caller.name or "an admin")
    return report


ROUTES = [admin_route("POST", "/admin/forget", _forget)]
