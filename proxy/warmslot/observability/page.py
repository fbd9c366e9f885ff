"""The status page's live part, rendered here so that the browser needs next to no script."""

import functools
import re
import time
from collections.abc import Sequence

import jinja2
from markupsafe import Markup, escape

from warmslot.engine.core import Engine
from warmslot.engine.status import status
from warmslot.observability import units
from warmslot.plugin import Record

REQUESTS = 30
LOG_LINES = 60


def render(engine: Engine, records: Sequence[Record]) -> str:
    step, points = engine.request_log.history.points(now := time.time())
    logs = {
        server.name: list(server.log.lines)[-LOG_LINES:]
        for one in engine.deployments.values()
        for server in one.servers
    }
    return _template().render(**status(engine), step=step, points=points, records=records, logs=logs, now=now)


def _with_code(text: str) -> Markup:
    """Our own messages put settings in backticks."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "ui"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"number": units.count, "duration": units.duration, "size": units.size}
    environment.filters |= {"share": units.share, "with_code": _with_code}
    return environment.get_template("view.html")
