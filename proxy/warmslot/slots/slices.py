"""Slices: the start of a prompt, up to a cut, as a prompt of its own."""

import bisect
import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from warmslot.llamacpp.capabilities import Capabilities
from warmslot.llamacpp.client import Client
from warmslot.llamacpp.errors import ServerLostError, UnparsableReplyError
from warmslot.llamacpp.views import Progress
from warmslot.plugin import JSON, Request
from warmslot.prefix.media import TAG, WEIGHT
from warmslot.prefix.prefix import Prefix
from warmslot.prompts.media import Media
from warmslot.prompts.model import ServedModel
from warmslot.scheduler.state import Action, Cut

MEDIA = re.compile(TAG.pattern.encode() + WEIGHT)
"""An image or a sound, in the text of a `Prefix`."""


@dataclass(frozen=True, slots=True)
class Slice:
    prompt: str | list[int] | JSON
    """As the server takes it."""

    content: Prefix
    """As the scheduler knows it."""

    async def evaluate(
        self,
        client: Client,
        slot: int,
        capabilities: Capabilities,
        on_progress: Callable[[Progress], object] = lambda progress: None,
        *,
        reuse: bool,
    ) -> list[Progress]:
        """Have the server evaluate it, with no reply. Returns the server's reports of its progress."""
        reports = []

        def follow(event: JSON) -> bool:
            if progress := progress_in(event):
                reports.append(progress)
                on_progress(progress)
            return False

        body: JSON = {
            "prompt": self.prompt,
            "n_predict": 0,
            "stream": True,
            "cache_prompt": reuse,
            "n_cache_reuse": 0,
            "response_fields": ["timings"],
            **capabilities.fields_for(slot),
        }
        if self.content.adapters:
            body["lora"] = self.content.adapters
        with contextlib.suppress(UnparsableReplyError):  # It samples a token all the same, maybe half a character.
            await client.stream("/completion", body, follow)
        if not (reports and reports[-1].is_done):
            raise ServerLostError("its prefill broke off")
        return reports


@dataclass
class _Run:
    """Text between media, which the server tokenizes by itself."""

    ids: list[int]

    ends: list[int]
    """Where in the prompt each token ends."""


class Slicer:
    def __init__(self, request: Request, content: Prefix, model: ServedModel) -> None:
        self._request = request
        self._content = content
        self._model = model
        self._media = list(MEDIA.finditer(content.text)) if content.media_tokens else []
        self._runs: dict[int, _Run] = {}

    async def token_ends(self) -> list[int]:
        """Where each token ends, up to the first image."""
        return (await self._run(0)).ends

    async def up_to(self, cut: Cut) -> Slice | None:
        """None if the cut is one to save at, and no whole token lies before it."""
        if cut.tokens:
            return await self._first(cut.tokens)
        if cut.action is Action.SAVE:
            return await self._common_to_all(cut.length)
        return self.text(cut.length)

    def text(self, length: int) -> Slice:
        """It needs no call to the tokenizer, but its last token may differ from the whole prompt's."""
        text = self._content.text[:length]
        if self._media:
            text = text.replace(WEIGHT, b"")
        decoded = text.decode(errors="ignore")
        prompt = Media.of(self._request.body).native_prompt(decoded, self._model.renderer.marker)
        return Slice(prompt, self._model.counts.content(self._request, decoded))

    async def _first(self, count: int) -> Slice:
        """Token ids spare the server from tokenizing a long prompt again for each step."""
        run = await self._run(0)
        text = self._content.text[: run.ends[count - 1]]
        return Slice(run.ids[:count], replace(self._content, text=text, tokens=count, media_tokens=0, tail=0))

    async def _common_to_all(self, length: int) -> Slice | None:
        """The longest slice that every prompt which shares `length` bytes starts with, token for token.

        What follows those bytes may join their last token, so that one is left out.
        """
        start = max((media.end() for media in self._media if media.end() <= length), default=0)
        ends = (await self._run(start)).ends
        count = bisect.bisect_right(ends, length) - 1
        if start:  # Token ids can't stand for an image.
            return self.text(ends[count - 1] if count > 0 else start)
        return await self._first(count) if count > 0 else None

    async def _run(self, start: int) -> _Run:
        if start not in self._runs:
            self._runs[start] = await self._tokenize(start)
        return self._runs[start]

    async def _tokenize(self, start: int) -> _Run:
        end = min((media.start() for media in self._media if media.start() >= start), default=None)
        text = self._content.text[start:end]
        body: JSON = {"content": text.decode(), "add_special": not start, "with_pieces": True}
        answer = await self._model.post("/tokenize", body)
        run = _Run(ids=[], ends=[])
        at = 0
        for token in answer["tokens"]:
            piece = token["piece"]
            at = _past(text, at, piece.encode() if isinstance(piece, str) else bytes(piece))
            run.ids.append(token["id"])
            run.ends.append(start + at)
        return run


def progress_in(event: JSON) -> Progress | None:
    """A server that reports no progress still counts the prompt in its timings."""
    return Progress.of(event.get("prompt_progress")) or Progress.of_timings(event.get("timings"))


def _past(text: bytes, at: int, piece: bytes) -> int:
    """Where a token ends. Tokenizers add a start token and spaces that the text lacks, and drop some characters."""
    if text.startswith(piece, at):
        return at + len(piece)
    piece = piece.lstrip(b" ")
    found = text.find(piece, at, at + len(piece) + 16)
    return at if found < 0 else found + len(piece)
