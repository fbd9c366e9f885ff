"""A request's way to a server that runs elsewhere.

No slot is ever pinned there: nothing shows whether others use that server too, or how it was started.
"""

import asyncio
import contextlib
from collections import Counter
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from warmslot.backends.remote import routing
from warmslot.backends.remote.model import RemoteModel
from warmslot.backends.remote.router import Router
from warmslot.backends.remote.routing import SessionKey
from warmslot.backends.remote.worker import Worker
from warmslot.errors import RequestError
from warmslot.llamacpp.views import Progress
from warmslot.observability.request_log import Trace
from warmslot.pipeline.generation import Emit, Generation, explained
from warmslot.plugin import JSON, Prompt, Reply, Request, Turn
from warmslot.plugin_manager.hook_runner import HookRunner
from warmslot.prompts.media import PUBLIC_MARKER, Media
from warmslot.prompts.renderer import allowed_tools
from warmslot.scheduler.media import TAG
from warmslot.tasks import Tasks

SCOPE_HEADER = "X-Warmslot-Scope"
_ELSEWHERE = ("server_lost", "queue_full", "loading", "shutting_down", "model_unavailable", "unavailable_error")
"""Errors after which another node may do better."""
_PROMPT_HOOKS = ("rewrite_prompt", "watch_reply", "turn_ended", "plan_prefill")


@dataclass
class _Plugins:
    hooks: HookRunner
    model: RemoteModel
    started: bool = False


@dataclass(frozen=True)
class _Seat:
    """What a generation needs of a slot, where the slot is somebody else's business."""

    server: Worker
    fields: JSON
    should_share = False

    async def share(self) -> None: ...
    def accepted(self) -> None: ...
    def prefilling(self, progress: Progress) -> None: ...
    def generating(self, generated: int) -> None: ...
    def ending(self) -> None: ...


class RemoteBackend:
    def __init__(
        self,
        name: str,
        router: Router,
        chains: tuple[HookRunner, HookRunner],
        context: int | None,
        events: Counter[str],
    ) -> None:
        """Of the `chains`, the first is run for bare servers, and the second for Warmslots, which have their own."""
        self.router = router
        self._plugins = [_Plugins(hooks, RemoteModel(name, router, hooks, context, self.post)) for hooks in chains]
        self.model = self._plugins[0].model
        self._events = events
        self._starting = asyncio.Lock()
        self._settling: dict[str, asyncio.Task[None]] = {}
        self.tasks = Tasks()
        self.users = 0

    async def get(self, path: str) -> Any:
        worker = (await self.router.any_order())[0]
        async with worker.engaged():
            return await worker.client.get(f"{path}?{urlencode({'model': worker.model})}")

    async def post(self, path: str, body: JSON, scope: str = "") -> Any:
        """A call that any node may take."""
        for worker in (workers := await self.router.any_order(has_images=bool(Media.of(body).tags))):
            try:
                async with worker.engaged():
                    return await worker.client.post(path, {**body, "model": worker.model}, _headers(scope))
            except RequestError as error:
                self._fail_over(error, may_retry=worker is not workers[-1])
        raise AssertionError("the last node's failure is raised")

    async def answer(self, request: Request, emit: Emit | None, trace: Trace) -> Reply:
        session = SessionKey.of(request)
        if settling := self._settling.get(session.previous) or self._settling.get(session.current):
            await asyncio.wait([settling])
        headers = _headers(request.scope) | {routing.HEADER: session.keys}
        has_images = bool(request.body.get("image_data") or Media.of(request.body).tags)
        workers = await self.router.order(session, headers, has_images=has_images)
        plugins = self._plugins[workers[0].is_warmslot]
        prompt = await self._prepare(request, plugins)
        for worker in workers:
            watchers = await plugins.hooks.watchers(request, prompt, plugins.model)
            generation = trace.generation = Generation(request, _body(request, worker), watchers, emit)
            try:
                async with worker.engaged():
                    reply = await generation.run(
                        _Seat(worker, {"model": worker.model, "return_progress": True}), headers
                    )
                break
            except RequestError as error:
                self._fail_over(error, may_retry=worker is not workers[-1] and not generation.sent_something)
        for name, note in reply.extra.pop("warmslot", {}).items():
            ours = request.notes.get(name)
            request.notes[name] = [*ours, *note] if isinstance(ours, list) and isinstance(note, list) else note
        trace.note(generation)
        turn = Turn(request, prompt, reply)
        self._settling[session.current] = self.tasks.spawn(self._settle(turn, worker, plugins, session))
        return reply

    async def _prepare(self, request: Request, plugins: _Plugins) -> Prompt:
        async with self._starting:
            if not plugins.started:
                await plugins.hooks.run("model_started", model=plugins.model)
                plugins.started = True
        await plugins.hooks.run("rewrite_request", request=request, model=plugins.model)
        if not plugins.hooks.implements(*_PROMPT_HOOKS):
            return Prompt("")
        prompt = await plugins.model.prompt(request)
        if request.kind == "completion" and isinstance(request.body["prompt"], str):
            request.body["prompt"] = prompt.text
        return prompt

    async def _settle(self, turn: Turn, worker: Worker, plugins: _Plugins, session: SessionKey) -> None:
        """The conversation's next turn waits for this, or the server would give it another slot."""
        try:
            await plugins.hooks.notify("turn_ended", turn=turn, model=plugins.model)
            if not (worker.is_warmslot or worker.in_flight or "stopped" in turn.request.notes):
                with contextlib.suppress(RequestError):
                    await self._prefill(turn, worker, plugins)
        finally:
            if self._settling.get(session.current) is asyncio.current_task():
                del self._settling[session.current]

    async def _prefill(self, turn: Turn, worker: Worker, plugins: _Plugins) -> None:
        target = await plugins.hooks.first_text("plan_prefill", turn=turn, model=plugins.model)
        is_plain = not (turn.reply.reasoning or turn.reply.tool_calls)
        if not target or TAG.search(target) or (is_plain and target.startswith(turn.prompt.text + turn.reply.content)):
            return
        async with worker.engaged():
            await worker.client.post("/completion", {"model": worker.model, "prompt": target, "n_predict": 0})
        self._events["idle_slice"] += 1

    def _fail_over(self, error: RequestError, *, may_retry: bool) -> None:
        """Returns if the next node can make the failure good."""
        if not may_retry or error.code not in _ELSEWHERE:
            raise explained(error) from None
        self._events["failover"] += 1


def _headers(scope: str) -> dict[str, str]:
    return {SCOPE_HEADER: scope} if scope else {}


def _body(request: Request, worker: Worker) -> JSON:
    if isinstance(prompt := request.body.get("prompt"), dict) and (marker := worker.facts.get("marker")):
        text = prompt["prompt_string"].replace(PUBLIC_MARKER, marker)
        return {**request.body, "prompt": {**prompt, "prompt_string": text}}
    if request.allowed_tools is None:
        return request.body
    tools = allowed_tools(request)
    if not worker.is_warmslot:
        return {**request.body, "tools": tools}
    allowed = {"mode": request.body["tool_choice"], "tools": tools}
    return {**request.body, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
