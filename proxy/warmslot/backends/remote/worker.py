"""One server that runs elsewhere, and whether it is well."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from urllib.parse import urlencode

from warmslot.backends.remote.routing import WorkerLoad
from warmslot.errors import RequestError
from warmslot.llamacpp.client import Client
from warmslot.llamacpp.errors import ServerLostError, UpstreamError
from warmslot.plugin import JSON

log = logging.getLogger(__name__)

PEER_ROUTE = "/warmslot/v1/peer"
CHECK_SECONDS = 2
ANSWER_SECONDS = 5
OFFER_SECONDS = 0.5
SILENT_CHECKS = 2
"""After so many checks with no answer and no token, the requests that it holds are given up."""


class Worker:
    def __init__(self, url: str, name: str, model: str, key: str | None, on_change: Callable[[], None]) -> None:
        self.url = url
        self.name = name
        self.model = model
        self.up = False
        self.failure: str | None = None
        self.is_warmslot = False
        self.facts: JSON = {}
        """Its `context`, `vision`, `template` and media `marker`, as far as it tells them."""
        self._engagements: set[asyncio.Timeout] = set()
        self.client = Client(url, key)
        self._on_change = on_change

    @property
    def kind(self) -> str:
        return "Warmslot" if self.is_warmslot else "llama-server"

    @property
    def in_flight(self) -> int:
        return len(self._engagements)

    @contextlib.asynccontextmanager
    async def engaged(self) -> AsyncIterator[None]:
        """For the length of a call. The node is marked down if the call breaks off."""
        self._engagements.add(engagement := asyncio.timeout(None))
        try:
            async with engagement:
                yield
        except TimeoutError:
            raise ServerLostError("it has gone silent") from None
        except ServerLostError:
            self._become("down: it broke off a request")
            raise
        finally:
            self._engagements.remove(engagement)

    async def watch(self) -> None:
        silent, progress = 0, 0
        while True:
            answered = await self._check()
            silent = 0 if answered or self.client.progress != progress else silent + 1
            for engagement in self._engagements if silent >= SILENT_CHECKS else ():
                engagement.reschedule(0)
            progress = self.client.progress
            await asyncio.sleep(CHECK_SECONDS if self.up else CHECK_SECONDS / 4)

    async def offer(self, keys: str, headers: Mapping[str, str]) -> WorkerLoad | None:
        """None if it does not answer at once."""
        try:
            async with asyncio.timeout(OFFER_SECONDS):
                answer = await self.client.get(self._peer_path(conversation=keys), headers)
            return WorkerLoad(int(answer["familiarity"]), int(answer["busy"]), int(answer["conversations"]))
        except (TimeoutError, RequestError, LookupError, TypeError, ValueError):
            return None

    def _become(self, failure: str | None) -> None:
        if self.up != (failure is None) or (failure and not self.failure):
            log.log(logging.WARNING if failure else logging.INFO, "%s is %s", self.url, failure or "up")
        self.up, self.failure = failure is None, failure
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
            self._become("down: it does not answer")
            return False
        except (LookupError, TypeError, AttributeError):
            self._become("down: it answers as neither llama-server nor Warmslot")
            return True
        self._become(None)
        return True

    async def _ask(self) -> tuple[bool, JSON]:
        try:
            if self.is_warmslot or not self.up:
                answer = await self.client.get(self._peer_path())
                return True, {"context": answer["context"], "vision": answer["vision"]}
        except UpstreamError as error:
            if error.status != 404 or error.code == "model_not_found":
                raise
        props = await self.client.get(f"/props?{urlencode({'model': self.model})}")
        context, vision = props["default_generation_settings"]["n_ctx"], props.get("modalities", {}).get("vision")
        template, marker = props.get("chat_template"), props.get("media_marker")
        return False, {"context": context, "vision": vision, "template": template, "marker": marker}

    def _peer_path(self, **query: str) -> str:
        return f"{PEER_ROUTE}?{urlencode({'model': self.model, **query})}"
