"""Adds the passages of a folder that best match each question, found with one of Warmslot's embedding models.

models:
  chat:
    plugins:
      retrieval: {path: ./retrieval.py, folder: ./handbook}

Everyone who may ask that model can read the folder's `.md` and `.txt` files.
"""

import asyncio
import hashlib
import textwrap
from pathlib import Path

import numpy as np
from charset_normalizer import from_path
from pydantic import PositiveInt

from warmslot.plugin import ConfigPath, Erasure, Plugin, Request, ScopedCache, Settings, hook, text_of

PASSAGE_CHARS = 800
QUESTION_CHARS = 2000
REMEMBERED_CHARS = 32 * 1024**2


class RetrievalSettings(Settings):
    folder: ConfigPath
    passages: PositiveInt = 3
    model: str = ""
    """By default, the first one that embeds."""


class Retrieval(Plugin):
    settings: RetrievalSettings
    hook_seconds = 600  # The first request waits while the folder is embedded.

    def setup(self) -> None:
        self._files: dict[Path, float] = {}
        self._vectors: dict[str, np.ndarray] = {}
        self._indexing = asyncio.Lock()
        # An old question must get its old passages, even if the folder has changed, or the prompt loses its prefix.
        self._found = ScopedCache[tuple[str, bytes], str](REMEMBERED_CHARS, len)
        if not self.settings.folder.is_dir():
            raise NotADirectoryError(self.settings.folder)

    @hook
    async def request_started(self, request: Request) -> None:
        """The chat model is not loaded yet, so even if only one model fits, they swap just once."""
        questions = [one for one in request.messages if one["role"] == "user" and text_of(one).strip()]
        texts = [text_of(question)[-QUESTION_CHARS:] for question in questions]
        keys = {text: (request.scope, hashlib.sha256(text.encode()).digest()) for text in texts}
        found = {text: self._found.get(key) for text, key in keys.items()}
        if new := [text for text in found if not found[text]]:
            for text, passages in zip(new, await self.search(request, new), strict=False):
                found[text] = self._found[keys[text]] = passages
        for question, text in zip(questions, texts, strict=True):
            if added := found[text]:
                is_text = isinstance(question["content"], str)
                question["content"] += added if is_text else [{"type": "text", "text": added}]

    @hook
    def forget(self, erasure: Erasure) -> None:
        self._found.forget(erasure)

    async def search(self, request: Request, questions: list[str]) -> list[str]:
        """The text to add to each question. There is none while the folder is empty."""
        async with self._indexing:
            await self.index(request)
        if not self._vectors:
            return []
        passages, vectors = zip(*self._vectors.items(), strict=True)
        asked = await self.embed(request, questions, model=self.settings.model, truncate=True)
        scores = await asyncio.to_thread(np.inner, asked, vectors)
        best = np.argsort(-scores, kind="stable")[:, : self.settings.passages]
        return ["\n\nThese passages may help:\n\n" + "\n\n".join(passages[at] for at in row) for row in best]

    async def index(self, request: Request) -> None:
        """Embed the passages that are new."""
        files = await asyncio.to_thread(files_in, self.settings.folder)
        if files != self._files:
            passages = await asyncio.to_thread(passages_of, sorted(files))
            new = [passage for passage in passages if passage not in self._vectors]
            embedded = await self.embed(request, new, model=self.settings.model, truncate=True)
            vectors = self._vectors | dict(zip(new, map(np.array, embedded), strict=True))
            self._vectors = {passage: vectors[passage] for passage in passages}
            self._files = files


def files_in(folder: Path) -> dict[Path, float]:
    return {
        path: path.stat().st_mtime for path in folder.rglob("*") if path.suffix in (".md", ".txt") and path.is_file()
    }


def passages_of(files: list[Path]) -> list[str]:
    passages = []
    for path in files:
        text = str(from_path(path).best() or "").replace("\r\n", "\n")
        for paragraph in text.split("\n\n"):
            passages += [f"[{path.name}] {piece}" for piece in textwrap.wrap(paragraph, PASSAGE_CHARS)]
    return passages
