"""A reply that a plugin gives in place of a model."""

import contextlib
import copy
import secrets
import time
from collections.abc import AsyncGenerator
from typing import cast

import orjson

from warmslot.pipeline.accumulator import DeltaAccumulator
from warmslot.pipeline.context import RequestContext
from warmslot.pipeline.watchers import Watchers
from warmslot.plugin import JSON, Delta, Model, Plugin, Prompt, Reply
from warmslot.plugin_manager.discovery import hooks_of
from warmslot.plugin_manager.hook_runner import HookRunner, is_built_in

_HOOKS_OF_A_LOADED_MODEL = frozenset({"model_started", "rewrite_request", "prepare_body", "rewrite_prompt"})


async def ask_plugins(ctx: RequestContext, hooks: HookRunner) -> bool:
    """Returns whether one of them has answered the request."""
    if not (ctx.endpoint.generates and hooks.implements("answer_request")):
        return False
    async with contextlib.aclosing(hooks.pieces("answer_request", _delta_of, request=ctx.request)) as pieces:
        first = await anext(pieces, None)
        if not first:
            return False
        ctx.request.notes["answered_by"], delta = first
        ctx.record.first_token_seconds = time.monotonic() - ctx.arrived
        watchers = await hooks.only(_watches_without_model).watchers(ctx.request, Prompt(""), cast("Model", None))
        reply = await _Answer(ctx, Watchers(watchers)).send(delta, pieces)
    ctx.record.finish_reason = reply.finish_reason
    await ctx.conformance.accept(ctx.request, reply)
    ctx.answer(reply)
    return True


class _Answer:
    def __init__(self, ctx: RequestContext, watchers: Watchers) -> None:
        self._request = ctx.request
        self._emit = ctx.conformance.emit
        self._watchers = watchers
        self._accumulator = DeltaAccumulator(chat=ctx.request.kind == "chat")

    async def send(self, first: Delta, others: AsyncGenerator[tuple[str, Delta]]) -> Reply:
        last = Delta(finish_reason="stop")
        self._take(first, last)
        while not self._watchers.stop and (piece := await anext(others, None)):
            self._take(piece[1], last)
        if self._watchers.stop:
            last.finish_reason = "length"
            self._request.notes["stopped"] = self._watchers.stop.reason
        self._pass_on(last)
        reply = self._accumulator.close()
        reply.finish_reason = last.finish_reason
        if self._request.kind == "completion":
            reply.extra["stop_type"] = "limit" if reply.finish_reason == "length" else "eos"
        return reply

    def _take(self, delta: Delta, last: Delta) -> None:
        """Watchers take a `finish_reason` for the reply's end, so only the `last` delta may have one."""
        last.finish_reason = delta.finish_reason or ("tool_calls" if delta.tool_calls else last.finish_reason)
        delta.finish_reason = None
        self._pass_on(delta)

    def _pass_on(self, delta: Delta) -> None:
        self._watchers.show(delta, is_partial=False)
        self._accumulator.add(delta)
        if self._emit and not delta.is_empty:
            self._emit(delta)


def _watches_without_model(plugin: Plugin) -> bool:
    """No model is loaded for an answer, and a watcher may count on what its plugin's other hooks have found."""
    hooks = hooks_of(type(plugin))
    if is_built_in(plugin) or "watch_reply" not in hooks:
        return False
    return _HOOKS_OF_A_LOADED_MODEL.isdisjoint(hooks) and {"model", "prompt"}.isdisjoint(hooks["watch_reply"].argnames)


def _delta_of(piece: object) -> Delta:
    """A copy, as watchers change it, and the plugin may keep its own for other requests."""
    match piece:
        case str():
            return Delta(piece)
        case Delta():
            return copy.deepcopy(piece)
        case Reply():
            calls = [_whole_call(index, call) for index, call in enumerate(piece.tool_calls)]
            return Delta(piece.content, piece.reasoning, calls, finish_reason=piece.finish_reason)
    raise TypeError(f"answer_request must give a str, a Delta or a Reply, not {type(piece).__name__}")


def _whole_call(index: int, call: JSON) -> JSON:
    arguments = call["function"].get("arguments") or "{}"
    if not isinstance(arguments, str):
        arguments = orjson.dumps(arguments).decode()
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {"index": index, "id": call.get("id") or secrets.token_hex(16), "type": "function", "function": function}
