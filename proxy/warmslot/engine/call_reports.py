"""Telling `call_ended` of each HTTP call, and of the requests that were made for it."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from warmslot.errors import RequestError
from warmslot.pipeline.context import RequestContext
from warmslot.plugin import Call, Record, Reply, Request
from warmslot.plugin_manager.hook_runner import HookRunner
from warmslot.tasks import Tasks


class RecordedCall(Call, Protocol):
    def record_of(self, refusal: RequestError | None) -> Record: ...


class _Served(NamedTuple):
    ctx: RequestContext

    request: Request
    """The one that it began with. A second ask has another."""

    task: asyncio.Task[None] | None
    """None if it was only rendered or counted."""


@dataclass(eq=False)
class CallReport:
    hooks: HookRunner | None
    status: int = 200
    refusal: RequestError | None = None
    started: float = field(default_factory=time.time)

    sent: asyncio.Event = field(default_factory=asyncio.Event)

    served: list[_Served] | None = field(default_factory=list)
    """None once the call has ended: a task that it started keeps its context, and may outlive it."""


_present: ContextVar[CallReport | None] = ContextVar("call_report", default=None)


def note_served(ctx: RequestContext, task: asyncio.Task[None] | None = None) -> None:
    report = _present.get()
    if report and report.served is not None:
        report.served.append(_Served(ctx, ctx.request, task))


class CallReports:
    def __init__(self, tasks: Tasks, on_sent: Callable[[], None]) -> None:
        self.unsent: set[CallReport] = set()
        self._tasks = tasks
        self._on_sent = on_sent

    @contextlib.contextmanager
    def opened(self, call: RecordedCall, hooks: HookRunner | None) -> Iterator[CallReport]:
        """Around a call. The block sets the report's `status`, or raises a `RequestError`."""
        report = CallReport(hooks)
        if not (hooks and hooks.implements("call_ended")):
            yield report
            return
        self.unsent.add(report)
        token = _present.set(report)
        try:
            yield report
        except RequestError as error:
            report.refusal = error
            raise
        except asyncio.CancelledError:
            report.refusal = RequestError.client_left()
            raise
        finally:
            _present.reset(token)
            task = self._tasks.spawn(_send(report, hooks, call, report.served or []))
            task.add_done_callback(lambda _: self._sent(report))
            report.served = None

    async def until_sent(self) -> None:
        """Of the calls that have ended."""
        for report in [one for one in self.unsent if one.served is None]:
            await report.sent.wait()

    def _sent(self, report: CallReport) -> None:
        self.unsent.remove(report)
        report.sent.set()
        self._on_sent()


async def _send(report: CallReport, hooks: HookRunner, call: RecordedCall, served: list[_Served]) -> None:
    refusal = report.refusal
    if not served:
        record = call.record_of(refusal)
        record.status = refusal.status if refusal else report.status
        record.started = report.started
        record.total_seconds = time.time() - report.started
        await hooks.notify("call_ended", call=call, record=record, request=None, reply=None, error=refusal)
    for ctx, request, task in served:
        if task:
            await asyncio.wait([task])  # Its record is complete only then.
        record = ctx.record
        error = ctx.error
        has_failed_itself = error and not ctx.outcome.cancelled()
        if refusal and not (has_failed_itself or request.made_by):  # The call has failed after it, or beside it.
            error = refusal
            record = replace(record)
            record.note_error(refusal)
        reply = _reply_of(ctx) if task else None
        await hooks.notify("call_ended", call=call, record=record, request=request, reply=reply, error=error)


def _reply_of(ctx: RequestContext) -> Reply | None:
    """Of a stream that was left, or that failed, it is what had been sent."""
    if ctx.record.status == 200:
        return ctx.outcome.result()
    return ctx.generation.reply if ctx.generation and ctx.generation.sent_something else None
