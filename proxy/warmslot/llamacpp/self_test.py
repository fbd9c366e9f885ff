"""Proving, on a server that has just started, each feature that Warmslot relies on.

A changed field gives no error, and a restore can succeed, be reused, and still be wrong. So each proof looks at
what the server really evaluated.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path

from warmslot.llamacpp import wrapper
from warmslot.llamacpp.capabilities import Capabilities, Feature
from warmslot.llamacpp.client import Client
from warmslot.llamacpp.errors import ServerLostError, UnparsableReplyError, UpstreamError
from warmslot.llamacpp.proofs import TEXT, DisprovedError, Outcome, require
from warmslot.llamacpp.snapshot_test import SnapshotTest
from warmslot.llamacpp.supervisor import Server
from warmslot.plugin import JSON
from warmslot.tasks import until
from warmslot.text import common_length

PROOF_SECONDS = 900
"""A window of thousands of tokens can take minutes on a CPU."""
_MESSAGE = {"role": "user", "content": TEXT}
_REPLY = "Yes it did"


class SelfTest:
    def __init__(self, server: Server, snapshots: Path, state: Path | None, length: int, *, is_wrapped: bool) -> None:
        self._last_slot = server.props["total_slots"] - 1
        self._is_wrapped = is_wrapped
        self._server = server
        self._snapshot_test = SnapshotTest(server, self._ask, snapshots, state, length)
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
            Feature.SLOT_IDS: self._slot_ids,
            Feature.RAW_REPLIES: self._raw_replies,
            Feature.EXACT_PROMPTS: self._exact_prompts,
            Feature.SNAPSHOTS: self._snapshots,
        }
        for feature, proof in proofs.items():
            if cause := await self._failure(proof):
                self._found = replace(self._found, lost={**self._found.lost, feature: cause})
        if self._found.has(Feature.SLOT_IDS) and not self._found.snapshots:
            await self._failure(self._snapshot_test.try_resuming)
        found = self._found
        return replace(self._snapshot_test.found, build=found.build, lost=found.lost, blocks=found.blocks)

    async def _failure(self, proof: Callable[[], Awaitable[object]]) -> str | None:
        try:
            async with asyncio.timeout(PROOF_SECONDS):
                await self._until_restarted()
                await proof()
        except DisprovedError as error:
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

    async def _until_restarted(self) -> None:
        """In case the last proof has crashed the server."""
        await until(lambda: self._server.up or bool(self._server.failure))

    async def _progress(self) -> None:
        outcome = await self._ask(None, prompt=TEXT)
        require(outcome.progress, "the server does not report its progress through a prompt")
        last = outcome.progress[-1]
        is_true = last.is_done and (last.total, last.cached) == (outcome.counts.total, outcome.counts.cached)
        require(is_true, "the progress that the server reports disagrees with its `timings`")

    async def _slot_states(self) -> None:
        ids = [view.id for view in await self._client.slots()]
        require(ids == list(range(self._last_slot + 1)), "`/slots` does not list the slots")

    async def _slot_ids(self) -> None:
        if not self._last_slot:
            return
        await self._client.overwrite(self._last_slot)
        require(await self._stay_apart({"prompt": TEXT.strip()}, {"prompt": f"{TEXT}So"}), "`id_slot` is ignored")
        with contextlib.suppress(UpstreamError):  # A template may refuse any chat, and that is no fault of `id_slot`.
            chat = {"messages": [_MESSAGE]}
            require(await self._stay_apart(chat, chat), "`id_slot` is ignored in a chat")
        await self._client.overwrite(self._last_slot)

    async def _stay_apart(self, first: JSON, second: JSON) -> bool:
        """Left to itself, the server would send the second request to the slot that holds the first."""
        held = (await self._ask(0, **first)).counts.total
        return (await self._ask(self._last_slot, **second)).counts.cached < held / 2

    async def _raw_replies(self) -> None:
        require(self._found.has(Feature.SLOT_STATES), "it needs `slot_states`")
        # The grammar keeps a model from stopping at once, or inside a character.
        outcome = await self._ask(0, prompt=f"So: {TEXT}", n_predict=2, grammar=f'root ::= "{_REPLY}"')
        replies = {(view.raw_reply, view.reply_tokens(outcome.counts.total)) for view in await self._client.slots()}
        require((outcome.content, outcome.generated) in replies, "`/slots` does not show a finished reply")

    async def _exact_prompts(self) -> None:
        require(self._is_wrapped, "the chat template is not one piece of Jinja source, so it can't be wrapped")
        # The server parses a reply together with the generation prompt, so that must be the template's own.
        history = "{{ a }}\n"
        opening = await self._generation_prompt()
        chat = {"messages": [_MESSAGE], "chat_template_kwargs": {wrapper.HISTORY: history, wrapper.OPENING: opening}}
        text = (await self._client.post("/apply-template", chat))["prompt"]
        require(text == history + opening, "the server does not render the text that it is given")
        tokens = await self._client.post("/tokenize", {"content": text, "add_special": True})
        evaluated = (await self._ask(0, **chat)).counts.total
        require(evaluated == len(tokens["tokens"]), "the server does not evaluate the text that it is given")

    async def _generation_prompt(self) -> str:
        chats = [{"messages": [_MESSAGE], "add_generation_prompt": adds} for adds in (True, False)]
        whole, bare = [(await self._client.post("/apply-template", chat))["prompt"] for chat in chats]
        return str(whole[common_length(whole, bare) :])

    async def _snapshots(self) -> None:
        require(self._found.has(Feature.SLOT_IDS), "it needs `pins`")
        try:
            await self._snapshot_test.prove_restores()
            failure = await self._failure(self._snapshot_test.prove_blocks)
            self._found = replace(self._found, blocks=not failure)
        finally:
            self._snapshot_test.remove_files()
        await self._until_restarted()
        await self._client.overwrite(0)

    async def _ask(self, slot: int | None, **fields: object) -> Outcome:
        outcome = Outcome()
        body = {"n_predict": 1, "temperature": 0, "stream": True, **self._found.fields_for(slot)}
        with contextlib.suppress(UnparsableReplyError):  # One token need not be a well-formed reply.
            path = "/v1/chat/completions" if "messages" in fields else "/completion"
            await self._client.stream(path, body | fields, outcome.read)
        return outcome
