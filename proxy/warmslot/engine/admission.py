"""Who gives way when a model's queue is full."""

from collections import Counter
from collections.abc import Callable, Sequence

from warmslot.models.deployment import Deployment
from warmslot.pipeline.context import RequestContext
from warmslot.plugin import Request

_HOLDERS: tuple[Callable[[Request], str], ...] = (lambda request: request.caller.id, lambda request: request.user)


def displaced_by(request: Request, admitted: Sequence[RequestContext], deployment: Deployment) -> RequestContext | None:
    """The newest waiting request of the caller that holds most places, or else of such a user of `request`'s caller.

    None unless that one would be left with as many places as the newcomer. `admitted` is in order of arrival.
    Background requests give way first, and only to the others.
    """
    is_background = request.caller.background
    if not is_background:
        for ctx in reversed(admitted):
            if ctx.request.caller.background and is_waiting(ctx, deployment):
                return ctx
    admitted = [ctx for ctx in admitted if ctx.request.caller.background == is_background]
    for holder in _HOLDERS:
        held = Counter(holder(ctx.request) for ctx in admitted)
        own = holder(request)
        waiting = [ctx for ctx in reversed(admitted) if is_waiting(ctx, deployment)]
        newest = max(waiting, key=lambda ctx: held[holder(ctx.request)], default=None)
        if newest and held[holder(newest.request)] > held[own] + 1:
            return newest
        admitted = [ctx for ctx in admitted if holder(ctx.request) == own]
    return None


def overtakes(request: Request, admitted: Sequence[RequestContext], limit: int) -> bool:
    """Whether it gets into a full queue. Background replies that have begun are paused for it, and not turned away."""
    return not request.caller.background and sum(not ctx.request.caller.background for ctx in admitted) < limit


def is_waiting(ctx: RequestContext, deployment: Deployment) -> bool:
    """Whether no work would be lost with it. A remote model's requests wait at its workers, and so have a lease."""
    if ctx.outcome.done() or ctx.results or ctx.reasoning or ctx.record.pauses:
        return False
    return not ctx.lease or (deployment.config.is_remote and ctx.generation is not None and not ctx.generation.accepted)
