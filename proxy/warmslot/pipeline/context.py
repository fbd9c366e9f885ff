"""All that belongs to one request."""

import asyncio
import enum
import functools
import time
from collections.abc import Sequence

from warmslot.errors import RequestError
from warmslot.pipeline.conformance import Conformance
from warmslot.pipeline.generation import Emit, Generation
from warmslot.pipeline.lease import Lease
from warmslot.plugin import JSON, Record, Reply, Request, Turn
from warmslot.plugin_manager.hook_runner import HookRunner
from warmslot.plugin_manager.roster import Roster
from warmslot.prompts.conversation import Conversation


class Endpoint(enum.StrEnum):
    """llama-server's routes that take a slot."""

    CHAT = "/v1/chat/completions"
    COMPLETION = "/completion"
    INFILL = "/infill"
    EMBEDDINGS = "/v1/embeddings"
    NATIVE_EMBEDDINGS = "/embeddings"
    RERANK = "/rerank"
    DECISION = "/v1/systemone"

    @property
    def has_prompt(self) -> bool:
        """Whether the text that the model reads is known before the request is sent."""
        return self in (Endpoint.CHAT, Endpoint.COMPLETION)

    @property
    def generates(self) -> bool:
        """The others are pooling requests: each input gives a vector or a score."""
        return self.has_prompt or self is Endpoint.INFILL


class RequestContext:
    def __init__(
        self,
        request: Request,
        hooks: HookRunner,
        endpoint: Endpoint | None = None,
        emit: Emit | None = None,
        stops: Sequence[str] = (),
    ) -> None:
        self.request = request
        self.hooks = hooks
        """Those of the model that the client named."""
        self.roster = Roster()
        self.endpoint = endpoint or Endpoint[request.kind.upper()]
        self.conformance = Conformance(request, emit)
        self.stops = stops
        self.arrived = time.monotonic()
        self.record = Record(
            id=request.id,
            model=request.model,
            scope=request.scope,
            caller=request.caller.asker.name,
            started=time.time(),
            notes=request.notes,
        )
        self.digest = b""
        """Of the request before plugins rewrote it, by which one that crashes servers is known again."""
        self.may_quote = False
        """Whether the record may quote the prompt."""
        self.outcome: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        """What the client waits for."""
        self.error: RequestError | None = None
        """What the client was told instead of a reply, or that it left."""

        self.generation: Generation | None = None
        self.lease: Lease | None = None
        """Both are those of the present attempt."""
        self.reasoning: Turn | None = None
        """The first part of a reply, while `request` asks for its forced answer."""
        self.results: list[JSON] = []
        """Of a pooling request's inputs so far."""

    @functools.cached_property
    def conversation(self) -> Conversation:
        """It is first read before plugins rewrite the request, and stays as it was then."""
        return Conversation.of(self.request)

    def answer(self, reply: Reply) -> None:
        if self._end(None):
            self.outcome.set_result(reply)

    def fail(self, error: Exception) -> bool:
        """Returns whether anyone was still waiting."""
        if is_awaited := self._end(error):
            self.outcome.set_exception(error)
        return is_awaited

    def abandon(self, error: Exception | None = None) -> bool:
        """The client has left, or has been given `error`. Returns whether it had no outcome yet."""
        if is_early := self._end(error or RequestError.client_left()):
            self.outcome.cancel()
            if self.generation:
                self.generation.abandon()
        return is_early

    def count(self, generation: Generation) -> None:
        """A reply may come in several parts, of which the first has the client's prompt."""
        record = self.record
        reply = generation.turn.reply
        record.generated_tokens += reply.generated_tokens - generation.recorded_tokens
        generation.recorded_tokens = reply.generated_tokens
        record.finish_reason = reply.finish_reason
        if record.first_token_seconds is None:
            record.prompt_tokens = generation.prompt_tokens_done
            record.cached_tokens = reply.cached_tokens
            record.first_token_seconds = generation.first_token_at and generation.first_token_at - self.arrived

    def recount(self, generation: Generation) -> None:
        """Once the slot is idle. If the client left during the prefill, the server has finished its batch since."""
        if self.record.first_token_seconds is None:
            self.record.prompt_tokens = generation.prompt_tokens_done

    def _end(self, error: Exception | None) -> bool:
        if self.outcome.done():
            return False
        if error:
            self.error = error if isinstance(error, RequestError) else RequestError.unexpected()
            self.record.note_error(self.error)
        self.record.total_seconds = time.monotonic() - self.arrived
        return True
