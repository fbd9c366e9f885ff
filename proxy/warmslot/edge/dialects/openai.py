"""OpenAI's chat and text completions."""

import abc
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import orjson

from warmslot.edge.body import expect, invalid, optional
from warmslot.edge.dialects.base import Dialect, event, fan_out
from warmslot.edge.dialects.native import split_prompts
from warmslot.edge.validation import check_chat
from warmslot.plugin import JSON, Delta, Reply, Request

_PASSED_FROM_NATIVE = ("timings", "prompt_progress")
_EMPTY = b'"content":""'


class _OpenAI(Dialect):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    prompts = 1

    @abc.abstractmethod
    def whole_choice(self, reply: Reply) -> JSON: ...

    @abc.abstractmethod
    def chunk_choice(self, delta: Delta) -> JSON: ...

    def passed_on(self, extra: JSON) -> JSON:
        return extra

    def whole(self, replies: Sequence[Reply]) -> JSON:
        choices = [
            {
                "index": index,
                **self.whole_choice(reply),
                "logprobs": _scores(reply),
                "finish_reason": reply.finish_reason,
            }
            for index, reply in enumerate(replies)
        ]
        notes = {key: value for index in range(len(replies)) for key, value in self.notes(index).items()}
        extra = {"usage": self._usage(replies), **self.passed_on(replies[0].extra), **notes}
        return self._envelope(self.whole_object, choices, extra)

    def keep_alive(self) -> bytes:
        return self._chunk(0, self.chunk_choice(Delta()), {})

    def delta(self, index: int, delta: Delta) -> bytes:
        extra = self.passed_on(delta.extra)
        if not (delta.content or delta.reasoning or delta.tool_calls or delta.logprobs or extra):
            return b""
        choice = self.chunk_choice(delta)
        if delta.logprobs:
            choice["logprobs"] = _scores(delta)
        return self._chunk(index, choice, extra)

    def end_choice(self, index: int, reply: Reply) -> bytes:
        choice = {**self.chunk_choice(Delta()), "finish_reason": reply.finish_reason}
        return self._chunk(index, choice, self.passed_on(reply.extra) | self.notes(index))

    def end(self, replies: Sequence[Reply]) -> bytes:
        extra = {"usage": self._usage(replies), **self.passed_on(replies[0].extra)}
        usage = event(self._envelope(self.chunk_object, [], extra)) if self.wants_usage else b""
        return usage + b"data: [DONE]\n\n"

    def _chunk(self, index: int, choice: JSON, extra: JSON) -> bytes:
        return event(self._envelope(self.chunk_object, [{"index": index, "finish_reason": None, **choice}], extra))

    def _envelope(self, kind: str, choices: list[JSON], extra: JSON) -> JSON:
        identity = self.id_prefix + self.id
        return {
            "id": identity,
            "object": kind,
            "created": self.created,
            "model": self.model,
            "choices": choices,
            **extra,
        }

    def _usage(self, replies: Sequence[Reply]) -> JSON:
        """A prompt counts once, however many choices it has."""
        step = len(replies) // self.prompts
        groups = [replies[start : start + step] for start in range(0, len(replies), step)]
        prompt = sum(group[0].prompt_tokens for group in groups)
        generated = sum(reply.generated_tokens for reply in replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(min(r.cached_tokens for r in group) for group in groups)},
        }


class Chat(_OpenAI):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    _framed: tuple[int, JSON] | None = None

    def parse(self, body: JSON, origin: Request) -> list[Request]:
        check_chat(body, origin)
        return fan_out([body], origin)

    def start(self) -> bytes:
        role = {"delta": {"role": "assistant", "content": None}}
        return b"".join(self._chunk(index, role, {}) for index in range(len(self.requests)))

    def delta(self, index: int, delta: Delta) -> bytes:
        if not delta.content or delta.reasoning or delta.tool_calls or delta.logprobs:
            return super().delta(index, delta)
        # Nearly every chunk differs from the one before in its text alone.
        if self._framed != (index, delta.extra):
            self._framed = index, delta.extra
            self._before, _, self._after = self._chunk(index, {"delta": {"content": ""}}, delta.extra).partition(_EMPTY)
        return b'%b"content":%b%b' % (self._before, orjson.dumps(delta.content), self._after)

    def whole_choice(self, reply: Reply) -> JSON:
        return {"message": reply.message}

    def chunk_choice(self, delta: Delta) -> JSON:
        change: JSON = {"content": delta.content} if delta.content else {}
        if delta.reasoning:
            change["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            change["tool_calls"] = delta.tool_calls
        return {"delta": change}


class TextCompletion(_OpenAI):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def parse(self, body: JSON, origin: Request) -> list[Request]:
        for field in ("echo", "suffix"):
            if body.pop(field, None):
                raise invalid(field, "is not supported by llama-server")
        if optional(body, "best_of", int, 1) > optional(body, "n", int, 1):
            raise invalid("best_of", "is not supported by llama-server")
        wanted = body.pop("logprobs", None)
        if wanted is not None and wanted is not False:
            body.setdefault("n_probs", 1 if wanted is True else max(expect(wanted, int, "logprobs"), 1))
        body.pop("response_fields", None)
        bodies = split_prompts(body)
        self.prompts = len(bodies)
        return fan_out(bodies, replace(origin, kind="completion"))

    def whole_choice(self, reply: Reply) -> JSON:
        return {"text": reply.content}

    def chunk_choice(self, delta: Delta) -> JSON:
        return {"text": delta.content, "logprobs": None}

    def passed_on(self, extra: JSON) -> JSON:
        return {field: extra[field] for field in _PASSED_FROM_NATIVE if field in extra}


def _scores(source: Reply | Delta) -> JSON | None:
    return {"content": source.logprobs} if source.logprobs else None
