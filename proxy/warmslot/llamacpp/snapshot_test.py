"""The part of the self-test that saves and restores a slot, and finds from where a state can go on."""

import asyncio
import itertools
import secrets
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path

from warmslot.checksums import digest
from warmslot.llamacpp import slot_blocks
from warmslot.llamacpp.capabilities import Capabilities, Resume
from warmslot.llamacpp.errors import UpstreamError
from warmslot.llamacpp.proofs import TEXT, DisprovedError, Outcome, require
from warmslot.llamacpp.slot_file import UnknownLayoutError
from warmslot.llamacpp.supervisor import Server
from warmslot.platform.files import link

SHORT = 24
"""Tokens that a prompt shares with one that parts from it near its start."""

REPLY_TOKENS = 8
CHECKPOINT_TOKENS = 8
"""The server makes a checkpoint within this many tokens of a prompt's end."""
TOLERANCE = 0.02
"""How far a log probability may move. The batches are the same in both runs, so only noise is allowed for."""
NOISE_MARGIN = 2
"""Or this many times as far as a live slot's own do. Quantized weights magnify the order of cells into gaps of 0.1."""
NOISE_REWINDS = (12, 28)
ORDER_TOLERANCE = 1.0
"""With all cells in another order. That noise is hard to measure, and a K beside another cell's V is off by more."""


def _parting(prompt: list[int], at: int) -> list[int]:
    """The start of a prompt, and four tokens with which it does not go on."""
    other = next(token for token in prompt if token != prompt[at])
    return prompt[:at] + [other] * 4


