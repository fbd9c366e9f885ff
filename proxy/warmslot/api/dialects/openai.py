"""OpenAI's chat and text completions."""

import abc
import itertools
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from warmslot.api.dialects import chat_forms, unserved
from warmslot.api.dialects.base import BuiltInDialect, event
from warmslot.api.dialects.custom_tools import custom_input
from warmslot.api.dialects.ignored import report_ignored
from warmslot.pipeline.json_list import JsonList
from warmslot.plugin import JSON, Call, Delta, Reply, Request, Typed
from warmslot.validation.fields import Whole, invalid, refused_if_set
from warmslot.validation.generation import LogprobsOrSwitch
from warmslot.validation.raw import as_several

_PASSED_FROM_NATIVE = ("timings", "prompt_progress")


class _OpenAI(BuiltInDialect):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    prompts = 1
    _client_call: Call | None = None
    _build = ""

    @abc.abstractmethod
    def whole_choice(self, reply: Reply) -> JSON: ...

    @abc.abstractmethod
    def chunk_choice(self, delta: Delta) -> JSON: ...

    @abc.abstractmethod
    def logprobs(self, index: int, entries: Sequence[JSON]) -> JSON: ...

    def finish_reason(self, reply: Reply) -> str | None:
        return reply.finish_reason

    def passed_on(self, part: Delta | Reply) -> JSON:
        return part.extra

    async def read(self, call: Call) -> JSON:
        self._client_call = call
        return await call.json()

    def whole(self, replies: Sequence[Reply]) -> JSON:
        replies = [self.within_limit(index, reply) for index, reply in enumerate(replies)]
        choices = [
            {
                "index": index,
                **self.whole_choice(reply),
                "logprobs": self.logprobs(index, reply.logprobs) if reply.logprobs else None,
                "finish_reason": self.finish_reason(reply),
            }
            for index, reply in enumerate(replies)
        ]
        notes = {key: value for index in range(len(replies)) for key, value in self.notes(index).items()}
        extra = {"usage": self._usage(replies), **self.passed_on(replies[0]), **notes}
        if "__verbose" in extra and replies[0].logprobs:
            extra["__verbose"] = extra["__verbose"] | {"completion_probabilities": replies[0].logprobs}
        return self._envelope(self.whole_object, choices, extra)

    def keep_alive(self) -> bytes:
        return self._chunk(0, self.chunk_choice(Delta()), {})

    def delta(self, index: int, delta: Delta) -> bytes:
        extra = self.passed_on(delta)
        if self.wants_no_tokens(index):
            delta = Delta()
        if not (delta.content or delta.reasoning or delta.tool_calls or delta.logprobs or extra):
            return b""
        choice = self.chunk_choice(delta)
        if delta.logprobs:
            choice["logprobs"] = self.logprobs(index, delta.logprobs)
        return self._chunk(index, choice, extra)

    def end_choice(self, index: int, reply: Reply) -> bytes:
        choice = {**self.chunk_choice(Delta()), "finish_reason": self.finish_reason(self.within_limit(index, reply))}
        return self._chunk(index, choice, self.passed_on(reply) | self.notes(index))

    def end(self, replies: Sequence[Reply]) -> bytes:
        replies = [self.within_limit(index, reply) for index, reply in enumerate(replies)]
        extra = {"usage": self._usage(replies), **self.passed_on(replies[0])}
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
            **self._fingerprint(),
            "choices": choices,
            **extra,
        }

    def _fingerprint(self) -> JSON:
        """It is not known until the model has loaded."""
        if self._client_call and not self._build and (card := self._client_call.models.get(self.model)):
            self._build = card.build
        return {"system_fingerprint": self._build} if self._build else {}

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
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    unserved = unserved.CHAT

    def translate(self, body: JSON, origin: Request) -> JSON:
        self._custom = chat_forms.rewrite_custom_tools(body, origin)
        self._is_legacy = chat_forms.rewrite_functions(body, origin)
        chat_forms.rewrite_history(body, origin)
        return body

    def start(self) -> bytes:
        role = {"delta": {"role": "assistant", "content": None}}
        return b"".join(self._chunk(index, role, {}) for index in range(len(self.requests)))

    def end_choice(self, index: int, reply: Reply) -> bytes:
        if not (self._custom and self.within_limit(index, reply).tool_calls):
            return super().end_choice(index, reply)
        calls = [{"index": place, **self._call(call)} for place, call in enumerate(reply.tool_calls)]
        for call in calls:
            if "custom" in call:
                del call["type"]  # The SDK's chunk allows no type but "function".
        return self._chunk(index, {"delta": {"tool_calls": calls}}, {}) + super().end_choice(index, reply)

    def whole_choice(self, reply: Reply) -> JSON:
        message = reply.message
        if calls := message.pop("tool_calls", None):
            if self._is_legacy:
                message["function_call"] = calls[0]["function"]
            else:
                message["tool_calls"] = list(map(self._call, calls))
        return {"message": message}

    def chunk_choice(self, delta: Delta) -> JSON:
        change: JSON = {"content": delta.content} if delta.content else {}
        if delta.reasoning:
            change["reasoning_content"] = delta.reasoning
        # Free text can't be told from its JSON wrapping until it is whole, so beside custom tools calls come last.
        if delta.tool_calls and not self._custom:
            if not self._is_legacy:
                change["tool_calls"] = delta.tool_calls
            elif delta.tool_calls[0]["index"] == 0:
                change["function_call"] = delta.tool_calls[0].get("function", {})
        return {"delta": change}

    def logprobs(self, index: int, entries: Sequence[JSON]) -> JSON:
        return {"content": entries}

    def finish_reason(self, reply: Reply) -> str | None:
        return "function_call" if self._is_legacy and reply.finish_reason == "tool_calls" else reply.finish_reason

    def _call(self, call: JSON) -> JSON:
        function = call["function"]
        if function["name"] not in self._custom:
            return call
        custom = {"name": function["name"], "input": custom_input(function["arguments"])}
        return {"id": call["id"], "type": "custom", "custom": custom}


