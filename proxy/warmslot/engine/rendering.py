"""From a request to its prompt's text, and from a rewritten prompt back to a request for the server."""

from collections.abc import Awaitable, Callable
from typing import Any

import orjson

from warmslot.engine.media import PUBLIC_MARKER, Media, with_stand_ins
from warmslot.errors import RequestError
from warmslot.plugin import JSON, Prompt, Request
from warmslot.servers import wrapper
from warmslot.servers.client import RefusalError
from warmslot.slots.prefix import common_length

MAX_OPENINGS = 256
_SHAPING_FIELDS = (
    "chat_template_kwargs", "add_generation_prompt", "reasoning_effort", "reasoning_format", "tool_choice"
)  # fmt: skip


class Renderer:
    """The server does the rendering: Python's differs from it on a third of real templates."""

    def __init__(self, post: Callable[[str, JSON], Awaitable[Any]], marker: str) -> None:
        self.marker = marker
        self._post = post
        self._openings: dict[bytes, str] = {}

    async def render(self, body: JSON) -> str:
        light = {**body, "messages": with_stand_ins(body["messages"]), "stream": False}
        try:
            answer = await self._post("/apply-template", light)
        except RefusalError as error:
            # The server blames itself for much that is the request's fault, such as a template's own refusal.
            raise RequestError(error.message, code="invalid_prompt") from None
        return Media.of(body).tagged(answer["prompt"], self.marker)

    async def wrapper_works(self) -> bool:
        variables = {wrapper.HISTORY: "{{ a }}\n", wrapper.OPENING: " b"}
        try:
            text = await self.render(
                {"messages": [{"role": "user", "content": "c"}], "chat_template_kwargs": variables}
            )
        except RequestError:
            return False
        return text == "".join(variables.values())

    async def own_prompt(self, request: Request) -> Prompt:
        """The prompt as the template, or the client of a raw completion, wrote it."""
        body = request.body
        if request.kind == "completion":
            return Prompt(self._completion_text(body))
        text = await self.render(body)
        if body["messages"][-1]["role"] == "assistant":
            history = await self._before_prefill(body)
            return Prompt(history, text[len(history) :]) if text.startswith(history) else Prompt("", text)
        opening = await self._opening(body, text)
        return Prompt(text[: len(text) - len(opening)], opening)

    async def upstream_body(self, request: Request, own: Prompt, wanted: Prompt) -> JSON | None:
        """A body that makes the server evaluate `wanted`. None if there is none."""
        body = request.body
        if request.kind == "completion":
            prompt = body["prompt"]
            is_text = isinstance(prompt.get("prompt_string") if isinstance(prompt, dict) else prompt, str)
            if is_text:
                return {**body, "prompt": Media.of(body).native_prompt(wanted.text, self.marker)}
            return body if wanted == own else None
        if wanted == own:
            return body
        if body["messages"][-1]["role"] != "assistant":
            return self._exactly(body, wanted.history, wanted.opening)
        # The server writes a prefill itself, so the wrapper gets the plain generation prompt.
        if not own.history:
            return None
        earlier = _without_prefill(body)
        exact = self._exactly(body, wanted.history, await self._opening(earlier, await self.render(earlier)))
        return exact if await self.render(exact) == wanted.text else None

    def _exactly(self, body: JSON, history: str, opening: str) -> JSON:
        variables = {wrapper.HISTORY: Media.of(body).marked(history, self.marker), wrapper.OPENING: opening}
        return {**body, "chat_template_kwargs": {**(body.get("chat_template_kwargs") or {}), **variables}}

    async def _opening(self, body: JSON, text: str) -> str:
        """What the generation prompt adds. It seldom depends on the history, so one rendering usually does."""
        shape = [body["messages"][-1]["role"], bool(body.get("tools")), *map(body.get, _SHAPING_FIELDS)]
        key = orjson.dumps(shape)
        known = self._openings.get(key)
        if known and text.endswith(known):
            return known
        without = await self.render({**body, "add_generation_prompt": False})
        opening = text[common_length(text, without) :]
        if len(self._openings) >= MAX_OPENINGS:
            self._openings.clear()
        if len(key) < 1024:
            self._openings[key] = opening
        return opening

    async def _before_prefill(self, body: JSON) -> str:
        try:
            return await self.render({**_without_prefill(body), "add_generation_prompt": False})
        except RequestError:
            return ""

    def _completion_text(self, body: JSON) -> str:
        prompt = body["prompt"]
        if isinstance(prompt, dict):
            prompt = prompt["prompt_string"]
        if isinstance(prompt, str):
            return Media.of(body).tagged(prompt, PUBLIC_MARKER)
        # Token ids get a private character each, so that equal ids make equal prefixes.
        return "".join(part if isinstance(part, str) else chr(0x10000 + part % 0x100000) for part in prompt)


def _without_prefill(body: JSON) -> JSON:
    kept = {key: value for key, value in body.items() if key not in ("continue_final_message", "add_generation_prompt")}
    return {**kept, "messages": body["messages"][:-1]}
