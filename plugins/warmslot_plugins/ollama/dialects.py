"""`/api/chat` and `/api/generate`."""

import abc
import datetime
import re
import time
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import orjson

from warmslot.plugin import JSON, Call, Delta, Dialect, Reply, Request, RequestError
from warmslot_plugins.ollama import context, messages, models
from warmslot_plugins.ollama.bodies import ChatBody, ChatMessage, GenerateBody, Generation, error_body

B = TypeVar("B", bound=Generation)

MAX_IGNORED = 64
_SAMPLING = frozenset({
    "temperature", "top_k", "top_p", "min_p", "typical_p", "seed", "stop", "repeat_last_n", "repeat_penalty",
    "presence_penalty", "frequency_penalty", "mirostat", "mirostat_tau", "mirostat_eta",
})  # fmt: skip
"""The options that llama-server takes under the same names."""
_NO_TIME = re.compile(r"0+(\.0*)?[a-z]*")
"""As seconds, or as a Go duration."""


class _Ollama(Dialect, Generic[B]):
    content_type = "application/x-ndjson"
    answers_in_json = True
    form: type[B]

    @property
    @abc.abstractmethod
    def is_empty(self) -> bool: ...

    @abc.abstractmethod
    def question(self, origin: Request) -> JSON:
        """The fields that hold the messages or the prompt."""

    @abc.abstractmethod
    def said(self, content: str = "", thinking: str = "", calls: Sequence[JSON] = ()) -> JSON:
        """The fields that hold a reply, or a piece of one."""

    async def answer_directly(self, body: JSON, call: Call) -> JSON | None:
        """A request with nothing to answer loads the model, or with a `keep_alive` of 0 unloads it."""
        self._started = time.monotonic_ns()
        self.sent = self.form.read(body)
        self._model = models.own_name(self.sent.model, call) or call.model("").name
        if not self.is_empty:
            return None
        is_unload = _NO_TIME.fullmatch(str(self.sent.keep_alive))
        if is_unload:
            await call.post("/admin/unload", {"model": self._model})
        else:
            await call.load(self._model)
        return self._object(self.said(), done=True, done_reason="unload" if is_unload else "load")

    def parse(self, body: JSON, origin: Request) -> JSON:
        sent = self.sent
        options = sent.options.model_extra or {}
        ignored = [f"options.{name[:100]}" for name in options if name not in _SAMPLING][:MAX_IGNORED]
        ignored += [name for name in ("keep_alive", "template") if getattr(sent, name, None) not in (None, "")]
        if ignored:
            origin.notes["ignored"] = ignored
        body = self.question(origin) | {name: options[name] for name in options.keys() & _SAMPLING}
        if sent.options.num_predict > 0:
            body["max_tokens"] = sent.options.num_predict
        own = _chat_fields(sent) if origin.kind == "chat" else _completion_fields(sent)
        return body | own | _format_fields(sent) | {"model": self._model, "stream": sent.stream}

    def error_body(self, error: RequestError) -> JSON:
        return error_body(error)

    def whole(self, replies: Sequence[Reply]) -> JSON:
        (reply,) = replies
        said = self.said(reply.content, reply.reasoning, messages.whole_calls(reply.tool_calls))
        return self._object(said | self._scores(reply.logprobs), **self.ending(reply))

    def keep_alive(self) -> bytes:
        """A blank line would break the Python client."""
        return self._line(self.said())

    def delta(self, index: int, delta: Delta) -> bytes:
        if not (delta.content or delta.reasoning or delta.logprobs):
            return b""
        return self._line(self.said(delta.content, delta.reasoning) | self._scores(delta.logprobs))

    def end_choice(self, index: int, reply: Reply) -> bytes:
        calls = messages.whole_calls(reply.tool_calls)
        return (self._line(self.said(calls=calls)) if calls else b"") + self._line(self.said(), **self.ending(reply))

    def ending(self, reply: Reply) -> JSON:
        total = time.monotonic_ns() - self._started
        timings = reply.extra.get("timings", {})
        prefill = round(timings.get("prompt_ms", 0) * 1e6)
        # A reply that Warmslot cut has no timings, and clients divide by this one.
        decode = round(timings.get("predicted_ms", 0) * 1e6) or max(total - prefill, 1)
        notes = self.requests[0].notes
        return {
            "done": True,
            "done_reason": "length" if reply.finish_reason == "length" else "stop",
            "total_duration": total,
            "load_duration": max(total - prefill - decode, 0),
            "prompt_eval_count": reply.prompt_tokens,
            "prompt_eval_cached_count": reply.cached_tokens,
            "prompt_eval_duration": prefill,
            "eval_count": reply.generated_tokens,
            "eval_duration": decode,
            **_present(warmslot=notes),
        }

    def _scores(self, logprobs: Sequence[JSON]) -> JSON:
        if not self.sent.top_logprobs:  # The server gives none at all unless it is asked for one alternative.
            logprobs = [score | {"top_logprobs": []} for score in logprobs]
        return {"logprobs": logprobs} if logprobs else {}

    def _object(self, said: JSON, **fields: Any) -> JSON:
        now = datetime.datetime.now(datetime.UTC)
        return {"model": self.sent.model or self._model, "created_at": now, **said, "done": False, **fields}

    def _line(self, said: JSON, **fields: Any) -> bytes:
        return orjson.dumps(self._object(said, **fields), option=orjson.OPT_APPEND_NEWLINE)


