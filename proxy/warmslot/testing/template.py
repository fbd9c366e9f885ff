"""Rendering a chat template in jinja2's sandbox, on the values that llama-server would give it."""

import contextlib
import functools
import json
import time
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from warmslot.llamacpp import wrapper
from warmslot.llamacpp.errors import UnknownPartError, UpstreamError
from warmslot.plugin import JSON, Message, reasoning_of, text_of
from warmslot.text import common_length

CHATML = r"""
{%- if tools %}{{ "<|im_start|>tools\n" + tools | tojson(separators=(",", ":")) + "<|im_end|>\n" }}{% endif %}
{%- for message in messages %}
  {{- "<|im_start|>" + message.role + "\n" + message.content }}
  {%- for call in message.tool_calls or [] %}{{ call.function | tojson(separators=(",", ":")) }}{% endfor %}
  {{- "<|im_end|>\n" }}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\n" }}{% endif %}
""".strip()

_MEDIA = ("image_url", "input_audio", "input_video", "video_url")
_PLACEHOLDER = "Qz6reply6zQ"


class ChatTemplate:
    def __init__(self, source: str, marker: str) -> None:
        """`marker` stands for an image or a sound. Raises `jinja2.TemplateSyntaxError`."""
        self._template = _compiled(source)
        self._marker = marker

    def render(self, body: JSON) -> str:
        """A last message of the assistant's is a prefill, which is left open."""
        *earlier, last = body["messages"]
        if last["role"] != "assistant":
            return self._render(body, body["messages"], opens=body.get("add_generation_prompt", True))
        return self._render(body, earlier, opens=True) + self.spelled(last, body)

    def spelled(self, reply: Message, body: JSON) -> str:
        """What a model that was trained on this template would write, to give this reply."""
        reasoning = reasoning_of(reply)
        if reasoning or reply.get("tool_calls"):
            with contextlib.suppress(UpstreamError):
                closing = self._turn({"role": "assistant", "content": _PLACEHOLDER}, body).partition(_PLACEHOLDER)[2]
                written = self._turn(reply, body).removesuffix(closing)
                return written if reasoning.strip() in written else reasoning + written
        return reasoning + text_of(reply)

    def _turn(self, reply: Message, body: JSON) -> str:
        """What the template writes for a reply, beyond the prompt that asks for it."""
        given = body.get("chat_template_kwargs") or {}
        variables = {name: value for name, value in given.items() if name not in (wrapper.HISTORY, wrapper.OPENING)}
        body = body | {"chat_template_kwargs": variables}
        question = {"role": "user", "content": "Hello"}
        whole = self._render(body, [question, reply], opens=False)
        return whole[common_length(self._render(body, [question], opens=True), whole) :]

    def _render(self, body: JSON, messages: list[Message], *, opens: bool) -> str:
        variables: JSON = {"bos_token": "", "eos_token": "</s>", "add_generation_prompt": opens}
        variables["enable_thinking"] = body.get("reasoning_effort") != "none"
        if body.get("tools"):
            variables["tools"] = body["tools"]
        variables |= body.get("chat_template_kwargs") or {}
        plain = [self._plain(message) for message in messages]
        try:
            with contextlib.suppress(TypeError):  # Some templates take a call's arguments only as text.
                return self._template.render(variables, messages=list(map(_with_parsed_arguments, plain)))
            return self._template.render(variables, messages=plain)
        except Exception as error:
            raise UpstreamError(f"Jinja Exception: {error}", status=500) from None

    def _plain(self, message: Message) -> Message:
        kept = {name: message.get(name) for name in ("reasoning_content", "name", "tool_call_id", "tool_calls")}
        role = "system" if message["role"] == "developer" else message["role"]
        plain = {"role": role, "content": self._text(message.get("content") or "")}
        return plain | {name: value for name, value in kept.items() if value}

    def _text(self, content: str | list[JSON]) -> str:
        if isinstance(content, str):
            return content
        text = ""
        for part in content:
            if part["type"] in _MEDIA:
                text += self._marker
            elif part["type"] != "text":
                raise UnknownPartError("unsupported content[].type")
            elif text and not text.endswith(self._marker):
                text += f"\n{part['text']}"
            else:
                text += part["text"]
        return text


def _with_parsed_arguments(message: Message) -> Message:
    def parsed(function: JSON) -> JSON:
        arguments = function.get("arguments")
        return function | {"arguments": json.loads(arguments)} if isinstance(arguments, str) else function

    calls = [call | {"function": parsed(call["function"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


class _GenerationTag(Extension):
    """It marks the text to train on, and renders as its content."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=32)
def _compiled(source: str) -> jinja2.Template:
    """Not the immutable sandbox, as llama-server lets a template append to a list."""
    extensions: list[Any] = [loopcontrols, _GenerationTag]
    sandbox = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    return sandbox.from_string(source, globals={"raise_exception": _refuse, "strftime_now": time.strftime})
