"""The routes that a front Warmslot calls."""

from aiohttp import web

from warmslot.engine.fleet import Fleet


class Peers:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.routes: list[web.RouteDef] = []
