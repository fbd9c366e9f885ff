"""A model whose servers run elsewhere.

A request never names a slot there: nothing shows whether others use that server too, or how it was started.
"""

import asyncio
import contextlib
import copy
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlencode

import orjson

from warmslot.erasure import lineage
from warmslot.errors import RequestError
from warmslot.llamacpp.client import Listener
from warmslot.pipeline.backend import Backend
from warmslot.pipeline.context import RequestContext
from warmslot.pipeline.lease import Lease
from warmslot.plugin import JSON, Message, Request, Turn, reasoning_of, text_of
from warmslot.plugin_manager.hook_runner import HookRunner
from warmslot.prefix.media import TAG
from warmslot.prompts.media import PUBLIC_MARKER, Media, with_marker
from warmslot.prompts.model import ServedModel
from warmslot.prompts.renderer import Renderer
from warmslot.prompts.token_counts import TokenCounts
from warmslot.remote import routing
from warmslot.remote.own_reuse import CountMask, OwnReuse
from warmslot.remote.router import Router
from warmslot.remote.worker import FORGET_ROUTE, Worker
from warmslot.shares import account

log = logging.getLogger(__name__)

SCOPE_HEADER = "X-Warmslot-Scope"
BACKGROUND_HEADER = "X-Warmslot-Background"
UNKNOWN_CONTEXT = 2**20
"""A worker that has not loaded its model may not know its context yet. It will enforce it."""
_ELSEWHERE = ("server_lost", "queue_full", "loading", "shutting_down", "model_unavailable", "unavailable_error")
"""Errors after which another worker may do better."""
_PROMPT_HOOKS = ("rewrite_prompt", "watch_reply", "turn_ended", "plan_prefill")
_TIMING_WARNING = (
    "%s: %s is a bare llama-server, whose cache all scopes share. Its counts are hidden from them, but a quick reply "
    "can still show that another has sent the same text. Run Warmslot there to keep them apart."
)


