"""Embeddings and reranking. The server puts them in any slot that it likes, so they take a whole replica."""

import asyncio
import contextlib
import time
import weakref
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import orjson

from warmslot.engine.roster import Backend
from warmslot.engine.turns.runner import Runner
from warmslot.errors import RequestError
from warmslot.plugin import JSON
from warmslot.servers.client import RefusalError, ServerLostError
from warmslot.slots.keeper import overwrite
from warmslot.slots.lease import Lease
from warmslot.slots.leasing import take_slot
from warmslot.slots.pool import Pool
from warmslot.slots.prefix import Content
from warmslot.slots.state import Job, Slot

SLICE_INPUTS = 64
SLICE_BYTES = 16 * 1024
"""A long list goes in slices. Between them chats get their turn, and the watchdog sees progress."""
_NOBODY = "\0errands"


async def embed(backend: Backend, scope: str, path: str, body: JSON) -> Any:
    """`path` is `/v1/embeddings` or `/embeddings`, and the body's `input` is a list of inputs."""
    results: list[JSON] = []
    tokens = 0
    async for start, answer in _in_slices(backend, scope, path, body, "input"):
        items = answer if isinstance(answer, list) else answer["data"]
        results += [item | {"index": start + item["index"]} for item in items]
        tokens += 0 if isinstance(answer, list) else answer["usage"]["prompt_tokens"]
    return results if path == "/embeddings" else {"object": "list", "data": results, "usage": _usage(tokens)}


async def rerank(backend: Backend, scope: str, query: str, documents: list[str]) -> JSON:
    """Every document's score, best first."""
    results: list[JSON] = []
    tokens = 0
    body = {"query": query, "documents": documents}
    async for start, answer in _in_slices(backend, scope, "/rerank", body, "documents"):
        results += [item | {"index": start + item["index"]} for item in answer["results"]]
        tokens += answer["usage"]["prompt_tokens"]
    results.sort(key=lambda result: -(result["relevance_score"] or 0))
    return {"object": "list", "results": results, "usage": _usage(tokens)}


def slices(inputs: Sequence[Any], extra_bytes: int = 0) -> Iterator[slice]:
    start = size = 0
    for index, item in enumerate(inputs):
        length = len(orjson.dumps(item)) + extra_bytes
        if index > start and (index - start == SLICE_INPUTS or size + length > SLICE_BYTES):
            yield slice(start, index)
            start, size = index, 0
        size += length
    yield slice(start, len(inputs))


async def _in_slices(backend: Backend, scope: str, path: str, body: JSON, name: str) -> AsyncIterator[tuple[int, Any]]:
    for part in slices(body[name], len(body.get("query", ""))):
        piece = body | {name: body[name][part]}
        try:
            call = _post(backend, path, piece) if isinstance(backend, Runner) else backend.post(path, piece, scope)
            yield part.start, await call
        except RefusalError as error:
            raise _explained(error, name) from None


async def _post(runner: Runner, path: str, body: JSON) -> Any:
    if not (rota := _rotas.get(runner.pool)):
        places = sum(len(replica.slots) for replica in runner.pool.scheduler.replicas)
        rota = _rotas[runner.pool] = _Rota(asyncio.Semaphore(places))
    if path not in rota.served:
        await _check_served(runner, path)
        rota.served.add(path)
    try:
        return await rota.post(runner, path, body)
    except ServerLostError:
        runner.pool.events["retry"] += 1
        return await rota.post(runner, path, body)


async def _check_served(runner: Runner, path: str) -> None:
    # A reranker accepts embedding requests too, and answers them with nonsense.
    if not await _is_on(runner, path) or (path != "/rerank" and await _is_on(runner, "/rerank")):
        flag = "--rerank" if path == "/rerank" else "--embeddings"
        message = f"Model `{runner.model.name}` was not started for this. Use a model with `{flag}` in its `args`."
        raise RequestError(message, status=501, code="not_supported")


async def _is_on(runner: Runner, path: str) -> bool:
    """An empty body is refused before it reaches a slot, and the refusal tells whether the route is on."""
    try:
        await runner.model.post(path, {})
    except RefusalError as error:
        return error.status != 501
    return True


