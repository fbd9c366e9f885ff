"""A model that needs no server."""

import re

import orjson

from warmslot.plugin import JSON, Prompt, Request, text_of
from warmslot.plugin_manager.hook_runner import HookRunner

OPENING = "<|im_start|>assistant\n"
_TOKEN = re.compile(r"<\|\w+\|>| ?\w+|.", re.DOTALL)


def tokens_of(text: str) -> list[str]:
    return _TOKEN.findall(text)


class StandIn:
    """Its template is ChatML, and its tokens are words, marks and ChatML's markers."""

    template = "ChatML"
    exact_prompts = True

    def __init__(self, name: str, context: int, hooks: HookRunner) -> None:
        self.name = name
        self.context = context
        self._hooks = hooks

    async def render(self, body: JSON) -> str:
        messages = body["messages"]
        turns = [("tools", orjson.dumps(body["tools"]).decode())] if body.get("tools") else []
        for message in messages:
            calls = (orjson.dumps(call["function"]).decode() for call in message.get("tool_calls") or ())
            turns.append((message["role"], text_of(message) + "".join(calls)))
        text = "".join(f"<|im_start|>{role}\n{said}<|im_end|>\n" for role, said in turns)
        return text + (OPENING if body.get("add_generation_prompt", True) else "")

    async def prompt(self, request: Request) -> Prompt:
        if request.kind == "completion":
            own = Prompt(request.body["prompt"])
        else:
            own = Prompt(await self.render({**request.body, "add_generation_prompt": False}), OPENING)
        return await self._hooks.rewrite_prompt(request, own, self)

    async def tokenize(self, text: str) -> list[bytes]:
        return [token.encode() for token in tokens_of(text)]

    async def count_tokens(self, request: Request, prompt: Prompt) -> int:
        return len(tokens_of(prompt.text))

    async def fits(self, request: Request, prompt: Prompt, room: int = 1) -> bool:
        return len(tokens_of(prompt.text)) + room <= self.context
