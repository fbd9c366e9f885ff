"""A reply that a plugin gives in place of a model."""

import contextlib
import copy
import secrets
import sys
import time
from collections.abc import AsyncIterator
from typing import cast

import orjson

from warmslot.errors import MisuseError
from warmslot.pipeline import conformance
from warmslot.pipeline.accumulator import DeltaAccumulator
from warmslot.pipeline.context import RequestContext
from warmslot.pipeline.stops import StopFinder
from warmslot.pipeline.watchers import Watchers
from warmslot.plugin import JSON, Delta, Model, Plugin, Prompt, Reply
from warmslot.plugin.reply import FinishReason
from warmslot.plugin_manager.discovery import hooks_of
from warmslot.plugin_manager.hook_runner import HookRunner, is_built_in
from warmslot.validation.options import take_options

BYTES_A_TOKEN = 4
_HOOKS_OF_A_LOADED_MODEL = frozenset({"model_started", "rewrite_request", "prepare_body", "rewrite_prompt"})


async def ask_plugins(ctx: RequestContext, hooks: HookRunner) -> bool:
    """Returns whether one of them has answered the request."""
    if not (ctx.endpoint.generates and hooks.implements("answer_request")):
        return False
    async with contextlib.aclosing(hooks.pieces("answer_request", _delta_of, request=ctx.request)) as pieces:
        first = await anext(pieces, None)
        if not first:
            return False
        plugin, delta = first
        ctx.request.notes["answered_by"] = plugin
        take_options(ctx.request)  # Plugins may have set a limit or a stop string.
        ctx.record.first_token_seconds = time.monotonic() - ctx.arrived
        watchers = await hooks.only(_watches_without_model).watchers(ctx.request, Prompt(""), cast("Model", None))
        reply = await _Answer(ctx, Watchers(watchers + conformance.watchers(ctx.request))).send(delta, pieces)
    ctx.record.finish_reason = reply.finish_reason
    await ctx.conformance.accept(ctx.request, reply)
    ctx.answer(reply)
    return True


class _Answer:
    """It ends where a model's reply would: at the limit, at a stop string, or where a watcher stops it."""

    def __init__(self, ctx: RequestContext, watchers: Watchers) -> None:
        self._request = ctx.request
        self._emit = ctx.conformance.emit
        self._watchers = watchers
        self._accumulator = DeltaAccumulator(chat=ctx.request.kind == "chat")
        self._limit = _Limit(ctx.request.max_tokens)
        self._finder = StopFinder([*ctx.stops, *(ctx.request.body.get("stop") or ())])
        self._named_stops = ctx.stops
        self._own_reason: FinishReason = "stop"

    async def send(self, first: Delta, others: AsyncIterator[tuple[str, Delta]]) -> Reply:
        self._take(first)
        while not self._is_cut and (piece := await anext(others, None)):
            self._take(piece[1])
        held = self._finder.feed("", is_last=True)
        last = Delta("" if self._watchers.stop else held, finish_reason=self._explain_end())
        self._pass_on(last)
        reply = self._accumulator.close()
        reply.finish_reason = last.finish_reason
        found = self._finder.found
        is_completion = self._request.kind == "completion"
        if found and (is_completion or found in self._named_stops):
            reply.extra["stopping_word"] = found
        if is_completion:
            unless_found = "limit" if reply.finish_reason == "length" else "eos"
            reply.extra["stop_type"] = "word" if found else unless_found
        return reply

    @property
    def _is_cut(self) -> bool:
        return bool(self._finder.found or self._watchers.stop or self._limit.is_passed)

    def _take(self, delta: Delta) -> None:
        """Watchers take a `finish_reason` for the reply's end, so it is kept for the last delta."""
        self._own_reason = delta.finish_reason or ("tool_calls" if delta.tool_calls else self._own_reason)
        delta.finish_reason = None
        self._limit.cut(delta)
        delta.content = self._finder.feed(delta.content, is_last=bool(delta.tool_calls))
        if self._finder.found:
            delta.tool_calls = ()
        self._pass_on(delta)

    def _explain_end(self) -> FinishReason:
        if self._finder.found:
            return "stop"
        if not self._is_cut:
            return self._own_reason
        cause = self._watchers.stop.reason if self._watchers.stop else self._request.limit_reason
        if cause:
            self._request.notes["stopped"] = cause
        return "length"

    def _pass_on(self, delta: Delta) -> None:
        self._watchers.show(delta, is_partial=bool(self._finder.held))
        self._accumulator.add(delta)
        if self._emit and not delta.is_empty:
            self._emit(delta)


class _Limit:
    """`max_tokens`, in bytes. Counting tokens would take the model, which is not loaded for an answer."""

    def __init__(self, max_tokens: int | None) -> None:
        self._room = sys.maxsize if max_tokens is None else max_tokens * BYTES_A_TOKEN

    @property
    def is_passed(self) -> bool:
        return self._room < 0

    def cut(self, delta: Delta) -> None:
        """A piece of a call stays or goes whole."""
        delta.reasoning = self._fitting(delta.reasoning)
        delta.content = self._fitting(delta.content)
        calls = []
        for piece in delta.tool_calls:
            self._room -= len(Delta(tool_calls=[piece]).call_text.encode())
            if not self.is_passed:
                calls.append(piece)
        delta.tool_calls = calls

    def _fitting(self, text: str) -> str:
        encoded = text.encode()
        kept = encoded[: max(self._room, 0)]
        self._room -= len(encoded)
        return kept.decode(errors="ignore")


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
    raise MisuseError(f"answer_request must give a str, a Delta or a Reply, not {type(piece).__name__}")


def _whole_call(index: int, call: JSON) -> JSON:
    arguments = call["function"].get("arguments") or "{}"
    if not isinstance(arguments, str):
        arguments = orjson.dumps(arguments).decode()
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {"index": index, "id": call.get("id") or secrets.token_hex(16), "type": "function", "function": function}
