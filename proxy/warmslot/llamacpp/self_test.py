"""Proving, on a server that has just started, each feature that Warmslot relies on.

A changed field gives no error, and a restore can succeed, be reused, and still be wrong. So each proof looks at
what the server really evaluated.
"""

import asyncio
import contextlib
import itertools
import secrets
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from pathlib import Path

from warmslot.llamacpp import slot_blocks, wrapper
from warmslot.llamacpp.capabilities import Capabilities, Feature, Resume
from warmslot.llamacpp.client import Client
from warmslot.llamacpp.errors import ServerLostError, UnparsableReplyError, UpstreamError
from warmslot.llamacpp.slot_file import UnknownLayoutError
from warmslot.llamacpp.supervisor import Server
from warmslot.llamacpp.views import Progress
from warmslot.platform.files import link
from warmslot.plugin import JSON
from warmslot.tasks import until
from warmslot.text import common_length

PROOF_SECONDS = 900
"""A window of thousands of tokens can take minutes on a CPU."""
SHORT = 24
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
_TEXT = "The harbour froze early that year, and 17 ships lay waiting for the thaw. Nobody kept count. "
_MESSAGE = {"role": "user", "content": _TEXT}
_REPLY = "Yes it did"


class _DisprovedError(Exception):
    pass


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise _DisprovedError(otherwise)


def _parting(prompt: list[int], at: int) -> list[int]:
    """The start of a prompt, and four tokens with which it does not go on."""
    other = next(token for token in prompt if token != prompt[at])
    return prompt[:at] + [other] * 4


@dataclass
class _Outcome:
    content: str = ""
    generated: int = 0
    progress: list[Progress] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    timings: Progress | None = None

    @property
    def counts(self) -> Progress:
        if counts := self.timings or next(reversed(self.progress), None):
            return counts
        raise _DisprovedError("the server does not say how many tokens it reused")

    def read(self, event: JSON) -> bool:
        self.content += event.get("content", "")
        self.generated = event.get("tokens_predicted", self.generated)
        self.progress += filter(None, [Progress.of(event.get("prompt_progress"))])
        self.timings = Progress.of_timings(event.get("timings")) or self.timings
        for step in event.get("completion_probabilities", ()):
            self.logprobs += [top["logprob"] for top in step["top_logprobs"]]
        return False

    def gap_to(self, other: "_Outcome") -> float:
        pairs = zip(self.logprobs, other.logprobs, strict=False)
        return max((abs(ours - theirs) for ours, theirs in pairs), default=0.0)


