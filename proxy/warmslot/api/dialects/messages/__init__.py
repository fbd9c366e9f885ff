"""Anthropic's Messages API."""

from collections.abc import Sequence

from warmslot.api.dialects import unserved
from warmslot.api.dialects.blocks import Block, BlockDialect, arguments_object, named_event
from warmslot.api.dialects.messages.history import History
from warmslot.api.dialects.messages.options import offer_of, translate_options
from warmslot.api.dialects.messages.request import MessagesRequest
from warmslot.api.dialects.translation import ONE_CHOICE
from warmslot.errors import RequestError
from warmslot.plugin import JSON, Delta, Reply, Request

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_DELTAS = {"reasoning": ("thinking_delta", "thinking"), "text": ("text_delta", "text")}
# Some clients drop a thinking block whose signature is empty. It is not checked when it comes back.
_SIGNATURE = "dW5zaWduZWQ="


def anthropic_error(error: RequestError) -> JSON:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": error.message, "code": error.code, **error.details}}


class Messages(BlockDialect):
    unserved = unserved.MESSAGES

    def translate(self, body: JSON, origin: Request) -> JSON:
        self._started = False
        request = MessagesRequest.read(body)
        self.stops = [stop for stop in request.stop_sequences if stop]
        offer = offer_of(request, origin)
        messages = History(offer, origin).read(request)
        body = {"messages": messages, **translate_options(request, offer)}
        # The prompt's length comes with its progress, in time for the first event.
        body["return_progress"] = True
        return body | ONE_CHOICE

    def whole(self, replies: Sequence[Reply]) -> JSON:
        reply = self.within_limit(0, replies[0])
        self.take_whole(reply)
        content = [_content(block, block.text) for block in self.blocks]
        return self._message(content, _usage(reply)) | self._ending(reply) | self.notes(0)

    def error_body(self, error: RequestError) -> JSON:
        return anthropic_error(error)

    def keep_alive(self) -> bytes:
        return self._start_once(None) + named_event({"type": "ping"})

    def delta(self, index: int, delta: Delta) -> bytes:
        if self._started:
            return super().delta(index, delta)
        return self._start_once(delta.extra.get("prompt_progress")) + super().delta(index, delta)

    def opening(self, block: Block) -> bytes:
        return named_event({"type": "content_block_start", "index": block.index, "content_block": _content(block, "")})

    def piece(self, block: Block, text: str, logprobs: Sequence[JSON]) -> bytes:
        kind, field = _DELTAS.get(block.kind, ("input_json_delta", "partial_json"))
        return _block_delta(block, {"type": kind, field: text})

    def closing(self, block: Block) -> bytes:
        signing = {"type": "signature_delta", "signature": _SIGNATURE}
        data = _block_delta(block, signing) if block.kind == "reasoning" else b""
        return data + named_event({"type": "content_block_stop", "index": block.index})

    def end_choice(self, index: int, reply: Reply) -> bytes:
        reply = self.within_limit(index, reply)
        ending = {"type": "message_delta", "delta": self._ending(reply), "usage": _usage(reply), **self.notes(0)}
        return (
            self._start_once(None) + self.close_blocks() + named_event(ending) + named_event({"type": "message_stop"})
        )

    def failure(self, error: RequestError) -> bytes:
        return named_event(anthropic_error(error))

    def _start_once(self, progress: JSON | None) -> bytes:
        if self._started:
            return b""
        self._started = True
        known = Reply(prompt_tokens=progress["total"], cached_tokens=progress["cache"]) if progress else Reply()
        return named_event({"type": "message_start", "message": self._message([], _usage(known))})

    def _message(self, content: list[JSON], usage: JSON) -> JSON:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }

    def _ending(self, reply: Reply) -> JSON:
        word = None if self.wants_no_tokens(0) else reply.extra.get("stopping_word")
        if word:
            reason = "stop_sequence"
        elif reply.finish_reason != "length":
            reason = "tool_use" if reply.tool_calls else "end_turn"
        elif self.requests[0].notes.get("stopped") == "context":
            reason = "model_context_window_exceeded"
        else:
            reason = "max_tokens"
        return {"stop_reason": reason, "stop_sequence": word}


def _content(block: Block, text: str) -> JSON:
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments_object(text)}


def _block_delta(block: Block, change: JSON) -> bytes:
    return named_event({"type": "content_block_delta", "index": block.index, "delta": change})


def _usage(reply: Reply) -> JSON:
    return {
        "input_tokens": reply.prompt_tokens - reply.cached_tokens,
        "cache_read_input_tokens": reply.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": reply.generated_tokens,
    }
