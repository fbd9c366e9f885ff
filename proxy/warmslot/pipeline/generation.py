"""Streaming one reply from a server."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from warmslot.errors import RequestError
from warmslot.llamacpp.errors import ServerLostError, UnparsableReplyError, UpstreamError
from warmslot.llamacpp.views import Progress, timing
from warmslot.pipeline import logprobs, unparsable
from warmslot.pipeline.accumulator import DeltaAccumulator
from warmslot.pipeline.lease import Lease
from warmslot.pipeline.stops import StopFinder
from warmslot.pipeline.transcript import Transcript
from warmslot.pipeline.watchers import Watchers
from warmslot.plugin import JSON, Delta, Prompt, Reply, Request, Stop, Turn
from warmslot.plugin_manager.blame import GuardedWatcher
from warmslot.tasks import Interrupter

Emit: TypeAlias = Callable[[Delta], None]

CONTROL = "/v1/chat/completions/control"


class Generation:
    """The server is always asked for a stream: only then does it notice at once that a client has left."""

    _lease: Lease

    def __init__(
        self,
        request: Request,
        own: Prompt,
        prompt: Prompt,
        body: JSON,
        watchers: Sequence[GuardedWatcher],
        stops: Sequence[str],
        emit: Emit | None,
    ) -> None:
        """`body` makes the server evaluate `prompt`, in place of the template's `own`."""
        self.accumulator = DeltaAccumulator(chat=request.kind == "chat", timings=bool(body.get("timings_per_token")))
        self.turn = Turn(request, prompt, self.accumulator.reply)
        self.own = own
        self.body = body
        self.accepted = False
        """Whether the server has put the request in a slot."""
        self.is_turn = False
        """Whether it was accepted, and the server did not fail it. A client may have left, or a plugin refused."""
        self.sent_something = False
        self.first_token_at: float | None = None
        self.progress: Progress | None = None
        self.watchers = Watchers(watchers, request.rewrites)
        self.transcript = Transcript()
        self.is_paused = False
        """Whether `run` is to be called again, with another lease."""
        self.recorded_tokens = 0
        self._named_stops = stops
        # The server would look for a chat's stop strings in its reasoning and its calls too.
        self._asked_stops = [*stops, *(body.get("stop") or ())] if request.kind == "chat" else stops
        # A worker that is a Warmslot is not given `raw_stops`, as it would not say that it had met one.
        self._finder = StopFinder([*self._asked_stops, *(request.raw_stops if request.kind == "chat" else ())])
        self._emit = emit
        self._verbose: JSON = {}
        self._written: str | None = None
        self._upstream_id: str | None = None
        self._stream = Interrupter()
        self._counted_at_pulse = -1
        self._abandoned = False

    async def run(self, lease: Lease, path: str) -> None:
        self._lease = lease
        self.is_paused = False
        self.is_turn = self.accepted
        try:
            async with self._stream.scope():
                await lease.stream(path, self._upstream_body(), self._read)
            if lease.is_paused:
                self._pause()
                return
            if not (self.accumulator.finished or self._is_cut):
                raise ServerLostError("its reply broke off")
            self._finish()
        except UnparsableReplyError:
            if not self._has_begun:
                self.is_turn = False
                raise unparsable.failure_before_reply(self.turn.request) from None
            await self._recover_unparsed()
            self.watchers.stop = Stop("unparsable")
            self._finish()
        except (ServerLostError, UpstreamError):
            self.is_turn = False
            raise
        finally:
            self._close()
        if self._verbose and self.body.get("verbose"):
            self.turn.reply.extra["__verbose"] = await self._whole_verbose()
        self.watchers.close(self.turn.reply)
        if self.watchers.withheld:
            self.turn.request.notes["withheld"] = sorted(self.watchers.withheld)

    def take(self, delta: Delta) -> bool:
        """Add a token to the reply. Returns whether that ends it."""
        self.turn.reply.generated_tokens = delta.generated
        self.first_token_at = self.first_token_at or time.monotonic()
        self._lease.generating(delta.generated)
        content = self._finder.feed(delta.content, is_last=bool(delta.tool_calls))
        delta = replace(delta, content=content, tool_calls=() if self._finder.found else delta.tool_calls)
        self._written = None
        self.accumulator.note_pieces(delta)
        # An empty delta's text may still come: the server too holds back what could start a stop string.
        self.watchers.show(delta, is_partial=delta.is_empty or bool(self._finder.held))
        if self.stop:
            self._finder.held = ""  # It comes after the place where a watcher ended the reply.
        self._pass_on(delta)
        return self._is_cut

    def abandon(self) -> None:
        """The client has left. A stream that can't be interrupted now ends at its next event."""
        self._abandoned = True
        if self._stream and self._lease.is_interruptible:
            self._stream.interrupt()

    def pulse(self) -> bool:
        """Called a few times a second. Returns whether the prefill is done and no token has shown since."""
        generated = self.turn.reply.generated_tokens
        if not (self.accepted and self._stream) or (self.progress and not self.progress.is_done):
            return False
        silent = generated == self._counted_at_pulse
        self._counted_at_pulse = generated
        if silent and generated:
            self._show_silence(generated)
        return silent

    def catch_up(self, generated: int, written: str | None) -> bool:
        """Take the server's own count and text, and return whether they are news."""
        reply = self.turn.reply
        if generated <= reply.generated_tokens or not self._stream or self.accumulator.finished:
            return False
        self._counted_at_pulse = reply.generated_tokens = generated
        self._lease.generating(generated)
        self._show_silence(generated, None if written is None else self._unparsed(written))
        return True

    def note_evaluated(self, tokens: int) -> None:
        """The slot is idle, and holds this many tokens."""
        if self.progress and not self.progress.is_done:
            self.progress = replace(self.progress, processed=max(tokens, self.progress.processed))

    async def control(self, action: str) -> JSON | None:
        """Steer the running reply. None if there is none."""
        body = {"id": self._upstream_id, "action": action}
        return await self._lease.post(CONTROL, body) if self.accepted and self._stream else None

    @property
    def reply(self) -> Reply:
        """The client's. That of `turn` is the one to remember."""
        return self.watchers.as_sent(self.turn.reply)

    @property
    def met_stop_string(self) -> bool:
        return bool(self._finder.found)

    @property
    def stop(self) -> Stop | None:
        return self.watchers.stop

    @property
    def is_rewritten(self) -> bool:
        return self.watchers.is_rewritten and not self.watchers.is_undone

    @property
    def prompt_tokens_done(self) -> int:
        """Those that were reused or evaluated: fewer than the prompt has, if the prefill was left."""
        total = self.turn.reply.prompt_tokens
        if not self.progress or self.first_token_at or self.accumulator.finished:
            return total
        return min(max(self.progress.processed, self.progress.cached), total)

    @property
    def _has_begun(self) -> bool:
        """Whether the model has written a token. Until then, the slot may still show the reply before this one."""
        return bool(self.first_token_at or (self.progress and self.progress.is_done))

    @property
    def _is_cut(self) -> bool:
        return bool(self._abandoned or self.stop or self._finder.found)

    def _pause(self) -> None:
        self.is_paused = True
        self.is_turn = False  # Until a slot has it again.
        self._written = None

    def _upstream_body(self) -> JSON:
        request = self.turn.request
        body = {**self.body, "stream": True}
        if request.max_tokens is not None:
            body["n_predict"] = request.max_tokens
        if request.kind == "chat":
            # A stream that is cut lacks its last event, so each event must have the count.
            body |= {"stream_options": {"include_usage": True}, "timings_per_token": True}
            body["stop"] = request.raw_stops
            if request.raw_stops:
                body["verbose"] = True  # Only there does the server say that it met one.
            logprobs.ask_by_native_name(body)
            # The server's whole replies start with the assistant prefill, and its streams do so only when asked.
            if not self._emit and request.messages[-1]["role"] == "assistant":
                body.setdefault("echo", True)
        return body

    def _read(self, event: JSON) -> bool:
        shows_progress = self.body.get("return_progress")
        self._upstream_id = event.get("id", self._upstream_id)
        self._verbose = event.pop("__verbose", self._verbose)
        if self._emit and not self.accepted and not shows_progress:
            self._emit(Delta())
        self.accepted = self.is_turn = True
        if shown := event.pop("prompt_progress", None):
            self._finder.exempt += self.accumulator.hold_echo(event)
            self.progress = Progress.of(shown)
            if self._emit and self.progress and shows_progress:
                self._emit(Delta(extra={"prompt_progress": shown}))
        elif delta := self.accumulator.read(event):
            if delta.logprobs:
                logprobs.drop_unasked_alternatives(delta.logprobs, self.body)
            self.take(delta)
        return self._is_cut

    def _pass_on(self, delta: Delta) -> None:
        self.accumulator.add(delta)
        if self._emit:
            self.sent_something = True
            self._emit(delta)

    def _unparsed(self, written: str) -> str | None:
        """What has been written since the last delta, if the slot's text is known to be this reply's."""
        written = written.rstrip("\ufffd")  # The rest of that character is still to come.
        before = self._written
        self._written = written
        if before is not None:
            return written.removeprefix(before)
        shown = "".join(self.accumulator.pieces)
        return written.removeprefix(shown) if shown and written.startswith(shown) else None

    def _show_silence(self, generated: int, unparsed: str | None = None) -> None:
        """This runs in the monitor's task."""
        try:
            self.watchers.show_silence(Delta(generated=generated, unparsed=unparsed))
        except RequestError as error:
            refusal = error
            self._stream.interrupt(lambda: refusal)
        else:
            if self.stop:
                self._stream.interrupt()

    async def _recover_unparsed(self) -> None:
        reply = self.accumulator.close()
        raw, tokens = await self._lease.raw_reply() or ("", 0)
        reply.generated_tokens = max(reply.generated_tokens, tokens)
        parsed = replace(reply, content=reply.content + self._finder.held)
        if rest := unparsable.kept_back(raw, parsed):
            self.take(Delta(rest, generated=reply.generated_tokens))

    async def _whole_verbose(self) -> JSON:
        """In a stream, the server leaves the raw reply out."""
        verbose = self._verbose | {"model": self.turn.request.model}
        if found := await self._lease.raw_reply():
            verbose["content"] = found[0]
            with contextlib.suppress(RequestError):
                if self.body.get("return_tokens"):
                    verbose |= await self._lease.post("/tokenize", {"content": found[0]})
        return verbose

    def _explain_end(self) -> None:
        """Whatever ended the reply that the client did not ask for is reported."""
        request = self.turn.request
        reply = self.turn.reply
        if self._finder.found:
            reply.finish_reason = "stop"
            self.watchers.stop = None
            if self._finder.found not in self._asked_stops:
                request.notes["stopped"] = "added_stop"
        elif self.stop:
            reply.finish_reason = "length"
            request.notes["stopped"] = self.stop.reason
        elif self._verbose.get("stopping_word") in request.raw_stops:
            request.notes["stopped"] = "added_stop"
        elif request.limit_reason and reply.finish_reason == "length":
            at_limit = reply.generated_tokens >= (request.max_tokens or 0)
            request.notes.setdefault("stopped", request.limit_reason if at_limit else "context")

    def _finish(self) -> None:
        """Send the reply's last delta."""
        self._explain_end()
        reply = self.turn.reply
        if not reply.finish_reason:
            return  # The client has left.
        last = Delta(self._finder.held, generated=reply.generated_tokens, finish_reason=reply.finish_reason)
        self.accumulator.note_pieces(last)
        self.watchers.show(last, is_partial=False)
        if self.stop:
            self.turn.request.notes.setdefault("stopped", self.stop.reason)
        reply.finish_reason = last.finish_reason
        if self._finder.found in self._named_stops and reply.finish_reason == "stop":
            reply.extra["stopping_word"] = self._finder.found
        if not last.is_empty or last.logprobs or last.extra:
            self._pass_on(last)
        if reply.finish_reason == "length" and (mark := self.accumulator.mark_of_cut_call()):
            self._pass_on(mark)

    def _close(self) -> None:
        reply = self.turn.reply
        self.watchers.undo(self.accumulator.close())
        progress = self.progress
        if progress and not self.accumulator.finished:
            # A stream that is cut lacks its last event, which has the counts.
            reply.prompt_tokens = progress.total
            reply.cached_tokens = progress.cached
            decoding = time.monotonic() - self.first_token_at if self.first_token_at else 0.0
            reply.extra["timings"] = progress.timings() | timing("predicted", reply.generated_tokens, 1000 * decoding)
