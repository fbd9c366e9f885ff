"""Prompts that are the start of a longer one, token for token."""

import bisect
import itertools
import re
from dataclasses import dataclass, replace

from warmslot.plugin import JSON, Message, Prompt, Request, text_of
from warmslot.prefix.media import TAG, WEIGHT
from warmslot.prefix.prefix import Prefix
from warmslot.prompts.media import Media
from warmslot.prompts.model import ServedModel
from warmslot.slots.prefill import Slice

SOUGHT_CHARS = 200
_MEDIA = re.compile(TAG.pattern.encode() + WEIGHT)


@dataclass
class _Run:
    """Text between media, which the server tokenizes by itself."""

    start: int
    end: int
    ids: list[int]
    ends: list[int]
    """Where in the prompt each token ends."""


class Cutter:
    def __init__(self, request: Request, content: Prefix, model: ServedModel) -> None:
        self._request = request
        self._content = content
        self._model = model
        self._media = [found.span() for found in _MEDIA.finditer(content.text)] if content.media_tokens else []
        self._first: _Run | None = None

    async def tokens(self) -> list[int]:
        """Where each token ends, up to the first image."""
        self._first = self._first or await self._run(0)
        return self._first.ends

    async def first(self, count: int) -> Slice:
        """Token ids spare the server from tokenizing a long prompt again for each step."""
        ends = await self.tokens()
        assert self._first
        content = replace(
            self._content, text=self._content.text[: ends[count - 1]], tokens=count, media_tokens=0, tail=0
        )
        return Slice(self._first.ids[:count], content)

    async def before(self, length: int) -> Slice | None:
        """The longest that any prompt which shares `length` bytes starts with.

        What follows those bytes may join their last token, so that one is left out.
        """
        start = max((end for _, end in self._media if end <= length), default=0)
        if not start:
            count = bisect.bisect_right(await self.tokens(), length) - 1
            return await self.first(count) if count > 0 else None
        ends = (await self._run(start)).ends
        end = [start, start, *ends][bisect.bisect_right(ends, length)]
        text = self._content.text[:end].replace(WEIGHT, b"").decode(errors="ignore")
        prompt = Media.of(self._request.body).native_prompt(text, self._model.renderer.marker)
        return Slice(prompt, self._model.counts.content(self._request, text))

    async def _run(self, start: int) -> _Run:
        end = min((at for at, _ in self._media if at >= start), default=len(self._content.text))
        text = self._content.text[start:end]
        body: JSON = {"content": text.decode(), "add_special": not start, "with_pieces": True}
        tokens = (await self._model.post("/tokenize", body))["tokens"]
        pieces = (one["piece"].encode() if isinstance(one["piece"], str) else bytes(one["piece"]) for one in tokens)
        _, *ends = itertools.accumulate(pieces, lambda at, piece: _past(text, at, piece), initial=0)
        return _Run(start, end, [one["id"] for one in tokens], [start + at for at in ends])


def _past(text: bytes, at: int, piece: bytes) -> int:
    """Tokenizers add a start token and spaces that the text lacks, and drop some of its characters."""
    if text.startswith(piece, at):
        return at + len(piece)
    piece = piece.lstrip(b" ")
    found = text.find(piece, at, at + len(piece) + 16)
    return at if found < 0 else found + len(piece)


def system_length(request: Request, prompt: Prompt) -> int:
    """The bytes up to the end of the system prompt's own text. 0 if there is none, or it can't be found."""
    system = _system_messages(request)
    ending = text_of(system[-1]).strip()[-SOUGHT_CHARS:] if system else ""
    before, found, _ = prompt.history.partition(ending) if ending else ("", "", "")
    return len((before + found).encode()) if found else 0


def preamble_ends(request: Request, prompt: Prompt) -> tuple[int, ...]:
    """In bytes: the start of the first message that is no system prompt, and of a system prompt that follows tools."""
    system = _system_messages(request)
    first = next(iter(request.messages[len(system) :]), None)
    if not first or not (system or request.body.get("tools")):
        return ()
    # A short message, such as "Hi", may also stand in the system prompt or the tools, so the search starts after them.
    text, start = prompt.history.encode(), system_length(request, prompt)
    tools = max((text.find(tool["function"]["name"].encode()) for tool in request.body.get("tools") or ()), default=0)
    opening = text.find(text_of(system[0]).strip()[:SOUGHT_CHARS].encode()) if system else 0
    said = text_of(first).strip()[:SOUGHT_CHARS].encode()
    places = [text.find(said, max(start, tools)) if said else -1, text.find(b"<__media:")]
    end = min((place for place in places if place >= 0), default=start)
    return (opening, end) if 0 < tools < opening else (end,)


def _system_messages(request: Request) -> list[Message]:
    return list(itertools.takewhile(lambda message: message["role"] in ("system", "developer"), request.messages))
