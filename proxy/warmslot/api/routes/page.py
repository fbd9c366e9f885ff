"""The status page: its files under `/ui`, and the view that they fetch."""

from importlib import resources

from aiohttp import web

from warmslot.api.call import HttpCall
from warmslot.api.routes.admin import admin_route, newest_records, server_logs
from warmslot.engine.status import status
from warmslot.observability.example import Example
from warmslot.observability.usage_table import UsageTable
from warmslot.plugin import Rights, Route

VIEW = "/admin/view"
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_FILES = {"index.html": "text/html", "style.css": "text/css", "icon.svg": "image/svg+xml"}
_FILES |= dict.fromkeys(("live.js", "patch.js", "chat.js"), "text/javascript")


async def _view(call: HttpCall) -> web.Response:
    from warmslot.observability import page  # jinja2 is imported only if somebody looks.

    engine = call.engine
    query = call.http.query
    private = None
    if call.caller.admin:
        private = page.ForAdmins(
            records=newest_records(engine, page.REQUESTS),
            logs=await server_logs(call),
            usage=UsageTable.of(engine.resources.usage, query.get("name", ""), query.get("to", "")),
            # Behind a reverse proxy, only the browser knows Warmslot's address.
            example=example_for(call, query.get("url"), needs_key=bool(call.caller.id)),
        )
    text = page.render(status(engine), engine.request_log.history, private)
    return web.Response(text=text, content_type="text/html", headers=PAGE_HEADERS)


def example_for(call: HttpCall, url: str | None = None, *, needs_key: bool) -> Example:
    """A request that suits the default model, whose name only an admin is told."""
    url = (url or f"http://{call.http.host}").rstrip("/")
    engine = call.engine
    if not engine.deployments:
        return Example(url, "", "text", needs_key)
    card = engine.registry.named(engine.setup.config.default_model).card
    return Example(url, card.name if call.caller.admin else "", card.outputs[0], needs_key)


async def _file(call: HttpCall) -> web.Response:
    name = call.params.get("name", "index.html")
    if name not in _FILES:
        raise web.HTTPNotFound
    text = resources.files("warmslot.observability").joinpath("ui", name).read_text("utf-8")
    return web.Response(text=text, content_type=_FILES[name], headers=PAGE_HEADERS)


async def _to_page(_call: HttpCall) -> web.Response:
    raise web.HTTPFound("../ui")


ROUTES = [
    admin_route("GET", VIEW, _view, Rights.MONITOR, query=("url", "name", "to")),
    Route("GET", "/ui", _file, Rights.PAGE),
    Route("GET", "/ui/", _to_page, Rights.PAGE),
    Route("GET", "/ui/{name}", _file, Rights.PAGE),
]
