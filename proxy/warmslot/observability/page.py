"""The status page's live part, rendered here so that the browser needs next to no script."""

import functools
import re
import time
from collections.abc import Mapping, Sequence

import jinja2
from markupsafe import Markup, escape

from warmslot.observability import units
from warmslot.observability.stats import History
from warmslot.plugin import JSON, Record

REQUESTS = 30
LOG_LINES = 60


def render(
    status: JSON, history: History, records: Sequence[Record], logs: Mapping[str, list[str]], **first_steps: str
) -> str:
    """`first_steps` are the `url` and the `example` that a page with no requests shows."""
    step, points = history.points(time.monotonic())
    tails = {name: lines[-LOG_LINES:] for name, lines in logs.items()}
    view = _environment().get_template("view.html")
    return view.render(**status, **first_steps, step=step, points=points, records=records, logs=tails, now=time.time())


def render_home(reason: str) -> str:
    """What `/` shows in place of llama-server's chat page."""
    return _environment().get_template("home.html").render(reason=reason)


def _with_code(text: str) -> Markup:
    """Our own messages put settings in backticks."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "ui"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "number": units.count,
        "duration": units.duration,
        "size": units.size,
        "counted": units.counted,
        "share": units.share,
        "prefilled": units.prefilled,
        "with_code": _with_code,
    }
    return environment
