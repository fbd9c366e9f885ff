"""What the test harness learns of the hooks that run. Nothing is noted while serving."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class HookCall(NamedTuple):
    plugin: object
    hook: str
    arguments: Mapping[str, Any]
    result: Any


@dataclass
class Trace:
    calls: list[HookCall] = field(default_factory=list)

    failures: list[Exception] = field(default_factory=list)
    """What plugins have raised that no client would see as it is."""

    def raise_first_failure(self) -> None:
        failures = self.failures
        self.failures = []
        if failures:
            raise failures[0] from None


tracing: ContextVar[Trace | None] = ContextVar("tracing", default=None)


def note_failure(error: Exception) -> None:
    if trace := tracing.get():
        trace.failures.append(error)
