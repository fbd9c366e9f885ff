"""Putting a mark in each token that a chat quotes, wherever its text can enter a prompt."""

import functools
from collections.abc import Sequence

import orjson
import regex

from warmslot.plugin import JSON, SYSTEM_ROLES, Message, RequestError, with_text_rewritten
from warmslot_plugins.control_tokens.vocabulary import Patterns

MARKS = [chr(code) for code in (0x2063, 0x2064, 0x2062, 0x2061, *range(0x206A, 0x2070), *range(0xE000, 0xF900))]
"""Invisible and rare, since a chat misses once if its mark turns up in a later message. Then those for private use."""

MAX_HINTED_BYTES = 1024**2
"""The quick search holds the interpreter's lock, and the full one does not."""

_SHOWN_FIELDS = ("tools", "chat_template_kwargs", "reasoning_effort", "response_format", "json_schema")
_AUTHORS = (*SYSTEM_ROLES, "assistant")
"""A system prompt may teach the template's markup, and clients send an assistant's reasoning back in it."""
_QUOTED_FIELDS = ("name", "tool_calls")
"""Of their messages, these may still hold what others wrote."""
_OPENING_BLOCK = regex.compile(r"\s*+[<\[]([\w:]{1,40})[>\]].*?[<\[]/\1[>\]]", regex.DOTALL)
_POSSIBLE_MARK = regex.compile(r"[\u2061-\u206f\ue000-\uf8ff]|\\u(?i:206[0-9a-f]|[ef][0-9a-f]{3})")


class Escaper:
    def __init__(self, body: JSON, patterns: Patterns) -> None:
        self.found: set[str] = set()
        self._body = body
        self._patterns = patterns

    def fields(self) -> JSON:
        """Escaped copies of the fields that a template may show."""
        fields = _only(_SHOWN_FIELDS, self._body)
        if self._may_quote(fields):
            fields = with_text_rewritten(fields, self._escape_quoted)
        *earlier, last = self._body["messages"]
        messages = list(map(self._escaped, earlier))
        if last["role"] == "assistant":
            # In the content of a prefill, the client writes control tokens on purpose.
            messages.append(self._escaped(last | {"content": ""}) | {"content": last.get("content")})
        else:
            messages.append(self._escaped(last))
        return fields | {"messages": messages}

    @functools.cached_property
    def mark(self) -> str:
        """The first that the chat has neither as a character nor spelled as in JSON."""
        present = set(_POSSIBLE_MARK.findall(all_text(self._body), concurrent=True))
        taken = {chr(int(one[2:], 16)) if one[1:] else one for one in present}
        for mark in MARKS:
            if mark not in taken:
                return mark
        raise RequestError("The request quotes control tokens, and holds every character that could escape them.")

    def _may_quote(self, value: JSON) -> bool:
        spelled = orjson.dumps(value)
        return len(spelled) > MAX_HINTED_BYTES or bool(self._patterns.hint.search(spelled))

    def _escaped(self, message: Message) -> Message:
        # Parts may be large pictures, or hold a token between them.
        if not isinstance(message.get("content"), list) and not self._may_quote(message):
            return message
        role = message["role"]
        quoted = _only(_QUOTED_FIELDS, message) if role in _AUTHORS else message
        own = {name: value for name, value in message.items() if name not in quoted}
        escaped = with_text_rewritten(own, self._escape_own) | with_text_rewritten(quoted, self._escape_quoted)
        if role == "assistant":
            escaped |= with_text_rewritten(_only(["content"], escaped), self._escape_reply)
        self._keep_parts_apart(escaped)
        return escaped

    def _escape_own(self, text: str) -> str:
        return self._escape(self._patterns.controls, text)

    def _escape_quoted(self, text: str) -> str:
        return self._escape(self._patterns.markup, text)

    def _escape(self, tokens: regex.Pattern[str], text: str) -> str:
        pieces = []
        copied = 0
        # One token may start inside another, which would be whole if only the outer one had a mark.
        for match in tokens.finditer(text, overlapped=True, concurrent=True):
            self.found.add(match[0])
            pieces.append(text[copied : match.start() + 1])
            copied = match.start() + 1
        return self.mark.join([*pieces, text[copied:]]) if pieces else text

    def _escape_reply(self, text: str) -> str:
        """A block such as `<think>` that opens a reply is its reasoning, which the template may drop."""
        block = _OPENING_BLOCK.match(text, concurrent=True)
        start = block.end() if block else 0
        return text[:start] + self._escape(self._patterns.in_replies, text[start:])

    def _keep_parts_apart(self, message: Message) -> None:
        """Some templates join a message's parts with nothing between, which could complete a token."""
        parts = message.get("content")
        if not isinstance(parts, list) or len(parts) < 2:
            return
        tokens = self._patterns.controls if message["role"] in _AUTHORS else self._patterns.markup
        joined = "".join(part["text"].strip() for part in parts if part["type"] == "text")
        found = tokens.findall(joined, concurrent=True)
        if found:
            self.found.update(found)
            message |= with_text_rewritten({"content": parts}, lambda text: text + self.mark)


def all_text(body: JSON) -> str:
    """Of all that a template may show, decoded."""
    texts: list[str] = []

    def collect(text: str) -> str:
        texts.append(text)
        return text

    with_text_rewritten(_only(("messages", *_SHOWN_FIELDS), body), collect)
    return "".join(texts)


def _only(names: Sequence[str], fields: JSON) -> JSON:
    return {name: fields[name] for name in names if name in fields}
