"""The status page's live part, rendered here so that the browser needs next to no script."""

import functools
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jinja2
from markupsafe import Markup, escape

from warmslot.observability import units
from warmslot.observability.advice import advice_on
from warmslot.observability.example import Example
from warmslot.observability.highlights import highlighted
from warmslot.observability.quoting import LEFT_OUT, is_of_refused_key
from warmslot.observability.request_log import KEY_FAULTS
from warmslot.observability.stats import History
from warmslot.observability.usage_table import UsageTable
from warmslot.plugin import JSON, Record

REQUESTS = 30
LOG_LINES = 60


@dataclass(frozen=True)
class ForAdmins:
    """All that names a person, or may quote one."""

    records: Sequence[Record]
    logs: Mapping[str, list[str]]
    usage: UsageTable
    example: Example


def render(status: JSON, history: History, private: ForAdmins | None) -> str:
    step, points = history.points(time.monotonic())
    view = _environment().get_template("view.html")
    return view.render(**status, step=step, points=points, private=private, log_lines=LOG_LINES, now=time.time())


def render_home(reason: str, example: Example) -> str:
    """What `/` shows in place of llama-server's chat page."""
    return _environment().get_template("home.html").render(reason=reason, example=example)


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
    environment.globals |= {
        "advice_on": advice_on,
        "highlighted": highlighted,
        "is_of_refused_key": is_of_refused_key,
        "KEY_FAULTS": KEY_FAULTS,
        "LEFT_OUT": LEFT_OUT,
    }
    return environment
