"""Ends replies that would not end by themselves."""

from pydantic import PositiveInt

from warmslot.plugin import Delta, Model, Plugin, Request, Settings, Stop, Watcher, hook


class LoopGuardSettings(Settings):
    max_tokens: PositiveInt | None = None
    """A cap on every reply, whatever the client asks for. With none, the context is the cap."""


class LoopGuard(Plugin):
    settings: LoopGuardSettings

    @hook
    def rewrite_request(self, request: Request, model: Model) -> None:
        limits = (request.max_tokens, self.settings.max_tokens, model.context)
        request.max_tokens = min(limit for limit in limits if limit is not None)

    @hook
    def watch_reply(self, request: Request) -> Watcher:
        limit = max(request.max_tokens or 0, 1)

        def watch(delta: Delta) -> Stop | None:
            # A server that keeps to its limit is left to end the reply itself.
            return Stop("max_tokens") if delta.generated > 2 * limit + 8 else None

        return watch
