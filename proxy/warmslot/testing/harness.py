"""Taking plugins through whole calls, on Warmslot's own engine."""

import contextvars
from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from warmslot.pipeline.context import RequestContext
from warmslot.plugin import JSON, Caller, Launch, Message, ModelCard, Plugin, Prompt, Request, SlotOption
from warmslot.plugin_manager.trace import HookCall, Trace, tracing
from warmslot.testing.host import StandInHost
from warmslot.testing.loop import OwnLoop
from warmslot.testing.replies import Answer, Script
from warmslot.testing.results import Outcome, Response
from warmslot.testing.service import running
from warmslot.testing.setup import Entry, chosen_from, resolved
from warmslot.testing.template import CHATML

P = TypeVar("P", bound=Plugin)
T = TypeVar("T")


class Harness(Generic[P]):
    """Warmslot with its built-in plugins and all its routes, on stand-in models that say what the test tells them to.

    Whatever a plugin raises reaches the test. The hooks run on an event loop of the harness's own, so its methods are
    plain calls, in an `async def` test too.
    """

    def __init__(
        self,
        plugin: type[P] | Sequence[Entry],
        settings: Mapping[str, Any] | None = None,
        *,
        context: int = 4096,
        models: Sequence[str | ModelCard] = ("chat",),
        template: str | Path = CHATML,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        """`plugin` may be a list, of classes or of classes with their settings, in the order in which they run.

        They belong to the first of the `models`, and may choose among them all. `template` is Jinja source, or its
        file. `config` holds any other keys of `warmslot.yaml`.
        """
        chosen = chosen_from(plugin if isinstance(plugin, Sequence) else [plugin], settings)
        source = template.read_text("utf-8-sig") if isinstance(template, Path) else template
        if "{" not in source:
            raise ValueError(f"`template` is Jinja source or a `Path`, and {source[:100]!r} is neither.")
        self._script = Script()
        self._trace = Trace()
        variables = contextvars.copy_context()
        variables.run(tracing.set, self._trace)
        self._loop = OwnLoop(self, variables)

        folder = self._loop.folder
        host = StandInHost(folder, source, self._script)
        cards = [ModelCard(name=one) if isinstance(one, str) else one for one in models]
        entries = {card.name: host.add(replace(card, context=card.context or context)) for card in cards}
        setup = resolved(config or {}, entries, chosen)
        self._running = self._run(self._loop.held.enter_async_context(running(setup, host, folder / "api.sock")))

        self._model = self._running.engine.deployments[cards[0].name]
        self.plugins = [self._model.spec.plugins.instances[one.name] for one in chosen]
        launches = (call.arguments["launch"] for call in self._calls_of("configure_launch"))
        self.launch: Launch = next(launches, Launch(model=cards[0].name, template=source))
        """As `configure_launch` left it."""

    @property
    def plugin(self) -> P:
        return cast("P", self.plugins[0])

    @property
    def sent(self) -> list[JSON]:
        """Every body that the models have got: to answer, embed, render or tokenize."""
        return self._script.sent

    def chat(
        self,
        messages: str | Sequence[Message],
        reply: Answer = "OK",
        *,
        scope: str = "",
        headers: Mapping[str, str] | None = None,
        **fields: Any,
    ) -> Outcome:
        """A string is one user message. A refusal is raised, as a `RequestError`."""
        history = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
        return self._ask("/v1/chat/completions", {"messages": history, **fields}, reply, scope, headers)

    def complete(
        self,
        prompt: str,
        reply: Answer = "OK",
        *,
        scope: str = "",
        headers: Mapping[str, str] | None = None,
        **fields: Any,
    ) -> Outcome:
        return self._ask("/completion", {"prompt": prompt, **fields}, reply, scope, headers)

    def post(self, path: str, body: Any, reply: Answer = "OK", *, headers: Mapping[str, str] | None = None) -> Response:
        """Call any route, in any API, as a client would. A `body` of bytes is sent as it is."""
        self._script.answer = reply
        content = {"data": body} if isinstance(body, bytes) else {"json": body}
        return self._run(self._call("POST", path, headers=headers, **content))

    def get(self, path: str, *, headers: Mapping[str, str] | None = None) -> Response:
        return self._run(self._call("GET", path, headers=headers))

    def score(self, request: Request | None = None, **option: float) -> float:
        """What `score_slot` makes of a `SlotOption` with these fields. The others are 0."""
        fields: JSON = dict.fromkeys(SlotOption.__annotations__, 0) | option
        hooks = self._model.hooks.only(self.plugins.__contains__)

        async def score() -> float:
            return hooks.score_slot(request or Request(body={"messages": []}), SlotOption(**fields))

        return self._run(score())

    def close(self) -> None:
        """Shut down as Warmslot does, which calls `model_stopped` and `teardown`."""
        engine = self._running.engine
        if engine.ready:
            self._run(engine.stop())
        if engine.resources.paths.state:
            self._loop.close()  # Another harness may want the folder. Storage in memory can still be read.

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        self._trace.calls.clear()
        try:
            return self._loop.run(work)
        finally:
            self._trace.raise_first_failure()

    def _ask(self, path: str, body: JSON, reply: Answer, scope: str, headers: Mapping[str, str] | None) -> Outcome:
        with self._running.open_to(Caller(scope=scope)):
            response = self.post(path, body, reply, headers=headers)
        seen = self._running.engine.seen
        if not seen:
            raise response.refusal()
        return self._outcome(*seen.pop(0))

    async def _call(self, method: str, path: str, **options: Any) -> Response:
        engine = self._running.engine
        engine.seen.clear()
        async with self._running.client.request(method, path, **options) as response:
            text = await response.text(errors="replace")
        await engine.until_idle()
        outcomes = [self._outcome(ctx, request) for ctx, request in engine.seen if ctx.record.status == 200]
        return Response(status=response.status, headers=response.headers, text=text, outcomes=outcomes)

    def _outcome(self, ctx: RequestContext, request: Request) -> Outcome:
        """Raises what ended the request, if it was not answered."""
        reply = ctx.outcome.result()
        turn = ctx.reasoning or (ctx.generation.turn if ctx.generation else None)
        plans = (
            call.result for call in self._calls_of("plan_prefill") if call.arguments["turn"].request is ctx.request
        )
        prompt = turn.prompt if turn else Prompt("")
        prefill = next(filter(None, plans), None)
        return Outcome(request=request, prompt=prompt, reply=reply, record=ctx.record, prefill=prefill)

    def _calls_of(self, hook: str) -> list[HookCall]:
        return [call for call in self._trace.calls if call.hook == hook and call.plugin in self.plugins]
