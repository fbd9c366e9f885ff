"""A request's steps, from top to bottom."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping

from warmslot.errors import DisplacedError, RequestError, ShuttingDownError
from warmslot.pipeline import conformance, forced_answer, pooling
from warmslot.pipeline.backend import Explain
from warmslot.pipeline.context import Endpoint, RequestContext
from warmslot.pipeline.generation import Generation
from warmslot.pipeline.lease import Lease
from warmslot.pipeline.logprobs import limit_logprobs
from warmslot.pipeline.refusals import explained
from warmslot.pipeline.stay import Stay
from warmslot.plugin import ModelCard, Prompt, Record, Reply, Turn
from warmslot.prompts.media import refuse_urls
from warmslot.prompts.model import ServedModel, infill_text
from warmslot.tasks import give_way
from warmslot.validation.options import take_options
from warmslot.validation.reply_schemas import take_response_schemas

ANSWER_ROUNDS = 8
"""Rounds of the event loop in which a reply passes from task to task, until it is written to its client."""


async def run(ctx: RequestContext, stay: Stay) -> None:
    """The client is answered in `generate`, and may leave at any time, so this runs in a task of its own."""
    backend = stay.backend
    await ctx.roster.start(backend.model.hooks, ctx.request)  # A reload may have replaced them during the load.
    await give_way()
    async with backend.conversations.in_order(ctx):
        await give_way()
        backend = await backend.route(ctx)
        stay.backend = backend.with_plugins(ctx.roster.joined(backend.model.hooks))
        ctx.conformance.prepare()
        explanations = await ask(ctx, stay)
        if ctx.conformance.second_ask:
            await ask_again(ctx, stay)
    for explain in explanations:
        with contextlib.suppress(RequestError):  # The server may have gone since it answered.
            ctx.record.miss = ctx.record.miss or await explain()


async def ask(ctx: RequestContext, stay: Stay) -> list[Explain]:
    """The loop goes round again for a retry, a repair or a forced answer, and for each batch of a pooling request."""
    explanations = []
    async with stay.loosened() as model:
        await rewrite_request(ctx, model)
    while not (ctx.outcome.done() or ctx.conformance.second_ask):
        try:
            if explain := await attempt(ctx, stay):
                explanations.append(explain)
        except RequestError as error:
            if await stay.backend.may_retry(ctx, error) or forced_answer.do_without(ctx, error):
                continue
            if not await stay.backend.model.repair(ctx.request, error):
                raise explained(error, ctx.endpoint) from None
    return explanations


async def ask_again(ctx: RequestContext, stay: Stay) -> None:
    """After a reply that broke its schema. If the longer request is refused, the client's own was not at fault."""
    ctx.request = ctx.conformance.take_second_ask()
    ctx.reasoning = None
    try:
        await ask(ctx, stay)
    except RequestError as error:
        if error.status == 400:
            raise conformance.ViolationError(ctx.conformance.violations) from None
        raise


async def attempt(ctx: RequestContext, stay: Stay) -> Explain | None:
    """The slot stays ours until its server has stopped working on it. Only then do plugins hear of the turn."""
    ctx.lease = ctx.generation = None
    if not stay.backend.guards_urls:
        refuse_urls(ctx.request)
    await build_prompt(ctx, stay.backend.model)
    try:
        await take_lease(ctx, stay)
        while _is_paused(ctx):
            ctx.record.pauses += 1
            ctx.lease = None
            await take_lease(ctx, stay)
    finally:
        turn = _finished_turn(ctx)
        if turn:
            model = stay.backend.model
            await model.hooks.notify("turn_ended", turn=turn, model=model)
    return await stay.backend.conclude(ctx) if turn else None


async def take_lease(ctx: RequestContext, stay: Stay) -> None:
    while True:
        with contextlib.suppress(DisplacedError):
            async with stay.backend.acquire(ctx) as ctx.lease:
                await use_lease(ctx, ctx.lease, stay.backend.model)
            return
        await stay.step_aside()


async def use_lease(ctx: RequestContext, lease: Lease, model: ServedModel) -> None:
    await lease.prepare()
    try:
        await generate(ctx, lease, model)
    finally:
        await settle(ctx, lease)


