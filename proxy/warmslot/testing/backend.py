"""A backend that needs no server, and says what the test tells it to."""

import contextlib
import re
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import orjson

from warmslot.llamacpp import wrapper
from warmslot.llamacpp.client import Listener
from warmslot.llamacpp.errors import UpstreamError
from warmslot.pipeline.backend import Backend
from warmslot.pipeline.context import RequestContext
from warmslot.pipeline.generation import Generation
from warmslot.pipeline.lease import Lease
from warmslot.plugin import JSON, Delta, Message, Turn, text_of
from warmslot.plugin_manager.hook_runner import HookRunner
from warmslot.prompts.media import PUBLIC_MARKER
from warmslot.prompts.model import ServedModel
from warmslot.prompts.renderer import Renderer
from warmslot.prompts.token_counts import TokenCounts
from warmslot.text import common_length

OPENING = "<|im_start|>assistant\n"
_PLAIN_TOKEN = re.compile(r" ?\w+|.", re.DOTALL)
_TOKEN = re.compile(rf"<\|\w+\|>|{_PLAIN_TOKEN.pattern}", re.DOTALL)


def tokens_of(text: str) -> list[str]:
    return _TOKEN.findall(text)


@dataclass
class Script:
    """The reply to one request, and what came of it."""

    deltas: Sequence[Delta]
    turn: Turn = field(init=False)
    prefill: str | None = None


class StandInBackend(Backend):
    """Its template is ChatML, and its tokens are words, marks and ChatML's markers. Each scope has a slot."""

    def __init__(self, name: str, context: int, hooks: HookRunner) -> None:
        model = ServedModel(
            name=name,
            context=context,
            template="ChatML",
            exact_prompts=True,
            hooks=hooks,
            renderer=Renderer(_post, PUBLIC_MARKER),
            counts=TokenCounts(_post),
            post=_post,
        )
        super().__init__(model)
        self.scripts: dict[RequestContext, Script] = {}
        self._held: dict[str, str] = {}

    @contextlib.asynccontextmanager
    async def acquire(self, ctx: RequestContext) -> AsyncIterator[Lease]:
        if ctx.reasoning:
            raise UpstreamError("The stand-in has only one reply, so it can't be made to answer.")
        assert ctx.generation
        script = self.scripts[ctx]
        scope = ctx.request.scope
        script.turn = turn = ctx.generation.turn
        yield _ScriptedLease(ctx.generation, script.deltas, self._held.get(scope, ""))
        self._held[scope] = turn.prompt.text + (turn.reply.raw or "")

    async def conclude(self, ctx: RequestContext) -> None:
        script = self.scripts[ctx]
        script.prefill = await self.model.hooks.first("plan_prefill", str, turn=script.turn, model=self.model)


@dataclass
class _ScriptedLease(Lease):
    generation: Generation
    deltas: Sequence[Delta]
    held: str

    async def post(self, path: str, body: JSON) -> Any:
        return await _post(path, body)

    async def stream(self, path: str, body: JSON, listener: Listener) -> None:
        prompt = self.generation.turn.prompt.text
        allowed = self.deltas[: body.get("n_predict")]
        total = len(tokens_of(prompt))
        cached = len(tokens_of(prompt[: common_length(self.held, prompt)]))
        listener({"prompt_progress": {"total": total, "cache": cached, "processed": total}})
        if any(self.generation.take(replace(delta, generated=number)) for number, delta in enumerate(allowed, 1)):
            return
        self.generation.turn.reply.raw = "".join(delta.reasoning + delta.content for delta in allowed)
        ending = "tool_calls" if any(delta.tool_calls for delta in allowed) else "stop"
        reason = "length" if len(allowed) < len(self.deltas) else ending
        chat = {"choices": [{"delta": {}, "finish_reason": reason}]}
        native = {"stop": True, "stop_type": "limit" if reason == "length" else "eos"}
        timings = {"cache_n": cached, "prompt_n": total - cached, "predicted_n": len(allowed)}
        listener({**(chat if "messages" in body else native), "timings": timings})


async def _post(path: str, body: JSON) -> JSON:
    if path == "/tokenize":
        texts = [body["content"]] if isinstance(body["content"], str) else body["content"]
        split = tokens_of if body.get("parse_special", True) else _PLAIN_TOKEN.findall
        return {"tokens": [{"piece": token} for text in texts for token in split(text)]}
    messages = body["messages"]
    exact = body.get("chat_template_kwargs") or {}
    tools = [{"role": "tools", "content": orjson.dumps(body["tools"]).decode()}] if body.get("tools") else []
    if wrapper.HISTORY in exact:
        prefill = messages[-1:] if messages[-1]["role"] == "assistant" else []
        return {"prompt": exact[wrapper.HISTORY] + _chatml(prefill) + exact[wrapper.OPENING]}
    return {"prompt": _chatml([*tools, *messages]) + (OPENING if body.get("add_generation_prompt", True) else "")}


def _chatml(messages: Sequence[Message]) -> str:
    def said(message: Message) -> str:
        calls = (orjson.dumps(call["function"]).decode() for call in message.get("tool_calls") or ())
        return text_of(message) + "".join(calls)

    return "".join(f"<|im_start|>{message['role']}\n{said(message)}<|im_end|>\n" for message in messages)
