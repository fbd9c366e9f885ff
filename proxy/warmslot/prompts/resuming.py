"""Having the server go on from the middle of a chat reply.

The raw reply, markup and all, is sent as an assistant prefill. The server writes some markup before a prefill itself,
which depends on the template and on the field that holds the text. Rendering a marker shows what that is.
"""

import enum
from typing import NamedTuple

import orjson

from warmslot.llamacpp import wrapper
from warmslot.memo import Memo
from warmslot.plugin import JSON, Prompt
from warmslot.prompts.renderer import MAX_OPENINGS, Renderer, TemplateError, boundary_in

CONTENT = "content"
REASONING = "reasoning_content"
_MARKER = "Qz7"


class Resumable(enum.Enum):
    """Which replies to a prompt can be resumed exactly."""

    ALL = enum.auto()

    REASONED = enum.auto()
    """Those that start with reasoning: the server opens a reasoning block before any prefill."""

    NONE = enum.auto()


class AssistantPrefill(NamedTuple):
    texts: dict[str, str]

    field: str
    """The one that the reply goes on in."""

    def extended(self, text: str) -> "AssistantPrefill":
        return self._replace(texts=self.texts | {self.field: self.texts[self.field] + text})

    def added_to(self, body: JSON) -> JSON:
        messages = [*body["messages"], {"role": "assistant", CONTENT: "", **self.texts}]
        return body | {
            "messages": messages,
            "continue_final_message": self.field,
            "add_generation_prompt": False,
            "echo": True,
        }


class Resumer:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._known: Memo[bytes, Resumable] = Memo(MAX_OPENINGS)

    async def resumable(self, body: JSON, prompt: Prompt) -> Resumable:
        """The server is asked once for each way that a prompt can end."""
        role = body["messages"][-1]["role"]
        if role == "assistant" or not prompt.opening:
            return Resumable.NONE
        is_exact = wrapper.HISTORY in (body.get("chat_template_kwargs") or {})
        key = orjson.dumps([prompt.opening[-256:], role, is_exact, bool(body.get("tools"))])
        if key not in self._known:
            self._known[key] = await self._try(body, _sent(body, prompt))
        return self._known[key]

    async def prefill_for(self, body: JSON, prompt: Prompt, raw: str) -> AssistantPrefill | None:
        """One that is proved to render as the prompt and then `raw`, if there is any."""
        wanted = _sent(body, prompt) + raw
        for field in (CONTENT, REASONING):
            head = await self._head(body, field)
            if head and wanted.startswith(head):
                prefill = AssistantPrefill({field: wanted.removeprefix(head)}, field)
                if await self._render(body, prefill) == wanted:
                    return prefill
        return None

    async def _try(self, body: JSON, sent: str) -> Resumable:
        head = await self._head(body, CONTENT)
        if head and sent.startswith(head):
            return Resumable.ALL
        head = await self._head(body, REASONING)
        if head and sent.startswith(head):
            return Resumable.ALL
        return Resumable.REASONED if head.startswith(sent) else Resumable.NONE

    async def _head(self, body: JSON, field: str) -> str:
        """The prompt up to a prefill in this field. Empty if the prompt does not end with that prefill."""
        text = await self._render(body, AssistantPrefill({field: _MARKER}, field))
        return text.removesuffix(_MARKER) if text.endswith(_MARKER) else ""

    async def _render(self, body: JSON, prefill: AssistantPrefill) -> str:
        try:
            return await self._renderer.render(prefill.added_to(body))
        except TemplateError:
            return ""


def _sent(body: JSON, prompt: Prompt) -> str:
    return prompt.text + boundary_in(body, prompt)
