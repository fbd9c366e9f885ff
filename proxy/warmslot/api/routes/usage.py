"""Usage: everyone's for an admin, and its own for any key or person."""

import time
from collections.abc import Mapping

from aiohttp import web

from warmslot.api.call import HttpCall
from warmslot.plugin import JSON, Rights, Route
from warmslot.strict import suggest
from warmslot.usage.report import FILTERS, as_csv, report
from warmslot.validation.fields import invalid

_CSV_HEADERS = {"Content-Disposition": 'attachment; filename="usage.csv"', "X-Content-Type-Options": "nosniff"}


async def _everyones(call: HttpCall) -> JSON | web.Response:
    return _answer(call, call.http.query, {}, with_people=True)


async def _own(call: HttpCall) -> JSON | web.Response:
    caller = call.caller.asker
    if call.http.query.get("name", caller.name) != caller.name:
        raise invalid("name", "can only be the caller's own. An admin finds the others at `/admin/usage`")
    used = call.engine.resources.usage.tokens_today(caller.name, time.time(), with_people=caller.has_people)
    quota = {"name": caller.name, "tokens_per_day": caller.tokens_per_day, "tokens_today": used}
    return _answer(call, {**call.http.query, "name": caller.name}, quota, with_people=caller.has_people)


def _answer(call: HttpCall, query: Mapping[str, str], extra: JSON, *, with_people: bool) -> JSON | web.Response:
    # A filter that is misspelt and ignored would give a wrong figure that looks right.
    if unknown := [name[:40] for name in query if name not in (*FILTERS, "format")]:
        raise invalid(unknown[0], f"is no parameter here ({suggest(unknown[0], (*FILTERS, 'format'))})")
    form = query.get("format", "csv" if "text/csv" in call.http.headers.get("Accept", "") else "json")
    if form not in ("json", "csv"):
        raise invalid("format", 'must be "json" or "csv"')
    table = report(call.engine.resources.usage, query, with_people=with_people)
    if form == "json":
        return extra | table
    return web.Response(text=as_csv(table), content_type="text/csv", headers=_CSV_HEADERS)


ROUTES = [Route("GET", "/admin/usage", _everyones, Rights.ADMIN), Route("GET", "/v1/usage", _own)]