def _explained(error: RefusalError, param: str) -> RequestError:
    if "physical batch size" in error.message:
        message = f"{error.message}. Send shorter inputs, or raise `-ub` and `-b` in the model's `args`."
        return RequestError(message, code="context_length_exceeded", param=param)
    if "does not support multimodal" in error.message:
        return RequestError(error.message, code="invalid_value", param=param)
    return error


def _usage(tokens: int) -> JSON:
    return {"prompt_tokens": tokens, "total_tokens": tokens}


@dataclass(eq=False)
class _Shift:
    """A replica whose conversations have been put away, and the errands that are running on it."""

    pool: Pool
    lease: Lease
    borrowed: list[tuple[Slot, Job]] = field(default_factory=list)
    running: int = 0
    cleared: asyncio.Task[None] = field(init=False)

    @property
    def is_open(self) -> bool:
        return self.lease.slot.job is self.lease.job and self.running < len(self.lease.slot.replica.slots)

    async def clear(self) -> None:
        pool, own, client = self.pool, self.lease.slot, self.lease.server.client
        await self.lease.prepare()
        others = [slot for slot in own.replica.slots if slot is not own]
        for slot in others:
            while not (job := pool.scheduler.borrow(slot)):
                if own.job is not self.lease.job:
                    return  # The server has been replaced.
                await pool.changed()
            self.borrowed.append((slot, job))
            if prefill := pool.prefills.pop(slot, None):
                prefill.cancel()
            if slot.content and (snapshot := pool.keeper.expect(slot.content)):
                await pool.keeper.save(client, slot.id, snapshot)
        if not pool.keeper.rates.abilities.snapshots and (self.lease.plan.displaced or any(s.content for s in others)):
            # The server keeps what a completion displaces, but not what an embedding does.
            with contextlib.suppress(RequestError):
                for _ in own.replica.slots:
                    await overwrite(client, None)

    def end(self) -> None:
        # A slot of another scope is overwritten, which would also keep the server from loading what it put away.
        scope = _NOBODY if self.pool.keeper.rates.abilities.snapshots else None
        for slot, job in [*self.borrowed, (self.lease.slot, self.lease.job)]:
            slot.scope = scope
            self.pool.release(slot, job, None)


@dataclass
class _Rota:
    """Errands share a replica, so that the server can batch them, for as long as nobody else waits for one."""

    places: asyncio.Semaphore
    opening: asyncio.Lock = field(default_factory=asyncio.Lock)
    shifts: list[_Shift] = field(default_factory=list)
    served: set[str] = field(default_factory=set)

    async def post(self, runner: Runner, path: str, body: JSON) -> Any:
        await self.places.acquire()
        try:
            async with self.opening:
                shift = self._joinable(runner.pool) or await self._open(runner)
        except BaseException:
            self.places.release()
            raise
        shift.running += 1
        # The server does not notice that this kind of client has left, so the call is seen to its end.
        outcome = await asyncio.shield(runner.pool.tasks.spawn(self._work(shift, path, body)))
        if isinstance(outcome, RequestError):
            raise outcome
        return outcome

    def _joinable(self, pool: Pool) -> _Shift | None:
        if pool.scheduler.waiting or any(replica.up and not replica.jobs for replica in pool.scheduler.replicas):
            return None
        return min((shift for shift in self.shifts if shift.is_open), key=lambda shift: shift.running, default=None)

    async def _open(self, runner: Runner) -> _Shift:
        # The watchdog allows a job the time that its tokens could take.
        content = Content(_NOBODY, b"", min(runner.launched.batch_tokens, runner.model.context))
        job = Job(content=content, arrived=time.monotonic(), fresh=True, alone=True)
        shift = _Shift(runner.pool, await take_slot(runner.pool, job))
        shift.cleared = runner.pool.tasks.spawn(shift.clear())
        self.shifts.append(shift)
        return shift

    async def _work(self, shift: _Shift, path: str, body: JSON) -> Any:
        try:
            await shift.cleared
            return await shift.lease.server.client.post(path, body)
        except RequestError as error:
            if error.status == 502:
                await shift.lease.server.confirm()
            return error
        finally:
            self.places.release()
            shift.running -= 1
            if not shift.running:
                self.shifts.remove(shift)
                shift.end()


_rotas: weakref.WeakKeyDictionary[Pool, _Rota] = weakref.WeakKeyDictionary()
