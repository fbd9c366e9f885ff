"""A model's servers, and all that their launch has shown."""

import asyncio
import contextlib
from dataclasses import dataclass

from warmslot.checksums import CacheFile
from warmslot.errors import RequestError
from warmslot.launch.fingerprint import Fingerprint
from warmslot.llamacpp.capabilities import Capabilities, CapabilitiesFile, Feature
from warmslot.llamacpp.layout import Layout
from warmslot.llamacpp.load_report import LoadReport
from warmslot.llamacpp.supervisor import Server
from warmslot.plugin import JSON, Request

META_SECONDS = 5


@dataclass(frozen=True)
class RunningServers:
    servers: list[Server]
    capabilities: Capabilities
    capabilities_file: CapabilitiesFile
    rates_file: CacheFile

    fingerprint: str
    """Equal for servers whose snapshots mean the same."""

    identity: Fingerprint

    layout: Layout
    template: str | None

    template_digest: str
    """Equal for servers that write a chat in the same way."""

    special_tokens: frozenset[str]
    marker: str
    default_max_tokens: int | None
    batch_tokens: int

    shift_tokens: int
    can_shift: bool

    shifts_context: bool

    has_ram_cache: bool
    pools_drafts: bool
    """With either, the servers keep text of all their requests in one place, and so may serve only one scope."""

    makes_drafts: bool

    withholds_drafts: bool
    """The user's flags ask for drafts, but the servers were started without, to give log probabilities."""

    placements: list[list[str]]
    """Each replica's flags for its devices or threads."""

    reports: list[LoadReport]

    advice: list[str]
    """How the servers leave the machine's speed unused, or lack memory."""

    @property
    def passes_through(self) -> bool:
        """Whether the servers choose the slots."""
        return self.has_ram_cache or Feature.SLOT_IDS in self.capabilities.lost

    @property
    def has_changed(self) -> bool:
        """Whether a file has changed since the launch, or a server has turned out to be another build.

        A server maps its files into memory, so that a write to one changes the weights that it is running on.
        """
        started_otherwise = (one.has_other_files or one.build != self.capabilities.build for one in self.servers)
        return any(started_otherwise) or self.identity.files.have_changed()

    def shift_for(self, request: Request) -> int:
        """The shortest run of cached tokens that the server may move back for this request. With 0 it moves none."""
        run = request.body.get("n_cache_reuse")
        if not isinstance(run, int):
            run = self.shift_tokens
        return max(run, 0) if self.can_shift else 0

    async def meta(self) -> JSON:
        """What the servers say of the model. Only clients want it, so one that says nothing still serves."""
        with contextlib.suppress(RequestError, LookupError, TimeoutError):
            async with asyncio.timeout(META_SECONDS):
                listed = await self.servers[0].client.get("/v1/models")
            return dict(listed["data"][0]["meta"])
        return {}

    async def stop(self) -> None:
        await asyncio.gather(*(server.stop() for server in self.servers))
        await self.identity.close()
