"""Streaming one reply from a slot."""

import asyncio
import contextlib
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, TypeAlias

from warmslot.errors import RequestError
from warmslot.llamacpp.client import Client, Headers
from warmslot.llamacpp.errors import ServerLostError, UnparsableReplyError
from warmslot.llamacpp.views import Progress
from warmslot.pipeline.accumulator import DeltaAccumulator
from warmslot.plugin import JSON, Delta, Reply, Request, Stop, Watcher

Emit: TypeAlias = Callable[[Delta], None]

CONTROL = "/v1/chat/completions/control"
UNPARSABLE = Stop("unparsable")
_MARKER = re.compile(r"<\|[^|<>\s]{1,40}\|>")


class _Reachable(Protocol):
    @property
    def client(self) -> Client: ...


class Seat(Protocol):
    """Where a generation runs. `Lease` says what each part is for."""

    @property
    def server(self) -> _Reachable: ...
    @property
    def fields(self) -> JSON: ...
    @property
    def should_share(self) -> bool: ...
    async def share(self) -> None: ...
    def accepted(self) -> None: ...
    def prefilling(self, progress: Progress) -> None: ...
    def generating(self, generated: int) -> None: ...
    def ending(self) -> None: ...


class Generation:
    """The server is always asked for a stream: only then does it notice at once that a client has left."""

    def __init__(
        self, request: Request, body: JSON, watchers: Sequence[Watcher], emit: Emit | None, path: str | None = None
    ) -> None:
        self._path = path or ("/v1/chat/completions" if request.kind == "chat" else "/completion")
        self.accumulator = DeltaAccumulator(chat=request.kind == "chat")
        self.sent_something = False
        self.first_token_at: float | None = None
        self._request = request
        self._body = body
        self._watchers = watchers
        self._emit = emit
        self.accepted = False
        """Whether the server has put the request in a slot."""
        self.progress: Progress | None = None
        self._paused_progress: Progress | None = None
        self._control: Callable[[str], Awaitable[JSON]] | None = None
        self.stop: Stop | None = None
        self._failure: RequestError | None = None
        self._counted_at_pulse = -1
        self._abandoned = False
        self._interruption: asyncio.Timeout | None = None

    def abandon(self) -> None:
        """The client has left. A request that has no slot yet is closed when it gets one.

        Closed sooner, it would still reach a slot later, after the slot had been seen idle.
        """
        self._abandoned = True
        if self.accepted:
            self._interrupt()

    def pulse(self) -> bool:
        """Called a few times a second. Returns whether the prompt is done and no token has shown since."""
        generated = self.accumulator.reply.generated_tokens
        if not (self.accepted and self._interruption) or (self.progress and not self.progress.is_done):
            return False
        silent, self._counted_at_pulse = generated == self._counted_at_pulse, generated
        if silent:
            self._show_watchers(generated)
        return silent

    def catch_up(self, generated: int) -> bool:
        """Take the server's own count, and return whether it is news."""
        reply = self.accumulator.reply
        if generated <= reply.generated_tokens or not self._interruption or self.accumulator.finished:
            return False
        self._counted_at_pulse = reply.generated_tokens = generated
        self._show_watchers(generated)
        return True

    async def control(self, action: str) -> JSON | None:
        """Steer the running reply. None if there is none."""
        return await self._control(action) if self._control and self._interruption else None

    def recover(self, raw: str, tokens: int) -> None:
        """Pass on the text of an unparsable reply that the server's parser kept back."""
        reply, sent = self.accumulator.reply, 0
        reply.generated_tokens = max(reply.generated_tokens, tokens)
        for text in (reply.reasoning.strip(), reply.content.rstrip()):
            if (found := raw.find(text, sent)) < 0 or reply.tool_calls:
                return
            sent = found + len(text)
        # What stands between markers is a header, and templates refuse a history whose content has markers.
        if rest := next((piece for piece in reversed(_MARKER.split(raw[sent:])) if piece.strip()), None):
            self._deliver(Delta(rest, generated=reply.generated_tokens))
            self.accumulator.close()

    async def run(self, seat: Seat, headers: Headers = None) -> Reply:
        try:
            if not self._abandoned and await self._stream(seat, headers, may_pause=True):
                self._paused_progress, self.progress, self.accepted = self.progress, None, False
                await seat.share()
                if not self._abandoned:
                    await self._stream(seat, headers, may_pause=False)
        except UnparsableReplyError:
            self.stop = UNPARSABLE
        finally:
            self._interruption = None
            seat.ending()
            self._account()
        if self._failure:
            raise self._failure
        if not (self.accumulator.finished or self.stop or self._abandoned):
            raise ServerLostError("its reply broke off")
        return self.accumulator.reply

    async def _stream(self, seat: Seat, headers: Headers, *, may_pause: bool) -> bool:
        """Returns whether it paused after the prompt, to let others have a copy."""
        read, is_paused = self.accumulator.read, False

        def listener(event: JSON) -> bool:
            nonlocal is_paused
            if not self.accepted:
                self._accept(seat, event.get("id"), headers)
            if shown := event.pop("prompt_progress", None):
                self._note_progress(seat, shown)
                self.accumulator.hold_echo(event)
                is_paused = may_pause and bool(self.progress and self.progress.is_done) and seat.should_share
            elif delta := read(event):
                seat.generating(delta.generated)
                self._deliver(delta)
            return is_paused or self._abandoned or self.stop is not None

        body = {**self._upstream_body(), "stream": True, **seat.fields}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as self._interruption:
                await seat.server.client.stream(self._path, body, listener, headers)
        return is_paused

    def _upstream_body(self) -> JSON:
        request = self._request
        body = dict(self._body)
        if request.max_tokens is not None:
            body["n_predict"] = request.max_tokens
        if request.kind == "chat":
            body["stream_options"] = {"include_usage": True}
            # The server refuses `logprobs` in a stream with tools, but not its own name for them.
            if body.pop("logprobs", None):
                wanted = body.pop("top_logprobs", None)
                body["n_probs"] = 20 if wanted is None else max(wanted, 1)
            # Its whole replies start with the assistant prefill, and its streams do so only when asked.
            if not self._emit and request.messages[-1]["role"] == "assistant":
                body.setdefault("echo", True)
        return body

    def _accept(self, seat: Seat, upstream_id: str | None, headers: Headers) -> None:
        self.accepted = True
        seat.accepted()
        target = {"id": upstream_id, "model": seat.fields.get("model")}
        self._control = lambda action: seat.server.client.post(CONTROL, {**target, "action": action}, headers)
        if self._emit and not self._paused_progress and not self._body.get("return_progress"):
            self._emit(Delta())

    def _note_progress(self, seat: Seat, shown: JSON) -> None:
        if progress := Progress.of(shown):
            self.progress = progress
            seat.prefilling(progress)
            if self._emit and not self._paused_progress and self._body.get("return_progress"):
                self._emit(Delta(extra={"prompt_progress": shown}))

    def _deliver(self, delta: Delta) -> None:
        self.first_token_at = self.first_token_at or time.monotonic()
        self._watch(delta)
        self._pass_on(delta)

    def _pass_on(self, delta: Delta) -> None:
        self.accumulator.add(delta)
        if self._emit:
            self.sent_something = True
            self._emit(delta)

    def _show_watchers(self, generated: int) -> None:
        # What they make of an empty delta is not sent.
        try:
            if generated:
                self._watch(Delta(generated=generated))
        except RequestError as error:
            self._failure = error
        if self.stop or self._failure:
            self._interrupt()

    def _watch(self, delta: Delta) -> None:
        for watcher in self._watchers:
            if stop := watcher(delta):
                self.stop = self.stop or stop

    def _interrupt(self) -> None:
        with contextlib.suppress(RuntimeError):  # The stream has ended already.
            if self._interruption:
                self._interruption.reschedule(0)

    def _account(self) -> None:
        """Supply the counts that a stream lacks when it is cut, or was sent twice."""
        request, reply = self._request, self.accumulator.reply
        if self.stop:
            reply.finish_reason = "length"
            request.notes["stopped"] = self.stop.reason
        elif request.limit_reason and reply.finish_reason == "length":
            at_limit = reply.generated_tokens >= (request.max_tokens or 0)
            request.notes["stopped"] = request.limit_reason if at_limit else "context"
        if reply.finish_reason == "length" and (mark := self.accumulator.mark_of_cut_call()):
            self._pass_on(mark)
        self.accumulator.close()
        if verbose := reply.extra.get("__verbose"):
            verbose["model"] = request.model
        progress = self._paused_progress or self.progress
        if not progress or (self.accumulator.finished and not self._paused_progress):
            return
        reply.prompt_tokens, reply.cached_tokens = progress.total, progress.cached
        decoding = time.monotonic() - self.first_token_at if self.first_token_at else 0.0
        timings = reply.extra.setdefault("timings", {})
        milliseconds = progress.milliseconds + timings.get("prompt_ms", 0)
        timings["cache_n"] = reply.cached_tokens
        timings |= _timing("prompt", reply.prompt_tokens - reply.cached_tokens, milliseconds)
        if not self.accumulator.finished:
            timings |= _timing("predicted", reply.generated_tokens, 1000 * decoding)


def explained(error: RequestError) -> RequestError:
    if error.code == "exceed_context_size_error":
        return RequestError.context_overflow(error.details["n_prompt_tokens"], error.details["n_ctx"])
    return error


def _timing(name: str, tokens: int, milliseconds: float) -> JSON:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": milliseconds,
        f"{name}_per_token_ms": milliseconds / tokens if tokens else 0.0,
        f"{name}_per_second": 1000 * tokens / milliseconds if milliseconds else 0.0,
    }
