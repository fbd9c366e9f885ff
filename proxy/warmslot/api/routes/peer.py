"""The routes by which a router checks on this Warmslot, asks it about a conversation, and has it forget."""

import sqlite3
from typing import Annotated

from warmslot.api.call import HttpCall
from warmslot.api.uploads import UPLOAD
from warmslot.erasure import lineage
from warmslot.errors import RequestError
from warmslot.plugin import JSON, Route, Typed
from warmslot.remote.backend import SCOPE_HEADER
from warmslot.remote.routing import conversation_key_in
from warmslot.remote.worker import ERASE_ROUTE, FORGET_ROUTE, PEER_ROUTE
from warmslot.validation.chat import MAX_MESSAGES
from warmslot.validation.fields import at_most
from warmslot.validation.raw import ForModel


class _Text(Typed):
    role: str
    content: str
    reasoning_content: str = ""


class _Deletion(Typed):
    model: str
    messages: Annotated[list[_Text], at_most(MAX_MESSAGES + 1)]


async def _load(call: HttpCall) -> JSON:
    engine = call.engine
    query = call.http.query
    deployment = engine.find(query.get("model"))
    keys = query.get("conversation", "")
    return {
        "context": deployment.card.context,
        "vision": deployment.card.vision,
        "outage": deployment.outage,
        "busy": engine.in_flight,
        "conversations": engine.sessions.recent_conversations(),
        "familiarity": engine.sessions.match(call.scope, keys),
        "silent_seconds": engine.sessions.silent_seconds(call.scope, keys),
        **(deployment.local.sharing.prices(call.scope, conversation_key_in(keys)) if deployment.local else {}),
    }


async def _forget(call: HttpCall) -> JSON:
    deletion = await call.http[UPLOAD].work(_Deletion.read, await call.json())
    engine = call.engine
    messages = [text.model_dump() for text in deletion.messages]
    try:
        # Two Warmslots may route different models to each other, and would pass it back and forth for ever.
        await engine.forget_messages(call.scope, messages, engine.find(deletion.model).name, everywhere=False)
        # Only the router knows which requests made up the conversation, so all that plugins store in the scope goes.
        await engine.resources.database.erase(call.scope, [], with_plugins=True)
    except (OSError, sqlite3.Error):
        raise RequestError("`state_dir` can't be written to.", status=503, code="storage_failed") from None
    return {"deleted": True}


async def _erase(call: HttpCall) -> JSON:
    """All that the call's scope holds. It must be narrowed, so that no ordinary key erases those that share its own."""
    model = call.engine.find(ForModel.read(await call.json()).model)
    if call.scope == call.caller.asker.scope:
        raise RequestError(f"The header `{SCOPE_HEADER}` is missing.", code="invalid_value", param=SCOPE_HEADER)
    report = await call.engine.forgetter.forget_for_router(call.scope, lineage(call.scope, call.caller.scope), model)
    return report.finished()


ROUTES = [Route("GET", PEER_ROUTE, _load), Route("POST", FORGET_ROUTE, _forget), Route("POST", ERASE_ROUTE, _erase)]
