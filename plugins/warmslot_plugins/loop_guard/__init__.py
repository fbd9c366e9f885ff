"""Ends replies that would not end by themselves."""

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from warmslot.plugin import (
    Launch,
    Model,
    Plugin,
    Prompt,
    Request,
    RequestError,
    Settings,
    Watcher,
    hook,
    text_of,
)
from warmslot_plugins.loop_guard.markers import turn_marker
from warmslot_plugins.loop_guard.watcher import LimitWatcher, LoopWatcher

_ENCODER_FLAGS = frozenset({"--embedding", "--embeddings", "--rerank", "--reranking"})


class LoopGuardSettings(Settings):
    max_tokens: PositiveInt | None = None
    """A cap on every reply, whatever the client asks for. With none, the context is the cap."""

    max_seconds: PositiveFloat | None = None
    """A cap on the time from a reply's first token to its last."""

    max_context_shifts: NonNegativeInt = 0
    """How often a reply may discard half of the context and go on. Its slot then keeps no prefix."""

    detect_loops: bool = True
    """Cut a reply that loops, in its content, reasoning or calls."""

    turn_markers: bool = True
    """Stop a chat reply that writes the user's turn, if the template ends turns with plain text."""


class LoopGuard(Plugin):
    settings: LoopGuardSettings

    def setup(self) -> None:
        self._may_chat = True

    @hook
    def configure_launch(self, launch: Launch) -> None:
        self._may_chat = launch.template is not None or _ENCODER_FLAGS.isdisjoint(launch.args)
        if self.settings.max_context_shifts:
            launch.args.append("--context-shift")

    @hook
    async def model_started(self, model: Model) -> None:
        self._marker = await turn_marker(model) if self._may_chat else None

    @hook
    def rewrite_request(self, request: Request, model: Model) -> None:
        settings = self.settings
        request.limit(model.context * (1 + settings.max_context_shifts), "context")
        if settings.max_tokens:
            request.limit(settings.max_tokens, "max_tokens")
        if settings.max_seconds:
            request.body.setdefault("t_max_predict_ms", round(1000 * (settings.max_seconds + 1)))
        marker = self._marker if settings.turn_markers and request.kind == "chat" else None
        # Someone who writes about the marker may be answered with it.
        if marker and not any(marker in text_of(message) for message in request.messages):
            request.raw_stops += (marker,)

    @hook
    async def rewrite_prompt(self, request: Request, prompt: Prompt, model: Model) -> None:
        if self.settings.max_context_shifts:
            self._cap_shifts(request, await model.count_tokens(request, prompt), model.context)

    @hook
    def watch_reply(self, request: Request) -> Watcher:
        limits = LimitWatcher(request.max_tokens, self.settings.max_seconds)
        return LoopWatcher(limits) if self.settings.detect_loops else limits

    def _cap_shifts(self, request: Request, prompt_tokens: int, context: int) -> None:
        """The server does not count its shifts, but each makes room for a known number of tokens."""
        body = request.body
        keep = body.get("n_keep", 0)
        body["n_keep"] = min(prompt_tokens if keep < 0 else keep, context // 2)
        most = (context - body["n_keep"]) // 2
        if body.get("n_discard", 0) > most:
            raise RequestError(f"`n_discard` must be at most {most}.", code="invalid_value", param="n_discard")
        body["n_discard"] = max(body.get("n_discard", 0), 0) or most
        room = context - prompt_tokens + self.settings.max_context_shifts * body["n_discard"]
        request.limit(max(room - 1, 1), "max_context_shifts")
