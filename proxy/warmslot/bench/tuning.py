"""Timing one kind of request on servers started with different flags, and then trying drafts."""

import base64
import io
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from warmslot.bench.cases import CASES, DRAFTING
from warmslot.bench.comparison import Agenda, compare
from warmslot.bench.lineup import Entry, gains_by_drafting, losses_by_drafting
from warmslot.bench.report import remarks_on_drafting
from warmslot.bench.search import Choice
from warmslot.bench.servers import Subject, bare_server
from warmslot.errors import RequestError, SetupError
from warmslot.llamacpp.flags import (
    BATCH_FLAGS,
    BATCH_THREAD_FLAGS,
    FLASH_ATTENTION_FLAGS,
    MICRO_BATCH_FLAGS,
    THREAD_FLAGS,
)
from warmslot.llamacpp.supervisor import Server
from warmslot.plugin import JSON

IMAGE_ROOM = 4096
_TUNED = (*THREAD_FLAGS, *BATCH_THREAD_FLAGS, *BATCH_FLAGS, *MICRO_BATCH_FLAGS)
_TEXT = "The ferry left at dawn with forty crates of pears, two bicycles and a piano that nobody had ordered. "


@dataclass(frozen=True, kw_only=True)
class Tuner:
    subject: Subject
    prompt_tokens: int
    reply_tokens: int
    image: bytes | None
    repeats: int
    report: Callable[[Choice, str], None]

    async def measure(self, choice: Choice) -> float | None:
        try:
            async with bare_server(self.subject, self._flags(choice)) as server:
                body = await self._body(server)
                await server.client.overwrite(None, prompt=_TEXT)
                seconds = statistics.median([await _time(server, body) for _ in range(self.repeats)])
        except (SetupError, RequestError) as error:
            self.report(choice, f"failed: {error}")
            return None
        self.report(choice, f"{seconds:.3f} s")
        return seconds

    def _flags(self, choice: Choice) -> list[str]:
        context = self.prompt_tokens + self.reply_tokens + 64 + IMAGE_ROOM * bool(self.image)
        flags = ["--parallel", "1", "--ctx-size", str(context), "--cache-ram", "0"]
        return [*flags, *untuned(self.subject.flags), *words(choice)]

    async def _body(self, server: Server) -> JSON:
        sample = (await server.client.post("/tokenize", {"content": _TEXT * 2}))["tokens"]
        prompt = (sample * (self.prompt_tokens // len(sample) + 1))[: self.prompt_tokens]
        if self.image:
            text = (await server.client.post("/detokenize", {"tokens": prompt}))["content"]
            marker = server.props.get("media_marker", "<__media__>")
            prompt = {"prompt_string": marker + text, "multimodal_data": [base64.b64encode(self.image).decode()]}
        # The reply repeats one token, since any other might end it, or not be text.
        reply = {"n_predict": self.reply_tokens, "logit_bias": [[sample[1], 1000]], "temperature": 0}
        return {"prompt": prompt, "cache_prompt": False, **reply}


@dataclass(frozen=True)
class DraftingVerdict:
    remarks: list[str]

    args: Sequence[str] = ()
    """The setting, if it gained in one case and lost in none."""

    @classmethod
    def of(cls, entries: Sequence[Entry]) -> "DraftingVerdict":
        if failure := next((entry.failure for entry in entries if entry.failure), None):
            return cls([f"Drafting could not be measured: {failure}"])
        if not gains_by_drafting(entries):
            return cls(["Drafting from n-grams was not clearly faster."])
        remarks = list(remarks_on_drafting(entries))
        if losses_by_drafting(entries):
            return cls([*remarks, "Add that setting if most of your work is of the faster kind."])
        return cls(remarks, DRAFTING.split())


async def try_drafting(
    subject: Subject, args: list[str], seconds: float, show: Callable[[str, int, int], None]
) -> DraftingVerdict:
    """Run the cases of `warmslot bench` that drafts may help, with `args` in place of the subject's own."""
    tuned = replace(subject, config=subject.config.model_copy(update={"args": args}))
    agenda = Agenda(cases=[name for name, case in CASES.items() if case.drafts], seconds=seconds, with_bare=False)
    try:
        comparison = await compare(tuned, agenda, show)
    except (SetupError, RequestError) as error:
        return DraftingVerdict([f"Drafting could not be measured: {error}"])
    return DraftingVerdict.of(comparison.entries)


def words(choice: Choice) -> list[str]:
    return [word for pair in choice.items() for word in pair]


def untuned(args: Sequence[str]) -> list[str]:
    """The flags that stay, whatever is found. `-fa` once took no value."""
    return [
        word
        for before, word in zip(["", *args], args, strict=False)
        if word not in (*_TUNED, *FLASH_ATTENTION_FLAGS)
        and before not in _TUNED
        and not (before in FLASH_ATTENTION_FLAGS and not word.startswith("-"))
    ]


def sample_image(path: Path | None) -> bytes:
    """As a PNG. Any image of a size takes as long as another."""
    from PIL import Image

    try:
        image = Image.open(path) if path else Image.radial_gradient("L").resize((768, 768))
        image.convert("RGB").save(encoded := io.BytesIO(), "PNG")
    except (OSError, Image.DecompressionBombError) as error:
        raise SetupError(f"Can't read the image: {error}") from None
    return encoded.getvalue()


async def _time(server: Server, body: JSON) -> float:
    started = time.perf_counter()
    await server.client.post("/completion", body)
    return time.perf_counter() - started