class RemoteBackend(Backend):
    def __init__(
        self,
        name: str,
        router: Router,
        hooks: HookRunner,
        named: HookRunner,
        events: Counter[str],
        is_shared: Callable[[], bool],
    ) -> None:
        """A worker that is a Warmslot runs the built-in plugins itself, so for it only the `named` ones run here."""
        self.router = router
        self._for_bare = self._model(name, hooks)
        self._for_warmslot = self._model(name, named)
        super().__init__(self._for_bare)
        self._events = events
        self._is_shared = is_shared
        self.own_reuse = OwnReuse()
        self._started: list[ServedModel] = []
        self._starting = asyncio.Lock()
        self._workers: list[Worker] = []
        """After `route`: those that the request may still try, best first."""
        self._headers: dict[str, str] = {}

    @property
    def guards_urls(self) -> bool:
        return self._workers[0].is_warmslot

    def with_plugins(self, hooks: HookRunner) -> Self:
        successor = super().with_plugins(hooks)
        successor.model.needs_prompt = hooks.implements(*_PROMPT_HOOKS)
        return successor

    def refresh(self) -> None:
        """Take what the workers now say of the model."""
        for model in (self._for_bare, self._for_warmslot):
            model.context = self.router.context or UNKNOWN_CONTEXT
            model.template = self.router.template

    async def route(self, ctx: RequestContext) -> Self:
        routed = copy.copy(self)
        request = ctx.request
        routed._headers = _scope_header(request.scope, request.caller.scope)
        if request.caller.background:
            routed._headers[BACKGROUND_HEADER] = "1"
        has_images = bool(request.body.get("image_data") or Media.of(request.body).tags)
        if ctx.endpoint.has_prompt:
            routed._headers[routing.HEADER] = routing.keys_of(ctx.conversation)
            routed._workers = await self.router.order(ctx.conversation, routed._headers, has_images=has_images)
        else:
            routed._workers = await self.router.any_order(has_images=has_images)
        await routed._choose_plugins(start=ctx.endpoint.generates)
        return routed

    async def for_rendering(self) -> Self:
        """Like `route`, for a request that any worker may render or count."""
        routed = copy.copy(self)
        routed._workers = await self.router.any_order()
        await routed._choose_plugins(start=True)
        return routed

    async def _choose_plugins(self, *, start: bool) -> None:
        self.refresh()
        self.model = self._for_warmslot if self._workers[0].is_warmslot else self._for_bare
        async with self._starting:
            if start and self.model not in self._started:
                await self.model.hooks.run("model_started", model=self.model)
                self._started.append(self.model)

    @contextlib.asynccontextmanager
    async def acquire(self, ctx: RequestContext) -> AsyncIterator[Lease]:
        request = ctx.request
        worker = self._workers[0]
        # Whoever sends the scope header serves several people, though this router may have met only one of them.
        is_shared = self._is_shared() or request.scope != request.caller.scope
        if worker.is_warmslot or not (is_shared and ctx.generation):
            yield _WorkerLease(worker, request, self._headers)
            return
        if not self._events["masked_reuse"]:
            log.warning(_TIMING_WARNING, self.model.name, worker.url)
        self._events["masked_reuse"] += 1
        turn = ctx.generation.turn
        prompt = self.model.counts.content(request, turn.prompt.text or _unrendered(request))
        mask = CountMask(self.own_reuse, prompt, may_reuse=request.body.get("cache_prompt") is not False)
        yield _WorkerLease(worker, request, self._headers, mask)
        self.own_reuse.add(prompt, turn.reply)

    async def conclude(self, ctx: RequestContext) -> None:
        worker = self._workers[0]
        turn = ctx.generation.turn if ctx.generation and ctx.endpoint.has_prompt else None
        is_idle = not (worker.is_warmslot or worker.in_flight)
        if is_idle and turn and turn.reply.finish_reason and "stopped" not in turn.request.notes:
            with contextlib.suppress(RequestError):
                await self._prefill(turn, worker)

    async def may_retry(self, ctx: RequestContext, error: RequestError) -> bool:
        if not ctx.lease or (ctx.generation and ctx.generation.sent_something):
            return False
        return self._fail_over(error, self._workers)

    async def get(self, path: str) -> Any:
        worker = (await self.router.any_order())[0]
        async with worker.in_use():
            return await worker.client.get(f"{path}?{urlencode({'model': worker.model})}")

    async def forget(self, scope: str, messages: Sequence[Message], *, insists: bool) -> None:
        """Have the workers that are Warmslots delete what holds these messages. If it `insists`, all of them must."""

        async def ask(worker: Worker) -> None:
            try:
                await worker.post(FORGET_ROUTE, {"messages": texts}, _scope_header(scope, account.get() or ""))
            except RequestError as error:
                if insists:
                    message = f"It was not deleted, as a worker of `{self.model.name}` could not drop its cache."
                    log.warning("%s could not delete a conversation: %s", worker.url, error)
                    raise RequestError(message, status=503, code="storage_failed", retry_after=5) from None

        self.own_reuse.forget(lambda content: content.owner == scope)
        texts = [
            {"role": one["role"], "content": text_of(one), "reasoning_content": reasoning_of(one)} for one in messages
        ]
        workers = self.router.workers.values() if insists else self.router.live
        await asyncio.gather(*(ask(worker) for worker in workers if worker.is_warmslot))

    async def close(self) -> None:
        for model in self._started:
            await model.hooks.notify("model_stopped", model=model)
        await self.router.close()

    def _model(self, name: str, hooks: HookRunner) -> ServedModel:
        return ServedModel(
            name=name,
            context=UNKNOWN_CONTEXT,
            template=None,
            exact_prompts=False,
            hooks=hooks,
            renderer=Renderer(self._post, PUBLIC_MARKER),
            counts=TokenCounts(self._post),
            post=self._post,
            needs_prompt=hooks.implements(*_PROMPT_HOOKS),
        )

    async def _post(self, path: str, body: JSON) -> Any:
        workers = await self.router.any_order(has_images=bool(Media.of(body).tags))
        while True:
            try:
                return await workers[0].post(path, body)
            except RequestError as error:
                if not self._fail_over(error, workers):
                    raise

    def _fail_over(self, error: RequestError, workers: list[Worker]) -> bool:
        if error.code not in _ELSEWHERE or len(workers) == 1:
            return False
        del workers[0]
        self._events["failover"] += 1
        return True

    async def _prefill(self, turn: Turn, worker: Worker) -> None:
        """The conversation's next turn waits for this, or the server would give it another slot."""
        target = await self.model.hooks.first("plan_prefill", str, turn=turn, model=self.model)
        is_plain = not (turn.reply.reasoning or turn.reply.tool_calls)
        if not target or TAG.search(target) or (is_plain and target.startswith(turn.prompt.text + turn.reply.content)):
            return
        await worker.post("/completion", {"prompt": target, "n_predict": 0})
        self._events["idle_slice"] += 1


def _scope_header(scope: str, holder: str) -> dict[str, str]:
    return {SCOPE_HEADER: lineage(scope, holder)} if scope else {}


def _unrendered(request: Request) -> str:
    """It stands for the prompt where no plugin needs that. A later turn's starts with an earlier turn's."""
    parts = [request.body.get("tools"), request.body.get("prompt"), *request.messages]
    return b"".join(map(orjson.dumps, parts)).decode()


@dataclass
class _WorkerLease(Lease):
    worker: Worker
    request: Request
    headers: dict[str, str]
    mask: CountMask | None = None

    async def post(self, path: str, body: JSON) -> Any:
        return await self.worker.post(path, self._marked(body), self.headers)

    async def stream(self, path: str, body: JSON, listener: Listener) -> None:
        def take_notes(event: JSON) -> bool:
            for name, note in event.pop("warmslot", {}).items():
                ours = self.request.notes.get(name)
                self.request.notes[name] = [*ours, *note] if isinstance(ours, list) and isinstance(note, list) else note
            if self.mask and not self.mask.apply(event):
                return False
            return listener(event)

        await self.worker.stream(path, self._for_worker(self._marked(body)), take_notes, self.headers)

    def _marked(self, body: JSON) -> JSON:
        return with_marker(body, self.worker.facts.marker or PUBLIC_MARKER)

    def _for_worker(self, body: JSON) -> JSON:
        if self.worker.is_warmslot and self.request.kind == "chat":
            body = {**body, "stop": self.request.body.get("stop", [])}  # It applies them to the answer, as we would.
        if self.request.allowed_tools is None or not self.worker.is_warmslot:
            return body
        # A Warmslot can show all the tools and allow only some, which keeps the prefix.
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": body["tool_choice"], "tools": body["tools"]}}
        return {**body, "tools": self.request.body["tools"], "tool_choice": choice}
