"""Taking one plugin through whole requests."""

import asyncio
import copy
import time
import weakref
from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from warmslot.pipeline.accumulator import DeltaAccumulator
from warmslot.plugin import (
    JSON,
    Delta,
    Launch,
    Message,
    ModelCard,
    Plugin,
    Prompt,
    Record,
    Reply,
    Request,
    RequestError,
    SlotOption,
    Turn,
)
from warmslot.plugin_manager.database import Database, PluginStorage
from warmslot.plugin_manager.discovery import check_plugin, settings_class
from warmslot.plugin_manager.hook_runner import HookRunner, PluginError
from warmslot.scheduler.prefix import common_length
from warmslot.testing.model import StandIn, tokens_of

P = TypeVar("P", bound=Plugin)
T = TypeVar("T")

STORAGE_BYTES = 64 * 1024**2


@dataclass(frozen=True, kw_only=True)
class Outcome:
    request: Request
    """As the plugin left it. `request.model` is the model that it chose."""

    prompt: Prompt
    reply: Reply
    record: Record

    prefill: str | None
    """What the plugin asked to have evaluated in the pause."""


class Harness(Generic[P]):
    """Calls a plugin's hooks as Warmslot would, on a stand-in model that says what the test tells it to.

    Use it from plain `def` tests. Whatever the plugin raises, `RequestError` included, reaches the test.
    """

    def __init__(
        self,
        plugin: type[P],
        settings: Mapping[str, Any] | None = None,
        *,
        context: int = 4096,
        models: Sequence[str | ModelCard] = ("chat",),
    ) -> None:
        """The plugin belongs to the first of the `models`, and may choose among them all."""
        check_plugin(plugin)
        cards = [ModelCard(name=one, context=context) if isinstance(one, str) else one for one in models]
        self._cards, name = {card.name: card for card in cards}, cards[0].name
        self._loop, database = asyncio.new_event_loop(), Database(None, STORAGE_BYTES)
        weakref.finalize(self, self._loop.close)
        storage = PluginStorage(database, name, plugin.__name__, plugin)
        self.plugin = plugin(settings_class(plugin).model_validate(dict(settings or {})), storage)
        self._hooks = HookRunner({plugin.__name__: self.plugin})
        self._model = StandIn(name, context, self._hooks)
        self._held: dict[str, str] = {}
        self.launch = Launch(model=name, template=self._model.template)
        """As `configure_launch` left it."""
        self._run(self._hooks.run("configure_launch", launch=self.launch))
        self._run(self._hooks.run("model_started", model=self._model))

    def chat(
        self,
        messages: str | Sequence[Message],
        reply: str | Sequence[Delta] = "OK",
        *,
        scope: str = "",
        headers: Mapping[str, str] | None = None,
        **fields: Any,
    ) -> Outcome:
        """A string is one user message. A `reply` that is a string is streamed a word at a time."""
        history = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
        return self._ask(Request(body={"messages": history, **fields}, scope=scope, headers=headers or {}), reply)

    def complete(
        self,
        prompt: str,
        reply: str | Sequence[Delta] = "OK",
        *,
        scope: str = "",
        headers: Mapping[str, str] | None = None,
        **fields: Any,
    ) -> Outcome:
        body: JSON = {"prompt": prompt, **fields}
        return self._ask(Request(body=body, kind="completion", scope=scope, headers=headers or {}), reply)

    def score(self, request: Request | None = None, **option: float) -> float:
        """What `score_slot` makes of a `SlotOption` with these fields. The others are 0."""
        fields: JSON = dict.fromkeys(SlotOption.__annotations__, 0) | option
        try:
            return self._hooks.score_slot(request or Request(body={"messages": []}), SlotOption(**fields))
        except PluginError as error:
            raise error.cause from None

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return self._loop.run_until_complete(work)
        except PluginError as error:
            raise error.cause from None

    def _ask(self, request: Request, reply: str | Sequence[Delta]) -> Outcome:
        body = request.body = copy.deepcopy(request.body)
        request.model, request.max_tokens = self._model.name, body.pop("max_tokens", None)
        request.requested_model = body.pop("model", request.model)
        deltas = [Delta(token) for token in tokens_of(reply)] if isinstance(reply, str) else reply
        record = Record(id=request.id, model=request.model, scope=request.scope, started=time.time())
        record.notes = request.notes
        try:
            return self._run(self._turn(request, deltas, record))
        except RequestError as error:
            record.status, record.error = error.status, error.code or "invalid_request"
            raise
        finally:
            self._run(self._hooks.run("request_ended", record=record))

    async def _turn(self, request: Request, deltas: Sequence[Delta], record: Record) -> Outcome:
        hooks, model = self._hooks, self._model
        chosen = await hooks.first_text("choose_model", request=request, models=self._cards) or request.model
        if chosen not in self._cards:
            raise LookupError(f"The plugin chose {chosen!r}, which is not one of the harness's `models`.")
        request.model = record.model = chosen
        await hooks.run("rewrite_request", request=request, model=model)
        prompt = await model.prompt(request)
        reply = await self._generate(request, prompt, deltas)

        shared = common_length(self._held.get(request.scope, ""), prompt.text)
        self._held[request.scope] = prompt.text + (reply.raw or "")
        record.prompt_tokens = reply.prompt_tokens = len(tokens_of(prompt.text))
        record.cached_tokens = reply.cached_tokens = len(tokens_of(prompt.text[:shared]))
        record.generated_tokens, record.finish_reason = reply.generated_tokens, reply.finish_reason
        turn = Turn(request, prompt, reply)
        await hooks.run("turn_ended", turn=turn, model=model)
        prefill = await hooks.first_text("plan_prefill", turn=turn, model=model)
        return Outcome(request=request, prompt=prompt, reply=reply, record=record, prefill=prefill)

    async def _generate(self, request: Request, prompt: Prompt, deltas: Sequence[Delta]) -> Reply:
        watchers = await self._hooks.watchers(request, prompt, self._model)
        accumulator, allowed = DeltaAccumulator(chat=True), deltas[: request.max_tokens]
        reply, is_cut, stopped = accumulator.reply, len(allowed) < len(deltas), None
        for given in allowed:
            reply.generated_tokens += 1
            delta = replace(given, generated=reply.generated_tokens)
            stops = [stop for watcher in watchers if (stop := watcher(delta))]
            accumulator.add(delta)
            if stopped := stops[0].reason if stops else None:
                break
        accumulator.close()
        if reason := stopped or (request.limit_reason if is_cut else None):
            request.notes["stopped"] = reason
        reply.finish_reason = "length" if stopped or is_cut else "tool_calls" if reply.tool_calls else "stop"
        reply.raw = None if stopped else "".join(delta.reasoning + delta.content for delta in allowed)
        return reply