class CompletionOptions(Typed):
    """The fields in which OpenAI's completions differ from llama-server's."""

    echo: Annotated[Any, refused_if_set("is not supported by llama-server")] = None
    suffix: str = ""
    best_of: Whole = 1
    n: Whole = 1
    logprobs: LogprobsOrSwitch = False


class TextCompletion(_OpenAI):
    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def translate(self, body: JSON, origin: Request) -> JSON:
        options = CompletionOptions.read(body)
        for field in ("echo", "suffix", "logprobs", "response_fields"):
            body.pop(field, None)
        if options.best_of > options.n:
            report_ignored(origin, "best_of")
        self._alternatives = None
        if options.logprobs is not False:
            self._alternatives = max(int(options.logprobs), 0)
            body.setdefault("n_probs", max(self._alternatives, 1))
        origin.kind = "completion"
        prompts = as_several(body.get("prompt"))
        self.prompts = len(prompts)
        # OpenAI counts `text_offset` from the start of the prompt.
        self._starts = [len(prompt) if isinstance(prompt, str) else 0 for prompt in prompts]
        self._offsets: dict[int, int] = {}
        if options.suffix:
            if len(prompts) != 1 or not isinstance(prompts[0], str):
                raise invalid("prompt", "must be one text if there is a `suffix`")
            self.infill = True
            body |= {"input_prefix": prompts[0], "input_suffix": options.suffix, "prompt": ""}
        return body

    def whole_choice(self, reply: Reply) -> JSON:
        return {"text": reply.content}

    def chunk_choice(self, delta: Delta) -> JSON:
        return {"text": delta.content, "logprobs": None}

    def passed_on(self, part: Delta | Reply) -> JSON:
        fields = {field: part.extra[field] for field in _PASSED_FROM_NATIVE if field in part.extra}
        if part.extra and self.requests[0].body.get("verbose"):
            taken_out = {"index": 0, "content": part.content, "stop": isinstance(part, Reply), "model": self.model}
            scores = {"completion_probabilities": part.logprobs} if part.logprobs else {}
            fields["__verbose"] = part.extra | taken_out | scores
        return fields

    def logprobs(self, index: int, entries: Sequence[JSON]) -> JSON:
        """The legacy lists, and beside them `content`, which is all that llama-server gives."""
        if "logprob" not in entries[0]:  # `post_sampling_probs` gives plain probabilities.
            return {"content": entries}
        tokens = []
        scores = []
        alternatives = JsonList()
        for entry in entries:
            tokens.append(entry["token"])
            scores.append(entry["logprob"])
            shown = (*entry["top_logprobs"][: self._alternatives], entry)
            alternatives.append({one["token"]: one["logprob"] for one in shown})
        start = self._offsets.get(index, self._starts[index * self.prompts // len(self.requests)])
        *offsets, self._offsets[index] = itertools.accumulate(map(len, tokens), initial=start)
        return {
            "tokens": tokens,
            "token_logprobs": scores,
            "top_logprobs": alternatives,
            "text_offset": offsets,
            "content": entries,
        }