class SelfTest:
    def __init__(self, server: Server, snapshots: Path, state: Path | None, length: int, *, is_wrapped: bool) -> None:
        """Snapshots are tried with `length` tokens, which must be more than any window of the model keeps.

        The trial's file goes in `snapshots`, or in the `state` folder if it does not fit there.
        """
        self._last_slot = server.props["total_slots"] - 1
        self._file = snapshots / f"probe-{secrets.token_hex(8)}"
        self._spare_file = (state or Path(tempfile.gettempdir())) / self._file.name
        self._length = length
        self._is_wrapped = is_wrapped
        self._server = server
        self._found = Capabilities(build=server.build)
        self.is_conclusive = True
        """False if a failure may have been the machine's, and so is not worth remembering."""

    @property
    def _client(self) -> Client:
        """A proof may crash the server, and its next process has a client of its own."""
        return self._server.client

    async def run(self) -> Capabilities:
        if await self._failure(lambda: self._client.overwrite(None)):
            return replace(self._found, generates=False)
        proofs: dict[Feature, Callable[[], Awaitable[None]]] = {
            Feature.PROGRESS: self._progress,
            Feature.SLOT_STATES: self._slot_states,
            Feature.PINS: self._pins,
            Feature.RAW_REPLIES: self._raw_replies,
            Feature.EXACT_PROMPTS: self._exact_prompts,
            Feature.SNAPSHOTS: self._snapshots,
        }
        for feature, proof in proofs.items():
            if cause := await self._failure(proof):
                self._found = replace(self._found, lost={**self._found.lost, feature: cause})
        if self._found.has(Feature.PINS) and not self._found.snapshots:
            await self._failure(self._try_resuming)
        return self._found

    async def _failure(self, proof: Callable[[], Awaitable[object]]) -> str | None:
        try:
            async with asyncio.timeout(PROOF_SECONDS):
                await until(lambda: self._server.up or bool(self._server.failure))
                await proof()
        except _DisprovedError as error:
            return str(error)
        except UpstreamError as error:
            self.is_conclusive &= error.status != HTTPStatus.SERVICE_UNAVAILABLE
            return f"the server answers {error.status}, {error.message[:200]!r}"
        except (LookupError, TypeError) as error:
            return f"the server's answer has an unknown form ({error!r})"
        except (ServerLostError, OSError) as error:
            self.is_conclusive = False
            await self._server.confirm()
            return f"it could not be tried: {str(error) or 'the server took too long'}"
        return None

    async def _progress(self) -> None:
        outcome = await self._ask(None, prompt=_TEXT)
        _require(outcome.progress, "the server does not report its progress through a prompt")
        last = outcome.progress[-1]
        is_true = last.is_done and (last.total, last.cached) == (outcome.counts.total, outcome.counts.cached)
        _require(is_true, "the progress that the server reports disagrees with its `timings`")

    async def _slot_states(self) -> None:
        ids = [view.id for view in await self._client.slots()]
        _require(ids == list(range(self._last_slot + 1)), "`/slots` does not list the slots")

    async def _pins(self) -> None:
        if not self._last_slot:
            return
        await self._client.overwrite(self._last_slot)
        _require(await self._stay_apart({"prompt": _TEXT.strip()}, {"prompt": f"{_TEXT}So"}), "`id_slot` is ignored")
        with contextlib.suppress(UpstreamError):  # A template may refuse any chat, and that is no fault of pins.
            chat = {"messages": [_MESSAGE]}
            _require(await self._stay_apart(chat, chat), "`id_slot` is ignored in a chat")
        await self._client.overwrite(self._last_slot)

    async def _stay_apart(self, first: JSON, second: JSON) -> bool:
        """Left to itself, the server would send the second request to the slot that holds the first."""
        held = (await self._ask(0, **first)).counts.total
        return (await self._ask(self._last_slot, **second)).counts.cached < held / 2

    async def _raw_replies(self) -> None:
        _require(self._found.has(Feature.SLOT_STATES), "it needs `slot_states`")
        # The grammar keeps a model from stopping at once, or inside a character.
        outcome = await self._ask(0, prompt=f"So: {_TEXT}", n_predict=2, grammar=f'root ::= "{_REPLY}"')
        replies = {(view.raw_reply, view.reply_tokens(outcome.counts.total)) for view in await self._client.slots()}
        _require((outcome.content, outcome.generated) in replies, "`/slots` does not show a finished reply")

    async def _exact_prompts(self) -> None:
        _require(self._is_wrapped, "the chat template is not one piece of Jinja source, so it can't be wrapped")
        # The server parses a reply together with the generation prompt, so that must be the template's own.
        history = "{{ a }}\n"
        opening = await self._generation_prompt()
        chat = {"messages": [_MESSAGE], "chat_template_kwargs": {wrapper.HISTORY: history, wrapper.OPENING: opening}}
        text = (await self._client.post("/apply-template", chat))["prompt"]
        _require(text == history + opening, "the server does not render the text that it is given")
        tokens = await self._client.post("/tokenize", {"content": text, "add_special": True})
        evaluated = (await self._ask(0, **chat)).counts.total
        _require(evaluated == len(tokens["tokens"]), "the server does not evaluate the text that it is given")

    async def _generation_prompt(self) -> str:
        chats = [{"messages": [_MESSAGE], "add_generation_prompt": adds} for adds in (True, False)]
        whole, bare = [(await self._client.post("/apply-template", chat))["prompt"] for chat in chats]
        return str(whole[common_length(whole, bare) :])

    async def _snapshots(self) -> None:
        _require(self._found.has(Feature.PINS), "it needs `pins`")
        try:
            await self._try_snapshots()
            self._found = replace(self._found, blocks=not await self._failure(self._blocks))
        finally:
            self._file.unlink(missing_ok=True)
            self._spare_file.unlink(missing_ok=True)
        await until(lambda: self._server.up or bool(self._server.failure))
        await self._client.overwrite(0)

    async def _blocks(self) -> None:
        """A file whose cells have been moved means the same only if we have read its layout right."""
        _, longer, *_ = await self._prompts()
        whole = await self._score(longer, restore=True)
        try:
            await asyncio.to_thread(slot_blocks.rearrange, self._file, self._spare_file.parent)
        except UnknownLayoutError as error:
            raise _DisprovedError(str(error)) from None
        joined = await self._score(longer, restore=True)
        _require(joined.counts.cached == whole.counts.cached, "a joined file is not reused")
        _require(joined.gap_to(whole) <= ORDER_TOLERANCE, "a joined file gives other log probabilities")

    async def _try_snapshots(self) -> None:
        prompt, longer, *_ = await self._prompts()
        # No checkpoint is made during a reply, so its tokens are all that these two differ in.
        generated = (await self._score(prompt, cold=True, n_predict=1 + REPLY_TOKENS, ignore_eos=True)).generated
        longer_size = await self._save()
        cold = await self._score(prompt, cold=True)
        size = await self._save()
        live = await self._score(longer)
        restored = await self._score(longer, restore=True)
        _require(min(live.counts.cached, restored.counts.cached) >= len(prompt), "a restored slot is not reused")
        _require(await self._agree(restored, live), "a restored slot gives other log probabilities than a live one")

        saved = await self._try_resuming_restored()
        token_bytes = max(longer_size - size, 0) / max(generated - 1, 1)
        checkpoints = {one.processed for one in cold.progress if 0 < one.processed < len(prompt)}
        states = 1 + min(len(checkpoints), 2) * (saved is Resume.CHECKPOINTS)
        state_bytes = max(round(size - len(prompt) * token_bytes), 0) // states
        self._found = replace(self._found, saved=saved, token_bytes=token_bytes, state_bytes=state_bytes)

    async def _try_resuming_restored(self) -> Resume:
        """From where a restored slot goes on, and scores as a live one does."""
        _, _, near_end, near_start = await self._prompts()
        end = await self._score(near_end, restore=True)
        start = await self._score(near_start, restore=True)
        live_end, live_start = await self._try_resuming(end.counts.cached)
        if self._found.live is Resume.END:
            return Resume.END
        # Nothing that Warmslot could send would keep the server from such a rewind.
        is_wrong = start.counts.cached >= SHORT and not await self._agree(start, live_start)
        _require(not is_wrong, "a restored slot is rewound into state that it lacks, as happens with --swa-full")
        return self._resume(end if await self._agree(end, live_end) else None, start)

    async def _try_resuming(self, restored_reuse: int = 0) -> tuple[_Outcome, _Outcome]:
        """On a live slot. The prompt is evaluated in one call, or a checkpoint would lie at each call's end."""
        prompt, _, near_end, near_start = await self._prompts()
        await self._score(prompt, cold=True)
        end = await self._score(near_end)
        if 0 < restored_reuse < end.counts.cached:
            # A restored slot goes back to a checkpoint. Scores depend on the batch, so this one must go as far back.
            await self._score(_parting(near_end, restored_reuse))
            end = await self._score(near_end)
        start = await self._score(near_start)
        self._found = replace(self._found, live=self._resume(end, start))
        return end, start

    async def _agree(self, restored: _Outcome, live: _Outcome) -> bool:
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
        words: list[int] = (await self._client.post("/tokenize", {"content": _TEXT}))["tokens"]
        longer = [words[(index + index // len(words)) % len(words)] for index in range(self._length + 4)]
        return [longer[:-4], longer, _parting(longer, -6), _parting(longer, SHORT)]

    def _resume(self, near_end: _Outcome | None, near_start: _Outcome | None) -> Resume:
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
            answer = await self._client.post("/slots/0?action=save", {"filename": self._file.name})
        except UpstreamError as error:
            if error.status == HTTPStatus.INTERNAL_SERVER_ERROR:
                return 0
            raise
        size = int(answer["n_written"])
        return size if size and self._file.stat().st_size == size else 0

    async def _score(
        self, prompt: list[int], *, restore: bool = False, cold: bool = False, **fields: object
    ) -> _Outcome:
        if restore or cold:
            await self._client.overwrite(0)
        if restore:
            await self._client.post("/slots/0?action=restore", {"filename": self._file.name})
        return await self._ask(0, prompt=prompt, n_probs=4, **fields)

    async def _ask(self, slot: int | None, **fields: object) -> _Outcome:
        outcome = _Outcome()
        body = {"n_predict": 1, "temperature": 0, "stream": True, **self._found.fields_for(slot)}
        with contextlib.suppress(UnparsableReplyError):  # One token need not be a well-formed reply.
            path = "/v1/chat/completions" if "messages" in fields else "/completion"
            await self._client.stream(path, body | fields, outcome.read)
        return outcome
