"""The route by which a front Warmslot checks on this one, and asks it about a conversation."""

from aiohttp import web

from warmslot.edge.access import SCOPE
from warmslot.edge.answering import json_response
from warmslot.engine.fleet import Fleet
from warmslot.engine.remote.node import PEER_ROUTE


class Peers:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.routes = [web.get(PEER_ROUTE, self._offer)]

    async def _offer(self, http: web.Request) -> web.Response:
        fleet = self._fleet
        card = fleet.find(http.query.get("model")).card
        return json_response(
            {
                "context": card.context,
                "vision": card.vision,
                "busy": fleet.in_flight,
                "conversations": fleet.visits.recent_conversations(),
                "familiarity": fleet.visits.familiarity(http[SCOPE], http.query.get("conversation", "")),
            }
        )
