"""Log lines for people, or as JSON."""

import logging
import re
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import orjson

from warmslot.observability.quoting import traceback_without_text, without_text

LOGGERS = ("warmslot", "warmslot_plugins")

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def configure(log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if log_format == "json" else _Text("%(asctime)s %(label)s%(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler], force=True)
    for name in LOGGERS:
        logging.getLogger(name).setLevel(logging.INFO)


def allow_quotes(is_allowed: bool) -> None:
    """For when requests begin to come, and each change of `log_prompts`."""
    for handler in logging.getLogger().handlers:
        if isinstance(handler.formatter, _Formatter):
            handler.formatter.may_quote = is_allowed


class _Formatter(logging.Formatter):
    may_quote = True

    def formatException(self, ei: Any) -> str:  # noqa: N802
        return super().formatException(ei) if self.may_quote or not ei[1] else traceback_without_text(ei[1])


class _Text(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        record.label = "" if record.levelno == logging.INFO else f"{record.levelname}: "
        record.exc_text = None  # A plugin's own handler may have left the whole traceback here.
        # Nothing that a client sent may steer the terminal, or pass for a line of its own.
        text = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], super().format(record))
        return text.replace("\n", "\\n") if hasattr(record, "request") else text


class _Json(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": datetime.fromtimestamp(record.created, UTC), "level": record.levelname.lower()}
        if request := getattr(record, "request", None):
            line |= {"message": "request", **asdict(request if self.may_quote else without_text(request))}
        else:
            line["message"] = record.getMessage().encode(errors="replace").decode()
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return orjson.dumps(line, default=str).decode()
