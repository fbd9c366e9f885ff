"""Taking plugins through whole requests, on the real pipeline."""

import asyncio
import copy
import weakref
from collections.abc import Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

from warmslot.pipeline import run as pipeline
from warmslot.pipeline.context import RequestContext
from warmslot.plugin import JSON, Delta, Launch, Message, ModelCard, Plugin, Prompt, Record, Reply, Request, SlotOption
from warmslot.plugin_manager.database import Database, PluginStorage
from warmslot.plugin_manager.discovery import check_plugin, settings_class
from warmslot.plugin_manager.hook_runner import HookRunner, PluginError
from warmslot.testing.backend import Script, StandInBackend, tokens_of
from warmslot.validation.options import take_options

P = TypeVar("P", bound=Plugin)
T = TypeVar("T")

STORAGE_BYTES = 64 * 1024**2


@dataclass(frozen=True, kw_only=True)
class Outcome:
    request: Request
    """As the plugins left it. `request.model` is the model that they chose."""

    prompt: Prompt
    reply: Reply
    record: Record

    prefill: str | None
    """What a plugin asked to have evaluated before the next turn."""


class Harness(Generic[P]):
    """Runs requests as Warmslot would, on a stand-in model that says what the test tells it to.

    Whatever a plugin raises, `RequestError` included, reaches the test. The hooks run on an event loop of the
    harness's own, so its methods are plain calls, in an `async def` test too.
    """

    def __init__(
        self,
        plugin: type[P] | Sequence[type[Plugin] | tuple[type[Plugin], Mapping[str, Any]]],
        settings: Mapping[str, Any] | None = None,
        *,
        context: int = 4096,
        models: Sequence[str | ModelCard] = ("chat",),
    ) -> None:
        """`plugin` may be a list, of classes or of classes with their settings, in the order in which they run.

        They belong to the first of the `models`, and may choose among them all.
        """
        cards = [ModelCard(name=one, context=context) if isinstance(one, str) else one for one in models]
        self._cards = {card.name: card for card in cards}
        name = cards[0].name
        self._loop = asyncio.new_event_loop()
        database = Database(None, STORAGE_BYTES)
        weakref.finalize(self, self._loop.close)
        instances: dict[str, Plugin] = {}
        entries = plugin if isinstance(plugin, Sequence) else [plugin]
        for entry in entries:
            kind, own = entry if isinstance(entry, tuple) else (entry, None if instances else settings)
            check_plugin(kind)
            label = kind.__name__ if kind.__name__ not in instances else f"{kind.__name__}{len(instances)}"
            storage = PluginStorage(database, name, label, kind)
            instances[label] = kind(settings_class(kind).model_validate(dict(own or {})), storage)
        self.plugins = list(instances.values())
        self.plugin = cast("P", self.plugins[0])
        self._hooks = HookRunner(instances, strict=True)
        self._backend = StandInBackend(name, context, self._hooks)
        self.launch = Launch(model=name, template=self._backend.model.template)
        """As `configure_launch` left it."""
        self._run(self._hooks.run("configure_launch", launch=self.launch))
        self._run(self._hooks.run("model_started", model=self._backend.model))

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

    def close(self) -> None:
        """Call `model_stopped` and `teardown`."""
        self._run(self._hooks.run("model_stopped", model=self._backend.model))
        self._run(self._hooks.run("teardown"))

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            if not _has_running_loop():
                return self._loop.run_until_complete(work)
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(self._loop.run_until_complete, work).result()
        except PluginError as error:
            raise error.cause from None

    def _ask(self, request: Request, reply: str | Sequence[Delta]) -> Outcome:
        request.body = copy.deepcopy(request.body)
        request.model = self._backend.model.name
        request.requested_model = request.body.pop("model", request.model)
        request.vision = self._cards[request.model].vision
        take_options(request)
        deltas = [Delta(token) for token in tokens_of(reply)] if isinstance(reply, str) else reply
        return self._run(self._answer(request, Script(deltas)))

    async def _answer(self, request: Request, script: Script) -> Outcome:
        ctx = RequestContext(request, self._hooks)
        self._backend.scripts = {ctx: script}
        late: list[Exception] = []
        async with pipeline.recorded(ctx, lambda record: None):
            try:
                await ctx.roster.start(ctx.hooks, request)
                await pipeline.choose_model(ctx, self._cards)
                await pipeline.run(ctx, self._backend)
            except Exception as error:
                late.append(error)  # It may come after the reply, when no client would be told.
                raise
        reply = await ctx.outcome
        if late:
            raise late[0]
        return Outcome(
            request=request, prompt=script.turn.prompt, reply=reply, record=ctx.record, prefill=script.prefill
        )


def _has_running_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False
