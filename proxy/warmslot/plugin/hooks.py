"""The hooks, in the order in which they fire."""

from collections.abc import Mapping

import pluggy

from warmslot.plugin.model import Launch, Model, ModelCard, SlotOption
from warmslot.plugin.record import Record
from warmslot.plugin.reply import Turn, Watcher
from warmslot.plugin.request import Prompt, Request

_spec = pluggy.HookspecMarker("warmslot")


class Hooks:
    """A plugin implements those that it needs, with only the arguments that it needs.

    A hook declared `async` here may be written with `def` or `async def`. `score_slot` must be a plain `def`.
    """

    @_spec
    async def configure_launch(self, launch: Launch) -> None:
        """Before the model's servers start. Change their flags, environment or template in place."""

    @_spec
    async def model_started(self, model: Model) -> None:
        """Once the servers answer, before the first request. The place to probe the template."""

    @_spec
    async def choose_model(self, request: Request, models: Mapping[str, ModelCard]) -> str | None:
        """Asked of the plugins of the model that the client named. The first name returned answers instead."""

    @_spec
    async def rewrite_request(self, request: Request, model: Model) -> None:
        """Before the template is applied. Change the request in place, or refuse it with `RequestError`."""

    @_spec
    async def rewrite_prompt(self, request: Request, prompt: Prompt, model: Model) -> Prompt | None:
        """After the template is applied. Return another prompt, or None to keep this one.

        It also runs for turns that are only foreseen (see `Model.prompt`), so it should record nothing.
        """

    @_spec
    def score_slot(self, request: Request, option: SlotOption) -> float | None:
        """For each way to place the request. Return a cost in seconds: the option with the least sum wins.

        The scheduler adds waiting, saving, restoring and sharing a server with other requests. A turn that only adds
        to an idle slot takes it, with no other option priced, if the sum is no more than its new tokens cost.
        """

    @_spec
    async def watch_reply(self, request: Request, prompt: Prompt, model: Model) -> Watcher | None:
        """Before generation. Return a function that sees each delta, may change it, and may end the reply."""

    @_spec
    async def turn_ended(self, turn: Turn, model: Model) -> None:
        """After the client has its reply, or has left during it. The scope's next request waits for this."""

    @_spec
    async def plan_prefill(self, turn: Turn, model: Model) -> str | None:
        """In the pause after a turn. Return the text that the next prompt should start with.

        The first text returned is evaluated while the slot is idle, unless the slot holds it already.
        """

    @_spec
    async def request_ended(self, record: Record) -> None:
        """After every request that reached the model, whatever its outcome."""
