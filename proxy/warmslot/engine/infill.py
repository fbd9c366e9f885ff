"""Filling in the middle. The server builds the prompt from tokens, so the scheduler gets a stand-in for it."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Sequence
from dataclasses import replace

from warmslot.engine.fleet import Fleet
from warmslot.engine.generation import Emit
from warmslot.engine.leasing import take_slot
from warmslot.engine.remote.relay import Relay
from warmslot.engine.runner import Runner
from warmslot.engine.transcript import Transcript
from warmslot.errors import RequestError
from warmslot.plugin import JSON, Delta, Prompt, Reply, Request, Watcher
from warmslot.servers.client import RefusalError, ServerLostError
from warmslot.slots.lease import Lease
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
    )
    filling = _Filling(request, watchers, emit)
    work = runner.pool.tasks.spawn(filling.occupy(await take_slot(runner.pool, job)))
    try:
        outcome = await asyncio.shield(work)
    finally:
        filling.abandoned = True
    if isinstance(outcome, RequestError):
        raise outcome
    return outcome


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


class _Filling:
    def __init__(self, request: Request, watchers: Sequence[Watcher], emit: Emit | None) -> None:
        self.abandoned = False
        self._request = request
        self._watchers = watchers
        self._emit = emit or (lambda delta: None)
        self._transcript = Transcript(chat=False)

    async def occupy(self, lease: Lease) -> Reply | RequestError:
        reply, lost = self._transcript.reply, True
        try:
            await lease.prepare()
            try:
                await self._stream(lease)
            finally:
                lease.ending()
                self._transcript.close()
                if not (self._transcript.finished and lease.plan.pinned):
                    await lease.drain()
            lost = reply.prompt_tokens + reply.generated_tokens > lease.server.context
        except RequestError as error:
            if error.status == 502:
                await lease.server.confirm()
            return error
        finally:
            lease.release(reply.content.encode(), reply.generated_tokens, lost=lost)
        return reply

    async def _stream(self, lease: Lease) -> None:
        request, reply = self._request, self._transcript.reply
        body = {**request.body, "stream": True, "return_progress": True, "n_predict": request.max_tokens}
        async with contextlib.aclosing(lease.server.client.stream("/infill", body | lease.fields)) as events:
            async for event in events:
                if progress := event.pop("prompt_progress", None):
                    lease.prefilling(progress["total"], progress["cache"], progress["processed"])
                    reply.prompt_tokens, reply.cached_tokens = progress["total"], progress["cache"]
                    self._emit(Delta())
                elif delta := self._transcript.read(event):
                    lease.generating(delta.generated)
                    self._deliver(delta)
                if self.abandoned or "stopped" in request.notes:
                    return
        if not self._transcript.finished:
            raise ServerLostError("its reply broke off")

    def _deliver(self, delta: Delta) -> None:
        for watcher in self._watchers:
            if stop := watcher(delta):
                self._request.notes.setdefault("stopped", stop.reason)
                self._transcript.reply.finish_reason = "length"
        self._transcript.add(delta)
        self._emit(delta)
