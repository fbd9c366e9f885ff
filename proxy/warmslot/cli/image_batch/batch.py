"""Keeping every slot busy until each image has a result."""

import asyncio
import base64
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from warmslot.cli.image_batch import files
from warmslot.cli.image_batch.askers import Asker
from warmslot.cli.image_batch.results import Results
from warmslot.errors import RequestError, SetupError
from warmslot.plugin import JSON, Message

SPARE_JOBS = 1
"""So that the next image is ready when a slot comes free."""
RETRIES = 8
MAX_PAUSE_SECONDS = 30
_BUSY = (429, 503)
_HOPELESS = (401, 403, 404, *_BUSY)


class Batch:
    def __init__(self, asker: Asker, results: Results, prompt: str, advance: Callable[[], None]) -> None:
        self.counts: Counter[str] = Counter()
        self._asker = asker
        self._results = results
        self._prompt = prompt
        self._advance = advance

    async def run(self, images: Sequence[Path], jobs: int | None) -> None:
        waiting = iter(images)
        try:
            async with asyncio.TaskGroup() as group:
                for _ in images[: jobs or self._asker.slots + SPARE_JOBS]:
                    group.create_task(self._work_through(waiting))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _work_through(self, images: Iterator[Path]) -> None:
        for file in images:
            outcome = await self._describe(file)
            self.counts[outcome] += 1
            self._advance()

    async def _describe(self, file: Path) -> str:
        digest = None
        try:
            data, digest = await asyncio.to_thread(_load, file)
            if self._results.has(file, digest):
                return "skipped"
            self._results.add(file, digest, await self._ask(data))
        except RequestError as error:
            # These are no fault of the file's, and every other would meet them too.
            if error.status in _HOPELESS or error.code == "no_vision":
                raise SetupError(error.message) from None
            message = error.message.replace("`messages[0].content[0].image_url`", "The file")
            self._results.add(file, digest, {"error": {"message": message, "code": error.code}})
            return "failed"
        return "described"

    async def _ask(self, data: bytes) -> JSON:
        question = _question(data, self._prompt)
        for attempt in range(RETRIES):
            try:
                return await self._asker.ask(question)
            except RequestError as error:
                if error.status not in _BUSY:
                    raise
            await asyncio.sleep(min(2**attempt, MAX_PAUSE_SECONDS))
        return await self._asker.ask(question)


def _load(file: Path) -> tuple[bytes, str]:
    data = files.read(file)
    return data, hashlib.sha256(data).hexdigest()


def _question(data: bytes, prompt: str) -> Message:
    image = {"url": f"data:image/*;base64,{base64.b64encode(data).decode()}"}
    return {"role": "user", "content": [{"type": "image_url", "image_url": image}, {"type": "text", "text": prompt}]}
