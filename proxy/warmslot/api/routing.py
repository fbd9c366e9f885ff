"""The routes that the plugins have registered, the built-in ones among them."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from aiohttp import web

from warmslot.api.call import HttpCall
from warmslot.api.streaming import generate
from warmslot.errors import RequestError, SetupError
from warmslot.plugin import Dialect, Rights, Route
from warmslot.plugin_manager.hook_runner import HookRunner


class RouteTable:
    def __init__(self, hooks: HookRunner) -> None:
        self._dispatcher = web.UrlDispatcher()
        self._routes: dict[web.AbstractRoute, Route] = {}
        self._owners: dict[tuple[str, str], str] = {}
        self._posts: dict[str, Route] = {}
        try:
            registered = [*hooks.results("register_routes", list), *hooks.results("register_dialects", _dialect_routes)]
        except RequestError as error:
            raise SetupError(str(error)) from None
        for plugin, routes in registered:
            for route in routes:
                try:
                    self._add(plugin, route)
                except (ValueError, RuntimeError, AttributeError) as error:
                    raise SetupError(f"Plugin `{plugin}` has a route that can't be served: {error}") from None

    async def resolve(self, http: web.Request) -> tuple[Route, Mapping[str, str]]:
        """Rights go by the route that matched, so that no spelling of a path can pass for another."""
        match = await self._dispatcher.resolve(http)
        # To one that has no key, a route that does not exist looks like any other.
        return self._routes.get(match.route) or Route(http.method, "", lambda _: match.handler(http)), match

    async def _handle(self, route: Route, call: HttpCall) -> Any:
        call.posts = self._posts
        try:
            return await route.handler(call)
        except RequestError as error:
            if route.rights is Rights.KEY and call.http.method == "POST":
                call.engine.request_log.add_refusal(call.record_of(error))
            raise

    def _add(self, plugin: str, route: Route) -> None:
        method = route.method.upper()
        if owner := self._owners.get((method, route.path)):
            raise ValueError(f"{method} {route.path} is also a route of `{owner}`")
        self._owners[method, route.path] = plugin
        if method == "POST":
            self._posts[route.path] = route
        served = replace(route, handler=functools.partial(self._handle, route))
        methods = ["GET", "HEAD"] if method == "GET" else [method]
        for one in methods:
            self._routes[self._dispatcher.add_route(one, route.path, _never_called)] = served


def _dialect_routes(dialects: Mapping[str, Callable[[], Dialect]]) -> list[Route]:
    async def handle(make: Callable[[], Dialect], call: HttpCall) -> object:
        return await generate(call, make())

    samples = {path: make() for path, make in dialects.items()}
    return [
        Route("POST", path, functools.partial(handle, dialects[path]), sample.rights, sample.error_body)
        for path, sample in samples.items()
    ]


async def _never_called(http: web.Request) -> web.StreamResponse:
    raise NotImplementedError
