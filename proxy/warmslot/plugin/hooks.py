"""The hooks, in the order in which they fire."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping

import pluggy

from warmslot.erasure import Erasure
from warmslot.errors import RequestError
from warmslot.plugin.dialect import Dialect
from warmslot.plugin.model import Launch, Model, ModelCard, SlotOption
from warmslot.plugin.record import Record
from warmslot.plugin.remedy import Change, Remedy
from warmslot.plugin.reply import Delta, Reply, Turn, Watcher
from warmslot.plugin.request import Caller, Prompt, Request
from warmslot.plugin.routes import Call, Route

_spec = pluggy.HookspecMarker("warmslot")


class Hooks:
    """A plugin implements those that it needs, with only the arguments that it needs.

    A hook declared `async` here may be written with `def` or `async def`. The others must be plain `def`s.
    The first three and `call_ended` are server-wide: their plugin must be named at the top level.
    """

    @_spec
    def register_routes(self) -> Iterable[Route] | None:
        """At the start, and when the plugins change. Return routes to serve."""

    @_spec
    def register_dialects(self) -> Mapping[str, Callable[[], Dialect]] | None:
        """Likewise. Return paths that take a POST, each with what makes the `Dialect` of one call."""

    @_spec
    async def authenticate(self, headers: Mapping[str, str]) -> Caller | None:
        """For each call that needs a key. The first caller returned counts. After the plugins, `api_keys` is tried."""

    @_spec
    async def configure_launch(self, launch: Launch) -> None:
        """Before the model's servers start. Change their flags, environment or template in place."""

    @_spec
    async def model_started(self, model: Model) -> None:
        """Once the servers answer, before the first request. The place to probe the template."""

    @_spec
    async def read_files(self, request: Request) -> None:
        """Put text in the place of `file` parts, so that the hooks that follow see what the model will read."""

    @_spec
    async def request_started(self, request: Request) -> None:
        """For every request that names the model or is sent on to it, on any route. Refuse it with `RequestError`."""

    @_spec
    async def choose_model(self, request: Request, models: Mapping[str, ModelCard]) -> str | None:
        """Asked of the plugins of the model that the client named. The first name returned answers instead."""

    @_spec
    async def answer_request(
        self, request: Request
    ) -> str | Reply | Iterator[str | Delta] | AsyncIterator[str | Delta] | None:
        """Before the model is loaded. Return the reply, or yield it piece by piece. The first that has one answers."""

    @_spec
    async def rewrite_request(self, request: Request, model: Model) -> None:
        """Before the template is applied. Change the request in place, or refuse it with `RequestError`."""

    @_spec
    async def prepare_body(self, request: Request, model: Model) -> None:
        """Whenever a chat is about to be rendered, foreseen turns too. What is changed here, only the server sees.

        The request is a copy: give the fields of its `body` new values, and leave the old values as they are.
        """

    @_spec
    async def rewrite_prompt(self, request: Request, prompt: Prompt, model: Model) -> Prompt | None:
        """After the template is applied. Return another prompt, or None to keep this one.

        It also runs for turns that are only foreseen (see `Model.prompt`), so it should record nothing.
        """

    @_spec
    async def repair_request(self, request: Request, error: RequestError, model: Model) -> bool | None:
        """After a chat was refused with the code `invalid_prompt`, `invalid_grammar` or `invalid_prefill`.

        Change the request in place and return True to have it tried again. Return None to leave it to later plugins.
        """

    @_spec
    def prioritize(self, request: Request) -> float | None:
        """For each waiting request, whenever a slot is free. The least sum chooses first, then the earliest."""

    @_spec
    def score_slot(self, request: Request, option: SlotOption) -> float | None:
        """For each way to place the request. Return a cost in seconds: the option with the least sum wins.

        The scheduler adds waiting, saving, restoring and sharing a server with other requests.
        """

    @_spec
    async def slot_granted(self, record: Record, tokens: int) -> None:
        """When a request gets a slot on this machine, in which it should have to evaluate about `tokens`.

        It comes again for a retry, a forced answer, and each batch of embeddings. `record` has the counts so far.
        """

    @_spec
    async def watch_reply(self, request: Request, prompt: Prompt, model: Model) -> Watcher | None:
        """Before generation. Return a function that sees each delta, may change it, and may end the reply."""

    @_spec
    async def turn_ended(self, turn: Turn, model: Model) -> None:
        """Once the reply has ended and its slot is free. The conversation's next request waits for this."""

    @_spec
    async def plan_prefill(self, turn: Turn, model: Model) -> str | None:
        """After a turn. Return the text that the next prompt should start with.

        The first text returned is evaluated while the slot is idle, unless the slot holds it already.
        """

    @_spec
    async def suggest_remedy(self, change: Change, model: Model) -> Remedy | None:
        """After a chat missed because its text changed. Return settings of your own that would have kept the prefix.

        Try them first: see `Plugin.with_settings`. The first remedy returned is shown.
        """

    @_spec
    async def request_ended(self, record: Record) -> None:
        """After every request that `request_started` fired for, whatever its outcome."""

    @_spec
    async def call_ended(
        self, call: Call, record: Record, request: Request | None, reply: Reply | None, error: RequestError | None
    ) -> None:
        """Last for every HTTP call, refused or not: once for each request that was made for it, or once if none was.

        `request` is as the plugins left it, and `reply` as the client got it. Nothing waits for this.
        """

    @_spec
    async def forget(self, erasure: Erasure) -> None:
        """When a key or a person is forgotten, and at intervals with `cache.max_age`. Drop what `erasure` covers.

        Warmslot sees to `self.storage`. The model may not be loaded. If this raises, the erasure counts as unfinished.
        """

    @_spec
    async def model_stopped(self, model: Model) -> None:
        """After the model's servers have ended. `model_started` comes again if it is loaded again."""

    @_spec
    async def teardown(self) -> None:
        """Last for this instance: after a reload has replaced it and its requests have ended, or at shutdown."""
