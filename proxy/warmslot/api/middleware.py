"""What every request passes on its way in, and every response on its way out."""

import enum
import secrets
import time
from collections.abc import Callable, Collection

from aiohttp import web
from aiohttp.typedefs import Handler

from warmslot.api.auth import SCOPE, Keys
from warmslot.api.cors import CorsRules
from warmslot.api.rate_limit import RateLimiter
from warmslot.api.routes.control import ADAPTERS
from warmslot.api.streaming import as_request_error, error_response
from warmslot.engine.core import Engine
from warmslot.errors import RequestError
from warmslot.plugin import JSON

REQUEST_ID = web.RequestKey("request_id", str)
HEALTH = ("/health", "/v1/health")


class Rights(enum.Enum):
    NONE = enum.auto()
    PAGE = enum.auto()
    """Static files with no data in them: a browser can't send a key for those."""
    KEY = enum.auto()
    ADMIN = enum.auto()


class Middleware:
    def __init__(
        self,
        engine: Engine,
        pages: Collection[str],
        error_form: Callable[[web.Request], Callable[[RequestError], JSON]],
    ) -> None:
        self._engine = engine
        self._pages = pages
        self._error_form = error_form
        self._limiter = RateLimiter()
        self._read_config()

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        request[REQUEST_ID] = secrets.token_hex(8)
        if self._engine.setup.config is not self._config:
            self._read_config()
        try:
            return await self._admit(request, handler)
        except web.HTTPError as error:
            refusal = RequestError(f"{error.reason}: {request.method} {request.path[:100]}", status=error.status)
        except web.HTTPException:
            raise
        except Exception as error:
            refusal = as_request_error(error)
        return error_response(refusal, self._error_form(request))

    async def stamp(self, http: web.Request, response: web.StreamResponse) -> None:
        response.headers["X-Request-Id"] = http.get(REQUEST_ID) or secrets.token_hex(8)
        response.headers.update(self._cors.cors_headers(http.headers))

    def _read_config(self) -> None:
        self._config = config = self._engine.setup.config
        self._keys = Keys(config.api_keys)
        self._cors = CorsRules(config)
        self._limiter.keep_only(self._keys.callers)

    async def _admit(self, http: web.Request, handler: Handler) -> web.StreamResponse:
        rights, headers = self._rights_for(http), http.headers
        if rights is Rights.NONE:
            return await handler(http)
        self._cors.check_host(headers)
        if http.method == "OPTIONS" and "Access-Control-Request-Method" in headers:
            return web.Response(status=204, headers=self._cors.preflight_headers(headers))
        self._cors.check_origin(headers)
        if rights is Rights.PAGE:
            return await handler(http)

        caller = self._keys.identify(headers)
        if rights is Rights.ADMIN and not caller.admin:
            raise RequestError("This route needs a key with `admin: true`.", status=403, code="admin_required")
        http[SCOPE] = caller.scope_for(headers)
        if rights is Rights.ADMIN or http.method != "POST":
            return await handler(http)
        usage = self._limiter.admit(caller, time.monotonic())
        try:
            return await handler(http)
        finally:
            usage.running -= 1

    def _rights_for(self, http: web.Request) -> Rights:
        """Judged by the route that matched, so that no spelling of a path can pass for another."""
        resource = http.match_info.route.resource
        route = resource.canonical if resource else ""
        if route in HEALTH:
            return Rights.NONE
        if route.startswith(("/admin", "/metrics")) or (http.method, route) == ("POST", ADAPTERS):
            return Rights.ADMIN
        is_page = route == "/ui" or route.startswith("/ui/") or route in self._pages
        return Rights.PAGE if is_page and http.method in ("GET", "HEAD") else Rights.KEY