class SnapshotTest:
    def __init__(
        self, server: Server, ask: Callable[..., Awaitable[Outcome]], snapshots: Path, state: Path | None, length: int
    ) -> None:
        """`length` is in tokens, and must be more than any window of the model keeps.

        The trial's file goes in `snapshots`, or in the `state` folder if it does not fit there.
        """
        self._server = server
        self._ask = ask
        self._file = snapshots / f"probe-{secrets.token_hex(8)}"
        self._spare_file = (state or Path(tempfile.gettempdir())) / self._file.name
        self._length = length
        self.found = Capabilities()
        """The resume points and the sizes of a snapshot, as far as they have been tried."""

    async def prove_restores(self) -> None:
        prompt, longer, *_ = await self._prompts()
        # No checkpoint is made during a reply, so its tokens are all that these two differ in.
        generated = (await self._score(prompt, cold=True, n_predict=1 + REPLY_TOKENS, ignore_eos=True)).generated
        longer_size = await self._save()
        cold = await self._score(prompt, cold=True)
        size = await self._save()
        live = await self._score(longer)
        restored = await self._score(longer, restore=True)
        require(min(live.counts.cached, restored.counts.cached) >= len(prompt), "a restored slot is not reused")
        require(await self._agree(restored, live), "a restored slot gives other log probabilities than a live one")

        saved = await self._try_resuming_restored()
        token_bytes = max(longer_size - size, 0) / max(generated - 1, 1)
        checkpoints = {one.processed for one in cold.progress if 0 < one.processed < len(prompt)}
        states = 1 + min(len(checkpoints), 2) * (saved is Resume.CHECKPOINTS)
        state_bytes = max(round(size - len(prompt) * token_bytes), 0) // states
        self.found = replace(self.found, saved=saved, token_bytes=token_bytes, state_bytes=state_bytes)

    async def prove_blocks(self) -> None:
        """A file whose cells have been moved means the same only if we have read its layout right."""
        _, longer, *_ = await self._prompts()
        whole = await self._score(longer, restore=True)
        try:
            outline = await asyncio.to_thread(slot_blocks.rearrange, self._file, self._spare_file.parent)
        except UnknownLayoutError as error:
            raise DisprovedError(str(error)) from None
        joined = await self._score(longer, restore=True)
        require(joined.counts.cached == whole.counts.cached, "a joined file is not reused")
        require(joined.gap_to(whole) <= ORDER_TOLERANCE, "a joined file gives other log probabilities")
        tables = [(table.header.hex(), table.lanes, table.item) for table in outline.tables]
        self.found = replace(self.found, file_layout=digest(outline.cell_size, tables))

    def remove_files(self) -> None:
        self._file.unlink(missing_ok=True)
        self._spare_file.unlink(missing_ok=True)

    async def _try_resuming_restored(self) -> Resume:
        """From where a restored slot goes on, and scores as a live one does."""
        _, _, near_end, near_start = await self._prompts()
        end = await self._score(near_end, restore=True)
        start = await self._score(near_start, restore=True)
        live_end, live_start = await self.try_resuming(end.counts.cached)
        if self.found.live is Resume.END:
            return Resume.END
        # Nothing that Warmslot could send would keep the server from such a rewind.
        is_wrong = start.counts.cached >= SHORT and not await self._agree(start, live_start)
        require(not is_wrong, "a restored slot is rewound into state that it lacks, as happens with --swa-full")
        return self._resume(end if await self._agree(end, live_end) else None, start)

    async def try_resuming(self, restored_reuse: int = 0) -> tuple[Outcome, Outcome]:
        """On a live slot. The prompt is evaluated in one call, or a checkpoint would lie at each call's end."""
        prompt, _, near_end, near_start = await self._prompts()
        await self._score(prompt, cold=True)
        end = await self._score(near_end)
        if 0 < restored_reuse < end.counts.cached:
            # A restored slot goes back to a checkpoint. Scores depend on the batch, so this one must go as far back.
            await self._score(_parting(near_end, restored_reuse))
            end = await self._score(near_end)
        start = await self._score(near_start)
        self.found = replace(self.found, live=self._resume(end, start))
        return end, start

    async def _agree(self, restored: Outcome, live: Outcome) -> bool:
        gap = restored.gap_to(live)
        return gap <= TOLERANCE or gap <= NOISE_MARGIN * await self._noise()

    async def _noise(self) -> float:
        """How far one prompt's scores move in a live slot, when its end is evaluated again in other batches."""
        prompt, *_ = await self._prompts()
        outcomes = [await self._score(prompt, cold=True)]
        for tokens in NOISE_REWINDS:
            await self._score(_parting(prompt, -tokens))
            outcomes.append(await self._score(prompt))
        return max(one.gap_to(other) for one, other in itertools.combinations(outcomes, 2))

    async def _prompts(self) -> list[list[int]]:
        """A prompt, one that goes on from it, and two that part from it: near its end, and near its start."""
        words: list[int] = (await self._server.client.post("/tokenize", {"content": TEXT}))["tokens"]
        longer = [words[(index + index // len(words)) % len(words)] for index in range(self._length + 4)]
        return [longer[:-4], longer, _parting(longer, -6), _parting(longer, SHORT)]

    def _resume(self, near_end: Outcome | None, near_start: Outcome | None) -> Resume:
        if near_end and near_start and near_start.counts.cached >= SHORT:
            return Resume.ANYWHERE
        is_reused = near_end and near_end.counts.cached >= self._length - CHECKPOINT_TOKENS
        return Resume.CHECKPOINTS if is_reused else Resume.END

    async def _save(self) -> int:
        """The snapshots' folder is in memory, of which a container may have very little."""
        if size := await self._saved_size():
            return size
        self._file.unlink(missing_ok=True)
        self._spare_file.touch(0o600)
        link(self._file, self._spare_file)
        if size := await self._saved_size():
            return size
        raise OSError(f"no snapshot could be written to {self._file.parent} or {self._spare_file.parent}")

    async def _saved_size(self) -> int:
        """0 if the file is not whole. For a full file system, some builds answer 500 and others report success."""
        try:
            answer = await self._server.client.post("/slots/0?action=save", {"filename": self._file.name})
        except UpstreamError as error:
            if error.status == HTTPStatus.INTERNAL_SERVER_ERROR:
                return 0
            raise
        size = int(answer["n_written"])
        return size if size and self._file.stat().st_size == size else 0

    async def _score(
        self, prompt: list[int], *, restore: bool = False, cold: bool = False, **fields: object
    ) -> Outcome:
        if restore or cold:
            await self._server.client.overwrite(0)
        if restore:
            await self._server.client.post("/slots/0?action=restore", {"filename": self._file.name})
        return await self._ask(0, prompt=prompt, n_probs=4, **fields)
