"""Filling in the middle. The server builds the prompt from tokens, so the scheduler gets a stand-in for it."""

import functools
import time
from dataclasses import replace

from warmslot.engine.fleet import Fleet
from warmslot.engine.remote.relay import Relay
from warmslot.engine.turns.attempt import Attempt
from warmslot.engine.turns.generation import Emit, Generation
from warmslot.engine.turns.runner import Runner
from warmslot.engine.turns.transcript import Transcript
from warmslot.errors import RequestError
from warmslot.plugin import JSON, Prompt, Reply, Request, Turn
from warmslot.servers.errors import RefusalError
from warmslot.slots.state import Job


async def infill(fleet: Fleet, request: Request, emit: Emit | None) -> Reply:
    """`request` is a completion whose body has `input_prefix`, `input_suffix` and `input_extra`."""
    async with fleet.running(request) as (backend, trace):
        if isinstance(backend, Runner):
            reply = await _in_a_slot(backend, request, emit)
        else:
            reply = await _elsewhere(backend, request, emit)
        trace.count(reply)
    return reply


async def _elsewhere(backend: Relay, request: Request, emit: Emit | None) -> Reply:
    request.limit(backend.model.context, "context")
    transcript = Transcript(chat=False)
    answer = await backend.post("/infill", {**request.body, "n_predict": request.max_tokens}, request.scope)
    if delta := transcript.read(answer):
        transcript.add(delta)
        if emit:
            emit(delta)
    return transcript.close()


async def _in_a_slot(runner: Runner, request: Request, emit: Emit | None) -> Reply:
    model = runner.model
    await _check_served(runner)
    if request.max_tokens is None:
        request.max_tokens = runner.launched.default_max_tokens
    await runner.chain.run("rewrite_request", request=request, model=model)
    request.limit(model.context, "context")
    text = _stand_in(request.body)
    watchers = await runner.chain.watchers(request, Prompt(text), model)
    content = model.content(request, text)
    content = replace(content, tokens=min(content.tokens, model.context))
    job = Job(
        content=content,
        arrived=time.monotonic(),
        max_tokens=request.max_tokens or 0,
        score=functools.partial(runner.chain.score_slot, request),
        room=content.tokens + min(request.max_tokens or 0, model.context // 4),
        fresh=request.body.get("cache_prompt") is False,
        shift_tokens=runner.shift_tokens(request),
        hint=request.slot_hint,
    )
    generation = Generation(request, request.body, watchers, emit, "/infill")
    return await Attempt(runner.pool, job, Turn(request, Prompt(text), generation.transcript.reply), generation).reply()


async def _check_served(runner: Runner) -> None:
    """A body that is refused before it reaches a slot, so that nothing is evicted for a model that can't do this."""
    try:
        await runner.model.post("/infill", {"input_prefix": "", "input_suffix": "", "input_extra": [{}]})
    except RefusalError as error:
        if error.status == 501:
            raise RequestError(error.message.strip(), status=501, code="not_supported") from None


def _stand_in(body: JSON) -> str:
    """The parts in the server's order."""
    files = (f"{chunk.get('filename', '')}\n{chunk['text']}" for chunk in body["input_extra"])
    return "\x1f".join(["", *files, body["input_prefix"] + body["prompt"], body["input_suffix"], ""])
