"""The route by which a front Warmslot checks on this one, and asks it about a conversation."""

from aiohttp import web

from warmslot.api.auth import SCOPE
from warmslot.api.streaming import json_response
from warmslot.backends.remote.worker import PEER_ROUTE
from warmslot.engine.core import Engine


class Peer:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.routes = [web.get(PEER_ROUTE, self._offer)]

    async def _offer(self, http: web.Request) -> web.Response:
        engine = self._engine
        card = engine.find(http.query.get("model")).card
        return json_response(
            {
                "context": card.context,
                "vision": card.vision,
                "busy": engine.in_flight,
                "conversations": engine.sessions.recent_conversations(),
                "familiarity": engine.sessions.familiarity(http[SCOPE], http.query.get("conversation", "")),
            }
        )
