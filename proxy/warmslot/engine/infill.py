"""Filling in the middle. The server builds the prompt from tokens, so the scheduler gets a stand-in for it."""

import functools
import time
from dataclasses import replace

from warmslot.backends.local.backend import LocalBackend
from warmslot.backends.remote.backend import RemoteBackend
from warmslot.engine.core import Engine
from warmslot.errors import RequestError
from warmslot.llamacpp.errors import UpstreamError
from warmslot.pipeline.accumulator import DeltaAccumulator
from warmslot.pipeline.attempt import Attempt
from warmslot.pipeline.generation import Emit, Generation
from warmslot.plugin import JSON, Prompt, Reply, Request, Turn
from warmslot.scheduler.state import Job


async def infill(engine: Engine, request: Request, emit: Emit | None) -> Reply:
    """`request` is a completion whose body has `input_prefix`, `input_suffix` and `input_extra`."""
    async with engine.running(request) as (backend, trace):
        if isinstance(backend, LocalBackend):
            reply = await _in_a_slot(backend, request, emit)
        else:
            reply = await _elsewhere(backend, request, emit)
        trace.count(reply)
    return reply


async def _elsewhere(backend: RemoteBackend, request: Request, emit: Emit | None) -> Reply:
    request.limit(backend.model.context, "context")
    accumulator = DeltaAccumulator(chat=False)
    answer = await backend.post("/infill", {**request.body, "n_predict": request.max_tokens}, request.scope)
    if delta := accumulator.read(answer):
        accumulator.add(delta)
        if emit:
            emit(delta)
    return accumulator.close()


async def _in_a_slot(runner: LocalBackend, request: Request, emit: Emit | None) -> Reply:
    model = runner.model
    await _check_served(runner)
    if request.max_tokens is None:
        request.max_tokens = runner.launched.default_max_tokens
    await runner.hooks.run("rewrite_request", request=request, model=model)
    request.limit(model.context, "context")
    text = _stand_in(request.body)
    watchers = await runner.hooks.watchers(request, Prompt(text), model)
    content = model.content(request, text)
    content = replace(content, tokens=min(content.tokens, model.context))
    job = Job(
        content=content,
        arrived=time.monotonic(),
        max_tokens=request.max_tokens or 0,
        score=functools.partial(runner.hooks.score_slot, request),
        room=content.tokens + min(request.max_tokens or 0, model.context // 4),
        no_cache=request.body.get("cache_prompt") is False,
        shift_tokens=runner.shift_tokens(request),
        hint=request.slot_hint,
    )
    generation = Generation(request, request.body, watchers, emit, "/infill")
    return await Attempt(
        runner.pool, job, Turn(request, Prompt(text), generation.accumulator.reply), generation
    ).reply()


async def _check_served(runner: LocalBackend) -> None:
    """A body that is refused before it reaches a slot, so that nothing is evicted for a model that can't do this."""
    try:
        await runner.model.post("/infill", {"input_prefix": "", "input_suffix": "", "input_extra": [{}]})
    except UpstreamError as error:
        if error.status == 501:
            raise RequestError(error.message.strip(), status=501, code="not_supported") from None


def _stand_in(body: JSON) -> str:
    """The parts in the server's order."""
    files = (f"{chunk.get('filename', '')}\n{chunk['text']}" for chunk in body["input_extra"])
    return "\x1f".join(["", *files, body["input_prefix"] + body["prompt"], body["input_suffix"], ""])
