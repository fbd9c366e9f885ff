"""Each model's queue: who gets into a full one, and who gives way."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from warmslot.errors import RequestError
from warmslot.models.deployment import Deployment
from warmslot.pipeline.context import RequestContext
from warmslot.plugin import Request

_HOLDERS: tuple[Callable[[Request], str], ...] = (lambda request: request.caller.id, lambda request: request.user)


class Admission:
    def __init__(self, running: Mapping[RequestContext, asyncio.Task[None]]) -> None:
        """`running` is the engine's own, and holds the requests in order of arrival."""
        self._running = running

    @contextlib.contextmanager
    def place(self, deployment: Deployment, queue: int, ctx: RequestContext | None) -> Iterator[None]:
        """Hold a place at the model, or raise. With no `ctx`, it is for a call that takes no slot."""
        limit = deployment.slots + queue
        if len(deployment.admitted) >= limit:
            self._make_room(deployment, limit, ctx)
        ticket = ctx or object()
        deployment.admitted.add(ticket)
        try:
            yield
        finally:
            deployment.admitted.discard(ticket)

    def waiting_at(self, deployment: Deployment) -> list[RequestContext]:
        return [ctx for ctx in self._requests_at(deployment) if _is_waiting(ctx, deployment)]

    def end(self, ctx: RequestContext, error: RequestError) -> None:
        """Fail a request. If it has a lease, the server may be working for it, which must be seen to its end."""
        if not ctx.fail(error):
            return
        if ctx.generation:
            ctx.generation.abandon()
        if not ctx.lease:
            self._running[ctx].cancel()

    def turn_away(self, ctx: RequestContext, refusal: RequestError, deployment: Deployment) -> None:
        """Its place is free at once."""
        self.end(ctx, refusal)
        deployment.admitted.discard(ctx)

    def _make_room(self, deployment: Deployment, limit: int, ctx: RequestContext | None) -> None:
        """Calls that take no slot are counted by themselves, so that a full queue does not stop them."""
        requests = self._requests_at(deployment)
        if not ctx:
            if len(deployment.admitted) - len(requests) >= limit:
                raise _queue_full(deployment)
        elif len(requests) >= limit:
            if displaced := _displaced_by(ctx.request, requests, deployment):
                refusal = _queue_full(deployment, ", and this request gave way to someone who has a better claim")
                self.turn_away(displaced, refusal, deployment)
            elif not _overtakes(ctx.request, requests, limit):
                raise _queue_full(deployment)

    def _requests_at(self, deployment: Deployment) -> list[RequestContext]:
        return [ctx for ctx in self._running if ctx in deployment.admitted]


def _queue_full(deployment: Deployment, outcome: str = "") -> RequestError:
    message = f"The queue of model `{deployment.name}` is full{outcome}."
    return RequestError(message, status=429, code="queue_full", retry_after=1)


def _displaced_by(
    request: Request, admitted: Sequence[RequestContext], deployment: Deployment
) -> RequestContext | None:
    """The newest waiting request of the caller that holds most places, or else of such a user of `request`'s caller.

    None unless that one would be left with as many places as the newcomer. `admitted` is in order of arrival.
    Background requests give way first, and only to the others.
    """
    is_background = request.caller.background
    if not is_background:
        for ctx in reversed(admitted):
            if ctx.request.caller.background and _is_waiting(ctx, deployment):
                return ctx
    admitted = [ctx for ctx in admitted if ctx.request.caller.background == is_background]
    for holder in _HOLDERS:
        held = Counter(holder(ctx.request) for ctx in admitted)
        own = holder(request)
        waiting = [ctx for ctx in reversed(admitted) if _is_waiting(ctx, deployment)]
        newest = max(waiting, key=lambda ctx: held[holder(ctx.request)], default=None)
        if newest and held[holder(newest.request)] > held[own] + 1:
            return newest
        admitted = [ctx for ctx in admitted if holder(ctx.request) == own]
    return None


def _overtakes(request: Request, admitted: Sequence[RequestContext], limit: int) -> bool:
    """Whether it gets into a full queue. Background replies that have begun are paused for it, and not turned away."""
    return not request.caller.background and sum(not ctx.request.caller.background for ctx in admitted) < limit


def _is_waiting(ctx: RequestContext, deployment: Deployment) -> bool:
    """Whether no work would be lost with it. A remote model's requests wait at its workers, and so have a lease."""
    if ctx.outcome.done() or ctx.results or ctx.reasoning or ctx.record.pauses:
        return False
    return not ctx.lease or (deployment.config.is_remote and ctx.generation is not None and not ctx.generation.accepted)
