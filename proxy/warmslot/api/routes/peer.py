"""The route by which a router checks on this Warmslot, and asks it about a conversation."""

from warmslot.api.call import HttpCall
from warmslot.plugin import JSON, Route
from warmslot.remote.worker import PEER_ROUTE


async def _load(call: HttpCall) -> JSON:
    engine, query = call.engine, call.http.query
    card = engine.find(query.get("model")).card
    return {
        "context": card.context,
        "vision": card.vision,
        "busy": engine.in_flight,
        "conversations": engine.sessions.recent_conversations(),
        "familiarity": engine.sessions.match(call.scope, query.get("conversation", "")),
    }


ROUTES = [Route("GET", PEER_ROUTE, _load)]
