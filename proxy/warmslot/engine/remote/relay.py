"""A request's way to a server that runs elsewhere.

No slot is ever pinned there: nothing shows whether others use that server too, or how it was started.
"""

import asyncio
import contextlib
from collections import Counter
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from warmslot.engine.prompts.media import PUBLIC_MARKER, Media
from warmslot.engine.prompts.rendering import allowed_tools
from warmslot.engine.records.journal import Trace
from warmslot.engine.remote import placement
from warmslot.engine.remote.cluster import Cluster
from warmslot.engine.remote.model import RemoteModel
from warmslot.engine.remote.node import Node
from warmslot.engine.remote.placement import Trail
from warmslot.engine.turns.generation import Emit, Generation, explained
from warmslot.errors import RequestError
from warmslot.host.chain import Chain
from warmslot.plugin import JSON, Prompt, Reply, Request, Turn
from warmslot.servers.views import Progress
from warmslot.slots.media import TAG
from warmslot.tasks import Tasks

SCOPE_HEADER = "X-Warmslot-Scope"
_ELSEWHERE = ("server_lost", "queue_full", "loading", "shutting_down", "model_unavailable", "unavailable_error")
"""Errors after which another node may do better."""
_PROMPT_HOOKS = ("rewrite_prompt", "watch_reply", "turn_ended", "plan_prefill")


@dataclass
class _Plugins:
    chain: Chain
    model: RemoteModel
    started: bool = False


@dataclass(frozen=True)
class _Seat:
    """What a generation needs of a slot, where the slot is somebody else's business."""

    server: Node
    fields: JSON
    should_share = False

    async def share(self) -> None: ...
    def accepted(self) -> None: ...
    def prefilling(self, progress: Progress) -> None: ...
    def generating(self, generated: int) -> None: ...
    def ending(self) -> None: ...


class Relay:
    def __init__(
        self, name: str, cluster: Cluster, chains: tuple[Chain, Chain], context: int | None, events: Counter[str]
    ) -> None:
        """Of the `chains`, the first is run for bare servers, and the second for Warmslots, which have their own."""
        self.cluster = cluster
        self._plugins = [_Plugins(chain, RemoteModel(name, cluster, chain, context, self.post)) for chain in chains]
        self.model = self._plugins[0].model
        self._events = events
        self._starting = asyncio.Lock()
        self._settling: dict[str, asyncio.Task[None]] = {}
        self.tasks = Tasks()
        self.users = 0

    async def get(self, path: str) -> Any:
        node = (await self.cluster.any_order())[0]
        async with node.engaged():
            return await node.client.get(f"{path}?{urlencode({'model': node.model})}")

    async def post(self, path: str, body: JSON, scope: str = "") -> Any:
        """A call that any node may take."""
        for node in (nodes := await self.cluster.any_order(has_images=bool(Media.of(body).tags))):
            try:
                async with node.engaged():
                    return await node.client.post(path, {**body, "model": node.model}, _headers(scope))
            except RequestError as error:
                self._fail_over(error, may_retry=node is not nodes[-1])
        raise AssertionError("the last node's failure is raised")

    async def answer(self, request: Request, emit: Emit | None, trace: Trace) -> Reply:
        trail = Trail.of(request)
        if settling := self._settling.get(trail.previous) or self._settling.get(trail.current):
            await asyncio.wait([settling])
        headers = _headers(request.scope) | {placement.HEADER: trail.keys}
        has_images = bool(request.body.get("image_data") or Media.of(request.body).tags)
        nodes = await self.cluster.order(trail, headers, has_images=has_images)
        plugins = self._plugins[nodes[0].is_warmslot]
        prompt = await self._prepare(request, plugins)
        for node in nodes:
            watchers = await plugins.chain.watchers(request, prompt, plugins.model)
            generation = trace.generation = Generation(request, _body(request, node), watchers, emit)
            try:
                async with node.engaged():
                    reply = await generation.run(_Seat(node, {"model": node.model, "return_progress": True}), headers)
                break
            except RequestError as error:
                self._fail_over(error, may_retry=node is not nodes[-1] and not generation.sent_something)
        for name, note in reply.extra.pop("warmslot", {}).items():
            ours = request.notes.get(name)
            request.notes[name] = [*ours, *note] if isinstance(ours, list) and isinstance(note, list) else note
        trace.note(generation)
        turn = Turn(request, prompt, reply)
        self._settling[trail.current] = self.tasks.spawn(self._settle(turn, node, plugins, trail))
        return reply

    async def _prepare(self, request: Request, plugins: _Plugins) -> Prompt:
        async with self._starting:
            if not plugins.started:
                await plugins.chain.run("model_started", model=plugins.model)
                plugins.started = True
        await plugins.chain.run("rewrite_request", request=request, model=plugins.model)
        if not plugins.chain.implements(*_PROMPT_HOOKS):
            return Prompt("")
        prompt = await plugins.model.prompt(request)
        if request.kind == "completion" and isinstance(request.body["prompt"], str):
            request.body["prompt"] = prompt.text
        return prompt

    async def _settle(self, turn: Turn, node: Node, plugins: _Plugins, trail: Trail) -> None:
        """The conversation's next turn waits for this, or the server would give it another slot."""
        try:
            await plugins.chain.notify("turn_ended", turn=turn, model=plugins.model)
            if not (node.is_warmslot or node.in_flight or "stopped" in turn.request.notes):
                with contextlib.suppress(RequestError):
                    await self._prefill(turn, node, plugins)
        finally:
            if self._settling.get(trail.current) is asyncio.current_task():
                del self._settling[trail.current]

    async def _prefill(self, turn: Turn, node: Node, plugins: _Plugins) -> None:
        target = await plugins.chain.first_text("plan_prefill", turn=turn, model=plugins.model)
        is_plain = not (turn.reply.reasoning or turn.reply.tool_calls)
        if not target or TAG.search(target) or (is_plain and target.startswith(turn.prompt.text + turn.reply.content)):
            return
        async with node.engaged():
            await node.client.post("/completion", {"model": node.model, "prompt": target, "n_predict": 0})
        self._events["idle_slice"] += 1

    def _fail_over(self, error: RequestError, *, may_retry: bool) -> None:
        """Returns if the next node can make the failure good."""
        if not may_retry or error.code not in _ELSEWHERE:
            raise explained(error) from None
        self._events["failover"] += 1


def _headers(scope: str) -> dict[str, str]:
    return {SCOPE_HEADER: scope} if scope else {}


def _body(request: Request, node: Node) -> JSON:
    if isinstance(prompt := request.body.get("prompt"), dict) and (marker := node.facts.get("marker")):
        text = prompt["prompt_string"].replace(PUBLIC_MARKER, marker)
        return {**request.body, "prompt": {**prompt, "prompt_string": text}}
    if request.allowed_tools is None:
        return request.body
    tools = allowed_tools(request)
    if not node.is_warmslot:
        return {**request.body, "tools": tools}
    allowed = {"mode": request.body["tool_choice"], "tools": tools}
    return {**request.body, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
