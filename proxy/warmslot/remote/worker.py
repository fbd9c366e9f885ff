"""One server that runs elsewhere, and whether it is well."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

import orjson

from warmslot.config.schema import ModelConfig
from warmslot.errors import RequestError
from warmslot.llamacpp.client import Client, Headers, Listener
from warmslot.llamacpp.errors import ServerLostError, UpstreamError
from warmslot.llamacpp.views import Progress
from warmslot.plugin import JSON
from warmslot.prompts.media import Media
from warmslot.remote.routing import WorkerLoad
from warmslot.tasks import Interrupter, nap

log = logging.getLogger(__name__)

PEER_ROUTE = "/warmslot/v1/peer"
FORGET_ROUTE = f"{PEER_ROUTE}/forget"
ERASE_ROUTE = f"{PEER_ROUTE}/erase"
CHECK_SECONDS = 2
ANSWER_SECONDS = 5
LOAD_SECONDS = 0.5
SILENT_CHECKS = 2
"""After so many checks with no answer and no token, the requests that it holds are given up."""
MAX_OUTAGE_CHARS = 1000
BATCH_BYTES = 8192
BYTE_SECONDS = 0.06
IMAGE_SECONDS = 600
"""A prefill is silent for a batch at a time. Another machine's speed is unknown, so a slow CPU's is allowed for."""


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What a worker tells of its model. Only a bare server gives a template and a marker, and a Warmslot an outage."""

    context: int | None = None
    vision: bool = False
    template: str | None = None
    marker: str | None = None
    outage: str | None = None


class Worker:
    def __init__(self, url: str, name: str, model: str, config: ModelConfig, on_change: Callable[[], None]) -> None:
        self.url = url
        self.name = name
        self.model = model
        self.up = False
        self.failure: str | None = None
        self.is_warmslot = False
        self.facts = Facts()
        self.client = Client(url, config.api_key)
        self._calls = Interrupter()
        self._allowances: dict[object, float] = {}
        """For each call: the seconds that it may now take with no event."""
        self._hang_seconds = config.hang_seconds
        self._silence = 0.0
        """Seconds for which it has had calls, and has shown no progress."""
        self._hung_at = -math.inf
        self._slots: object = None
        self._on_change = on_change

    @property
    def kind(self) -> str:
        return "Warmslot" if self.is_warmslot else "llama-server"

    @property
    def outage(self) -> str | None:
        """A Warmslot whose model is down is still sent requests, as one of them may load it again."""
        if not self.up:
            return self.failure or "not checked yet"
        outage = self.facts.outage
        return f"down: {str(outage)[:MAX_OUTAGE_CHARS]}" if outage else None

    @property
    def in_flight(self) -> int:
        return len(self._calls)

    @contextlib.asynccontextmanager
    async def in_use(self) -> AsyncIterator[None]:
        """For the length of a call. The worker is marked down if the call breaks off."""
        if not self._calls:
            self._silence = 0
        try:
            async with self._calls.scope():
                yield
        except ServerLostError:
            self._become(self.failure or "down: it broke off a request")
            raise
        finally:
            self._allowances.pop(asyncio.current_task(), None)

    async def post(self, path: str, body: JSON, headers: Headers = None) -> Any:
        async with self.in_use():
            self._allowances[asyncio.current_task()] = _prefill_seconds(body)
            return await self.client.post(path, {**body, "model": self.model}, headers)

    async def stream(self, path: str, body: JSON, listener: Listener, headers: Headers) -> None:
        task = asyncio.current_task()

        def follow(event: JSON) -> bool:
            progress = Progress.of(event.get("prompt_progress"))
            if not progress or progress.is_done:
                self._allowances.pop(task, None)
            return listener(event)

        async with self.in_use():
            self._allowances[task] = _prefill_seconds(body)
            await self.client.stream(path, {**body, "model": self.model, "return_progress": True}, follow, headers)

    async def watch(self) -> None:
        silent = 0
        progress = 0
        while True:
            answered = await self._check()
            has_moved = self.client.progress != progress
            progress = self.client.progress
            if has_moved:
                self._silence = 0
            silent = 0 if answered or has_moved else silent + 1
            if silent >= SILENT_CHECKS:
                self._calls.interrupt(lambda: ServerLostError("it has gone silent"))
            elif await self._is_hung():
                self._hung_at = time.monotonic()
                self._become("down: it answers, but makes no progress")
                self._calls.interrupt(lambda: ServerLostError("it makes no progress"))
            pause = await nap(min(CHECK_SECONDS if self.up else CHECK_SECONDS / 4, self._hang_seconds / 2))
            self._silence += pause

    async def load(self, keys: str, headers: Mapping[str, str]) -> WorkerLoad | None:
        """None if it does not answer at once."""
        try:
            async with asyncio.timeout(LOAD_SECONDS):
                answer = await self.client.get(self._peer_path(conversation=keys), headers)
            return WorkerLoad.of(answer)
        except (TimeoutError, RequestError, LookupError, TypeError, ValueError):
            return None

    async def _is_hung(self) -> bool:
        """A hung llama-server still answers `/props`. A Warmslot has a watchdog of its own."""
        if self.is_warmslot or not self._calls or self._silence < self._hang_seconds / 2:
            return False
        # Our requests may be queued behind other clients', whose progress shows only in its slots.
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                slots = await self.client.get(f"/slots?{urlencode({'model': self.model})}")
        except TimeoutError:
            self._silence += ANSWER_SECONDS
        except RequestError:
            pass  # Its operator may have turned `/slots` off.
        else:
            if slots != self._slots:
                self._silence = 0
                self._slots = slots
        return self._silence > self._hang_seconds + max(self._allowances.values(), default=0)

    def _become(self, failure: str | None) -> None:
        if self.up != (failure is None) or (failure and not self.failure):
            log.log(logging.WARNING if failure else logging.INFO, "%s is %s", self.url, failure or "up")
        self.up = failure is None
        self.failure = failure
        self._on_change()

    async def _check(self) -> bool:
        """Returns whether it answered at all."""
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                self.is_warmslot, self.facts = await self._ask()
        except UpstreamError as error:
            self._become(f"down: it answers {error.status}, {error.message[:200]!r}")
            return True
        except (TimeoutError, RequestError):
            self._hung_at = -math.inf  # Whoever restarts it has mended the hang.
            self._become("down: it does not answer")
            return False
        except (LookupError, TypeError, AttributeError):
            self._become("down: it answers as neither llama-server nor Warmslot")
            return True
        if time.monotonic() - self._hung_at > self._hang_seconds:
            self._become(None)
        return True

    async def _ask(self) -> tuple[bool, Facts]:
        try:
            if self.is_warmslot or not self.up:
                answer = await self.client.get(self._peer_path())
                return True, Facts(context=answer["context"], vision=answer["vision"], outage=answer.get("outage"))
        except UpstreamError as error:
            if error.status != 404 or error.code == "model_not_found":
                raise
        props = await self.client.get(f"/props?{urlencode({'model': self.model})}")
        return False, Facts(
            context=props["default_generation_settings"]["n_ctx"],
            vision=props.get("modalities", {}).get("vision", False),
            template=props.get("chat_template"),
            marker=props.get("media_marker"),
        )

    def _peer_path(self, **query: str) -> str:
        return f"{PEER_ROUTE}?{urlencode({'model': self.model, **query})}"


def _prefill_seconds(body: JSON) -> float:
    return BYTE_SECONDS * min(len(orjson.dumps(body)), BATCH_BYTES) + IMAGE_SECONDS * len(Media.of(body).tags)
