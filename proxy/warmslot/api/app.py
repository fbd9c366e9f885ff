"""What every HTTP call passes on its way in, and every response on its way out."""

import secrets
import time
from collections.abc import Callable
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from warmslot.api.auth import Keys, identify, keys_sent
from warmslot.api.built_in import BuiltInRoutes
from warmslot.api.call import HttpCall
from warmslot.api.connections import serving
from warmslot.api.cors import CorsRules
from warmslot.api.dialects.messages import anthropic_error
from warmslot.api.padding import Padding
from warmslot.api.rate_limit import RateLimiter
from warmslot.api.responses import as_request_error, as_response, error_response
from warmslot.api.routes.page import VIEW
from warmslot.api.routing import RouteTable
from warmslot.api.uploads import UPLOAD, BodyBudget
from warmslot.config_loader import ResolvedConfig
from warmslot.engine.call_reports import CallReport
from warmslot.engine.core import Engine
from warmslot.erasure import KEYLESS
from warmslot.errors import RequestError, openai_error
from warmslot.models.deployment import Commit
from warmslot.plugin import JSON, Caller, Rights, Route
from warmslot.plugin_manager.discovery import hooks_of
from warmslot.plugin_manager.hook_runner import HookRunner
from warmslot.plugin_manager.instances import PluginSet
from warmslot.shares import account

REQUEST_ID = web.RequestKey("request_id", str)


class Api:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._built_in = BuiltInRoutes(engine)
        self._limiter = RateLimiter()
        self._budget = BodyBudget()
        self._config = engine.setup.config
        self._cors = CorsRules(self._config)
        self.keys = _keys_of(engine.setup, earlier=None)
        # Until the plugins have started, nobody can be authenticated, and only open routes answer.
        self._hooks: HookRunner | None = None
        self._routes = RouteTable(HookRunner({"warmslot": self._built_in}))
        engine.registry.on_change = self._stage
        # aiohttp's own router can't change while it serves, so the middleware takes every call.
        self.app = web.Application(middlewares=[self._serve])
        self.app.on_response_prepare.append(self._stamp)

    def _stage(self, setup: ResolvedConfig, plugins: PluginSet) -> Commit:
        routes = RouteTable(HookRunner({"warmslot": self._built_in, **plugins.instances}))

        def commit() -> None:
            self._routes = routes
            self._hooks = plugins.hooks
            self._config = setup.config
            self._cors = CorsRules(setup.config)
            self.keys = _keys_of(setup, earlier=self.keys)
            for caller in self.keys.callers.values():
                self._engine.forgetter.names.note(caller)

        return commit

    @web.middleware
    async def _serve(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        request[REQUEST_ID] = secrets.token_hex(8)
        route, params = await self._routes.resolve(request)
        padding = Padding(request)
        call = HttpCall(self._engine, request, params, request[REQUEST_ID], padding=padding)
        try:
            response = await self._respond(call, route)
        finally:
            padding.stop()
        return await padding.finish(response)

    async def _respond(self, call: HttpCall, route: Route) -> web.StreamResponse:
        try:
            with self._engine.reports.opened(call, self._hooks) as report:
                return await self._handle(call, route, report)
        except RequestError as refusal:
            return error_response(refusal, _error_body(route, call.http))

    async def _handle(self, call: HttpCall, route: Route, report: CallReport) -> web.StreamResponse:
        """Whatever goes wrong is raised as a `RequestError`."""
        request = call.http
        try:
            with serving(request), self._budget.upload(request, self._config.limits) as request[UPLOAD]:
                response = as_response(await self._admit(call, route))
        except web.HTTPError as error:
            raise RequestError(f"{error.reason}: {request.method} {request.path[:100]}", status=error.status) from None
        except web.HTTPException as redirect:
            report.status = redirect.status
            raise
        except Exception as error:
            raise as_request_error(error) from None
        report.status = response.status
        return response

    async def _admit(self, call: HttpCall, route: Route) -> Any:
        http = call.http
        headers = http.headers
        if route.rights is Rights.NONE:
            return await route.handler(call)
        self._cors.check_host(headers)
        if http.method == "OPTIONS" and "Access-Control-Request-Method" in headers:
            return web.Response(headers=self._cors.preflight_headers(headers))
        self._cors.check_origin(headers)
        # A plugin may be about to add this route. One that the operator named may also authenticate.
        if not self._hooks and any(one.is_named or not route.path for one in self._engine.setup.server_plugins):
            raise RequestError("The plugins are starting.", status=503, code="loading", retry_after=2)
        if route.rights is Rights.PAGE:
            call.caller = Caller(admin=self.keys.is_open)
            return await route.handler(call)

        await self._authorize(call, route)
        caller = call.caller
        account.set(caller.scope or KEYLESS)
        if route.rights is Rights.ADMIN or http.method != "POST":
            return await route.handler(call)
        scope = call.scope
        forgetter = self._engine.forgetter
        forgetter.names.note(caller)
        await forgetter.until_free(scope, caller.scope)
        with forgetter.serving(scope, caller.scope), self._limiter.admit(caller, time.monotonic()):
            return await route.handler(call)

    async def _authorize(self, call: HttpCall, route: Route) -> None:
        try:
            call.caller = await identify(call.http, self.keys, self._hooks or HookRunner({}))
            call.check_rights(route)
        except RequestError as error:
            if reason := _why_refused(error, call.http):
                record = call.record_of(error)
                # Not the path as it was sent: a client that is set up wrongly may have put its key there.
                record.notes = {"route": route.path, "key": reason, "from": call.http.remote}
                self._engine.request_log.add_refused_key(reason, record)
            raise

    async def _stamp(self, http: web.Request, response: web.StreamResponse) -> None:
        response.headers["X-Request-Id"] = identity = http.get(REQUEST_ID) or secrets.token_hex(8)
        if _is_anthropic(http):
            response.headers["Request-Id"] = identity
        response.headers.update(self._cors.cors_headers(http.headers))


def _why_refused(error: RequestError, http: web.Request) -> str | None:
    if error.status == 401:
        if keys_sent(http.headers):
            return "wrong"
        return None if http.path == VIEW else "missing"  # That is how the status page learns to ask for one.
    return "forbidden" if error.status == 403 else None


def _keys_of(setup: ResolvedConfig, earlier: Keys | None) -> Keys:
    has_plugin = any("authenticate" in hooks_of(one.plugin_class) for one in setup.server_plugins)
    return Keys(setup.config.api_keys, has_plugin=has_plugin, earlier=earlier)


def _is_anthropic(http: web.Request) -> bool:
    """Anthropic's clients also call routes that they share with OpenAI's, such as the list of models."""
    return http.path.startswith("/v1/messages") or "anthropic-version" in http.headers


def _error_body(route: Route, http: web.Request) -> Callable[[RequestError], JSON]:
    return anthropic_error if _is_anthropic(http) and route.error_body is openai_error else route.error_body
