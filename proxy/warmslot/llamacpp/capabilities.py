"""What a build, a model and a set of flags were proved to do, and the stored form of that.

A file of an earlier `FORMAT` is passed over, and the self-test runs again.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from warmslot.checksums import CacheFile

FOLDER = "probes"
FORMAT = 5


class Feature(enum.StrEnum):
    """Something of llama-server's that Warmslot relies on, and that a build may lack or break."""

    PROGRESS = "progress"
    SLOT_STATES = "slot_states"
    SLOT_IDS = "pins"  # Whether `id_slot` is obeyed. The status and stored results have this name.
    RAW_REPLIES = "raw_replies"
    EXACT_PROMPTS = "exact_prompts"
    SNAPSHOTS = "snapshots"


CONSEQUENCES = {
    Feature.PROGRESS: "A hang during prefill is found later, and requests that arrive together share no prefill.",
    Feature.SLOT_STATES: "A loop of tokens that show no text runs until the reply's limit.",
    Feature.SLOT_IDS: "The server chooses the slots, as a bare one does. With several scopes, no prompt is reused.",
    Feature.RAW_REPLIES: "A reply that the template respells is evaluated again, between turns if there is time.",
    Feature.EXACT_PROMPTS: "A turn that the template rewrites is evaluated again, between turns if there is time.",
    Feature.SNAPSHOTS: "An evicted conversation is evaluated again if there are several scopes, or after a restart.",
}


class Resume(enum.StrEnum):
    """From where a state can go on."""

    ANYWHERE = "anywhere"
    CHECKPOINTS = "checkpoints"
    """From its end, and from the checkpoints that the server made on the way."""
    END = "end"


def describe_loss(feature: Feature, cause: str) -> str:
    return f"`{feature}`: {cause}. {CONSEQUENCES[feature]}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Capabilities:
    build: str = ""
    """The server's `build_info`."""

    generates: bool = True
    """False for an encoder, which has no KV cache and so has nothing to lose."""

    lost: Mapping[Feature, str] = field(default_factory=dict)
    """The features that failed the self-test, each with how."""

    live: Resume = Resume.ANYWHERE
    saved: Resume = Resume.ANYWHERE
    """For a slot, and for one that has been restored."""

    blocks: bool = False
    """Whether a snapshot's file has a known layout, and restores after it has been cut into blocks and joined."""

    file_layout: str = ""
    """A digest of the types and shapes in that file. The same flags may give others on another device."""

    token_bytes: float = 128 * 1024
    state_bytes: int = 0
    """What a snapshot takes for each token, and for its end and each checkpoint."""

    max_checkpoints: int = 32
    micro_batch: int = 512
    efficient_batch: int = 512
    """These three follow from the flags. A smaller batch than the last costs more for each token."""

    window: int = 0
    window_slack: int = 0
    """A sliding window's tokens, and how many more its cache has room for. These follow from the model and flags."""

    @property
    def rewinds(self) -> bool:
        return self.saved is Resume.ANYWHERE

    def has(self, feature: Feature) -> bool:
        return self.generates and feature not in self.lost

    @property
    def snapshots(self) -> bool:
        return self.has(Feature.SNAPSHOTS)

    def fields_for(self, slot: int | None) -> dict[str, int]:
        """The request fields that name its slot and ask for progress, as far as those work."""
        named = {"id_slot": slot} if slot is not None and self.has(Feature.SLOT_IDS) else {}
        return {"return_progress": self.has(Feature.PROGRESS), **named}

    def __str__(self) -> str:
        if not self.snapshots:
            return "no snapshots"
        kinds = {Resume.CHECKPOINTS: "snapshots with checkpoints", Resume.END: "extend-only snapshots"}
        return kinds.get(self.saved, "snapshots")


class CapabilitiesFile:
    """It is a cache: one that can't be read or written costs a self-test."""

    def __init__(self, state: Path | None, key: str) -> None:
        self._file = CacheFile(state and state / FOLDER / f"v{FORMAT}" / f"{key}.json")
        self._adapter = TypeAdapter(Capabilities)

    def read(self) -> Capabilities | None:
        try:
            return self._adapter.validate_python(self._file.read())
        except ValueError:
            return None

    def write(self, capabilities: Capabilities) -> None:
        self._file.write(self._adapter.dump_python(capabilities, mode="json"))

    def remove(self) -> None:
        self._file.remove()