class Chat(_Ollama[ChatBody]):
    form = ChatBody

    @property
    def is_empty(self) -> bool:
        return not self.sent.messages

    def question(self, origin: Request) -> JSON:
        tools = [tool | {"type": tool.get("type") or "function"} for tool in self.sent.tools]
        return {"messages": messages.to_openai(self.sent.messages), **_present(tools=tools)}

    def said(self, content: str = "", thinking: str = "", calls: Sequence[JSON] = ()) -> JSON:
        return {"message": {"role": "assistant", "content": content, **_present(thinking=thinking, tool_calls=calls)}}


class Generate(_Ollama[GenerateBody]):
    form = GenerateBody

    @property
    def is_empty(self) -> bool:
        return not (self.sent.prompt or self.sent.suffix or self.sent.images)

    def question(self, origin: Request) -> JSON:
        sent = self.sent
        if not (sent.suffix or sent.raw):
            self._history = _continued(sent)
            return {"messages": messages.to_openai(self._history)}
        origin.kind = "completion"
        self.infill = bool(sent.suffix)
        if self.infill:
            return {"input_prefix": sent.prompt, "input_suffix": sent.suffix}
        # A raw prompt may place its images with tags such as [img-0].
        return {"prompt": sent.prompt, **_present(image_data=[{"data": image} for image in sent.images])}

    def said(self, content: str = "", thinking: str = "", calls: Sequence[JSON] = ()) -> JSON:
        return {"response": content, **_present(thinking=thinking)}

    def ending(self, reply: Reply) -> JSON:
        if self.requests[0].kind != "chat":
            return super().ending(reply)
        history = [{"role": message.role, "content": message.content} for message in self._history]
        history.append({"role": "assistant", "content": reply.content})
        return super().ending(reply) | {"context": context.encode(history)}


def _continued(sent: GenerateBody) -> list[ChatMessage]:
    """Clients send `system` with every turn. It replaces the one in `context`."""
    history = context.decode(sent.context)
    if sent.system:
        history = [ChatMessage(role="system", content=sent.system), *(one for one in history if one.role != "system")]
    return [*history, ChatMessage(role="user", content=sent.prompt, images=sent.images)]


def _chat_fields(sent: Generation) -> JSON:
    fields: JSON = {"echo": False}  # A last assistant message is continued, and not said again.
    fields["truncate"] = sent.truncate
    if sent.think is not None:
        fields["chat_template_kwargs"] = {"enable_thinking": bool(sent.think)}
    if isinstance(sent.think, str):
        fields["reasoning_effort"] = sent.think
    if sent.logprobs:
        fields |= {"logprobs": True, "top_logprobs": max(sent.top_logprobs, 1)}
    return fields


def _completion_fields(sent: Generation) -> JSON:
    return _present(n_probs=sent.logprobs and max(sent.top_logprobs, 1))


def _format_fields(sent: Generation) -> JSON:
    """Ollama has no `strict`, as it promises a schema always. It does not show one to the model."""
    return {"response_format": {"type": "json_object", "schema": sent.format, "strict": True}} if sent.format else {}


def _present(**fields: Any) -> JSON:
    return {name: value for name, value in fields.items() if value}
