"""Evaluating a prompt with no reply."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from warmslot.llamacpp.capabilities import Capabilities
from warmslot.llamacpp.client import Client
from warmslot.llamacpp.errors import ServerLostError, UnparsableReplyError
from warmslot.llamacpp.views import Progress
from warmslot.plugin import JSON
from warmslot.prefix.prefix import Prefix
from warmslot.prefix.resume import after_prefill


@dataclass(frozen=True, slots=True)
class Slice:
    """The start of a prompt, as the server takes it and as the scheduler knows it."""

    prompt: str | list[int] | JSON
    content: Prefix


@dataclass(frozen=True)
class Prefiller:
    client: Client
    slot: int
    capabilities: Capabilities

    async def evaluate(
        self, piece: Slice, held: Prefix | None, on_progress: Callable[[Progress], object] = lambda _: None
    ) -> tuple[Prefix, Progress]:
        """Returns what the slot then holds, and what that took. Nothing is reused unless `held` says what is there."""
        reports: list[Progress] = []

        def follow(event: JSON) -> bool:
            if progress := Progress.of(event.get("prompt_progress")) or Progress.of_timings(event.get("timings")):
                reports.append(progress)
                on_progress(progress)
            return False

        body: JSON = {"prompt": piece.prompt, "n_predict": 0, "stream": True, "cache_prompt": held is not None}
        body |= {"n_cache_reuse": 0, "response_fields": ["timings"], **self.capabilities.fields_for(self.slot)}
        body |= {"lora": adapters} if (adapters := piece.content.adapters) else {}
        with contextlib.suppress(UnparsableReplyError):  # It samples a token all the same, maybe half a character.
            await self.client.stream("/completion", body, follow)
        if not (reports and reports[-1].is_done):
            raise ServerLostError("its prefill broke off")
        return after_prefill(held, piece.content, reports, self.capabilities), reports[-1]