@contextlib.asynccontextmanager
async def recorded(ctx: RequestContext, log: Callable[[Record], None]) -> AsyncIterator[None]:
    """Around everything else. A failure goes to the client and into the record."""
    try:
        yield
    except Exception as error:
        if not ctx.fail(error) and not isinstance(error, RequestError):
            raise
    finally:
        ctx.fail(ShuttingDownError())  # If it has no outcome yet, it was cancelled.
        log(ctx.record)
        await ctx.roster.end(ctx.record)


@contextlib.asynccontextmanager
async def unrecorded(ctx: RequestContext) -> AsyncIterator[None]:
    """In place of `recorded`, around a request that is only rendered or counted, and that its caller answers."""
    try:
        await ctx.roster.start(ctx.hooks, ctx.request)
        yield
        ctx.answer(Reply())
    except Exception as error:
        ctx.abandon(error)
        raise
    finally:
        ctx.abandon()
        await ctx.roster.end(ctx.record)


async def choose_model(ctx: RequestContext, cards: Mapping[str, ModelCard]) -> str:
    """Before a backend is known, and so before `run`."""
    request = ctx.request
    if ctx.endpoint.has_prompt:
        chosen = await ctx.roster.joined(ctx.hooks).first("choose_model", str, request=request, models=cards)
        if chosen is not None and chosen not in cards:
            raise RequestError(f"A plugin chose the unknown model {chosen!r}.", status=500, code="plugin_error")
        request.model = ctx.record.model = chosen or request.model
    return request.model


async def rewrite_request(ctx: RequestContext, model: ServedModel) -> None:
    if ctx.endpoint.generates:
        await model.hooks.run("rewrite_request", request=ctx.request, model=model, after_each=take_options)
        if not ctx.request.response_schemas:
            take_response_schemas(ctx.request)  # A plugin may have set one.
        limit_logprobs(ctx.request)


async def build_prompt(ctx: RequestContext, model: ServedModel) -> None:
    request = ctx.request
    if not ctx.endpoint.generates:
        return
    if ctx.endpoint is Endpoint.INFILL:
        request.limit(model.context, "context")
        own = prompt = Prompt(infill_text(request.body))
        body = request.body
    else:
        own, prompt, body = await model.build(request)
    watchers = await model.hooks.watchers(request, prompt, model) + conformance.watchers(request)
    ctx.generation = Generation(request, own, prompt, body, watchers, ctx.stops, ctx.conformance.emit)


async def generate(ctx: RequestContext, lease: Lease, model: ServedModel) -> None:
    if ctx.outcome.done():
        return  # The client left while the slot was being prepared.
    generation = ctx.generation
    if not generation:
        await pooling.send_batch(ctx, lease, model)
        return
    try:
        await generation.run(lease, ctx.endpoint)
    finally:
        ctx.count(generation)
    if ctx.outcome.done() or generation.is_paused or forced_answer.ask(ctx, generation):
        return
    turn = ctx.reasoning or generation.turn
    try:
        reply = await ctx.conformance.accept(turn.request, forced_answer.whole_reply(ctx, generation))
    except conformance.ViolationError as error:
        ctx.fail(error)
    else:
        if reply:
            ctx.answer(reply)


async def settle(ctx: RequestContext, lease: Lease) -> None:
    generation = ctx.generation
    if not (generation and _finished_turn(ctx)):
        return
    for _ in range(ANSWER_ROUNDS):
        await asyncio.sleep(0)  # Or the client would wait for our call to the server.
    await lease.settle()
    ctx.recount(generation)
    if generation.is_rewritten:
        generation.turn.reply.raw = None  # Or later prompts would bring back what a watcher took out.


def _is_paused(ctx: RequestContext) -> bool:
    return ctx.generation is not None and ctx.generation.is_paused and not ctx.outcome.done()


def _finished_turn(ctx: RequestContext) -> Turn | None:
    task = asyncio.current_task()
    if ctx.generation and ctx.generation.is_turn and task and not task.cancelling():
        return ctx.generation.turn
    return None
