"""Keeps the control tokens that a message quotes as plain text.

The server tokenizes the whole prompt in one go, so a file that quotes `<|im_end|>` would end its own turn.
A zero-width space after the first character makes it ordinary text. The model may copy that space, as when
it edits the file, so it is taken out of the reply again.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from warmslot.plugin import (
    Delta,
    Message,
    Model,
    Plugin,
    Request,
    RequestError,
    Settings,
    Turn,
    Watcher,
    hook,
    rewrite_text,
)

BREAK = "\u200b"
TAGS_A_CALL = 2000
"""Bounds the text that the server is given to tokenize at once."""
_TAG = re.compile(r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,30}\]")
_SAMPLE = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]


class ControlTokensSettings(Settings):
    escape: bool = False
    """Keep the model's control tokens as plain text where a message or a tool quotes them."""


class ControlTokens(Plugin):
    settings: ControlTokensSettings

    def setup(self) -> None:
        self._controls: set[str] = set()
        """Those met so far. The server has no call that lists them."""
        self._markup: set[str] = set()
        """Other tokens that the template gives a meaning, such as `</think>`."""

    @hook
    async def model_started(self, model: Model) -> None:
        if not self.settings.escape:
            return
        # The template shows the control tokens that don't look like tags.
        own = model.template or ""
        with contextlib.suppress(RequestError):
            own += await model.render({"messages": _SAMPLE})
        await self._learn(own, model)
        self._markup = {tag for tag in set(_TAG.findall(own)) if await _is_one_token(tag, model)}

    @hook
    async def rewrite_request(self, request: Request, model: Model) -> None:
        if not self.settings.escape or request.kind != "chat":
            return
        # In an assistant prefill, the client writes control tokens on purpose.
        messages = request.messages[:-1] if request.messages[-1]["role"] == "assistant" else request.messages
        tags: set[str] = set()

        def collect(text: str) -> str:
            tags.update(_TAG.findall(text))
            return text

        _rewrite(request, messages, collect, collect)
        unknown = sorted(tags - self._controls)
        for start in range(0, len(unknown), TAGS_A_CALL):
            await self._learn("\n".join(unknown[start : start + TAGS_A_CALL]), model)
        own, quoted = _Escaper(self._controls), _Escaper(self._controls | self._markup)
        _rewrite(request, messages, own, quoted)
        if escaped := own.found | quoted.found:
            request.notes["escaped"] = sorted(escaped)

    @hook
    def watch_reply(self, request: Request) -> Watcher | None:
        return _Unescaper(escaped) if (escaped := request.notes.get("escaped")) else None

    @hook(tryfirst=True)
    def turn_ended(self, turn: Turn) -> None:
        """A reply that spelled out a control token must not enter later prompts as the model wrote it."""
        reply = turn.reply
        said = [reply.reasoning, reply.content, *(call["function"]["arguments"] for call in reply.tool_calls)]
        if reply.raw and any(token in reply.raw and token in text for token in self._controls for text in said):
            reply.raw = None

    async def _learn(self, text: str, model: Model) -> None:
        """The text beside a control token may be split differently too, so each suspect is then tried alone."""
        suspects = set(await model.tokenize(text)) - set(await model.tokenize(text, special=False))
        for token in {piece.decode(errors="ignore").strip() for piece in suspects} - self._controls:
            if token[1:] and await model.tokenize(token) != await model.tokenize(token, special=False):
                self._controls.add(token)


class _Escaper:
    def __init__(self, tokens: Iterable[str]) -> None:
        self.found: set[str] = set()
        self._pattern = re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")

    def __call__(self, text: str) -> str:
        return self._pattern.sub(self._escape, text)

    def _escape(self, match: re.Match[str]) -> str:
        self.found.add(token := match[0])
        return token[0] + BREAK + self(token[1:])


class _Unescaper:
    def __init__(self, tokens: Iterable[str]) -> None:
        self._break = re.compile(f"(?<=[{re.escape(''.join(token[0] for token in tokens))}]){BREAK}")
        self._previous = ""

    def __call__(self, delta: Delta) -> None:
        delta.reasoning, delta.content = self._mend(delta.reasoning), self._mend(delta.content)
        for function in (call["function"] for call in delta.tool_calls if "arguments" in call.get("function", {})):
            function["arguments"] = self._mend(function["arguments"])

    def _mend(self, piece: str) -> str:
        previous, self._previous = self._previous, piece[-1:] or self._previous
        return self._break.sub("", previous + piece)[len(previous) :]


def _rewrite(
    request: Request, messages: list[Message], own: Callable[[str], str], quoted: Callable[[str], str]
) -> None:
    """A system prompt may teach the template's markup, and clients send reasoning back in it: those get `own`."""
    for message in messages:
        is_own = message["role"] in ("system", "developer", "assistant")
        rewrite_text(replace(request, body={"messages": [message]}), own if is_own else quoted)
        for function in (call["function"] for call in message.get("tool_calls") or ()):
            # The server parses these before the template sees them, which would undo `\u003c`.
            with contextlib.suppress(ValueError, RecursionError):
                given = json.loads(function["arguments"])
                if (changed := _rewritten(given, quoted)) != given:
                    function["arguments"] = json.dumps(changed, ensure_ascii=False).encode(errors="replace").decode()
    if tools := request.body.get("tools"):
        request.body["tools"] = _rewritten(tools, quoted)


def _rewritten(value: Any, rewrite: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {rewrite(key): _rewritten(member, rewrite) for key, member in value.items()}
    if isinstance(value, list):
        return [_rewritten(item, rewrite) for item in value]
    return rewrite(value) if isinstance(value, str) else value


async def _is_one_token(text: str, model: Model) -> bool:
    return text.encode() in await model.tokenize(text)
