"""A snapshot's manifest: what it holds, what it is valid for, and the blocks that make up its file.

This is format 3. In formats 1 and 2, which are still read, the server's whole file lay beside the manifest, under the
same name. Format 1 has no resume points, nothing that eviction weighs, and no checksum of its own.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Final, Literal, NamedTuple, Self

import orjson
from pydantic import BaseModel, ConfigDict

from warmslot import checksums
from warmslot.cache.snapshot import Snapshot
from warmslot.llamacpp.slot_file import Outline
from warmslot.prefix.prefix import Point, Prefix

FORMAT: Final = 3
GUESSED_TOKEN_SECONDS = 0.002


class Block(NamedTuple):
    name: str
    size: int
    checksum: str


@dataclass(frozen=True, slots=True)
class Recipe:
    """How to make a snapshot's file from blocks."""

    outline: Outline
    blocks: tuple[Block, ...]

    def serving(self, positions: Collection[int]) -> Self:
        """With only the checkpoints that these positions need. Each checkpoint is one of the last blocks."""
        outline = self.outline.serving(positions)
        first = len(self.blocks) - len(self.outline.checkpoints)
        pairs = zip(self.outline.checkpoints, self.blocks[first:], strict=True)
        kept = [block for checkpoint, block in pairs if checkpoint in outline.checkpoints]
        return replace(self, outline=outline, blocks=(*self.blocks[:first], *kept))


class _Manifest(BaseModel):
    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")

    format: Literal[1, 2, 3]
    model: str
    fingerprint: str
    scope: str
    account: str = ""
    template: str = ""
    topic: str
    text: str
    tokens: int
    media_tokens: int = 0
    tail: int = 0
    checkpoints: tuple[Point, ...] = ()
    size: int
    seconds: float | None = None
    returns: int = 0
    is_branch: bool = False
    recipe: Recipe | None = None

    checksum: str = ""
    """Of the whole file, in the formats that have no recipe."""


def encode(snapshot: Snapshot, recipe: Recipe) -> bytes:
    content = snapshot.content
    manifest = _Manifest(
        format=FORMAT,
        model=snapshot.model,
        fingerprint=snapshot.fingerprint,
        scope=content.scope,
        account=content.account,
        template=content.template,
        topic=content.conversation_key,
        text=content.text.decode(errors="ignore"),
        tokens=content.tokens,
        media_tokens=content.media_tokens,
        tail=content.tail,
        checkpoints=content.checkpoints,
        size=snapshot.size,
        seconds=snapshot.seconds,
        returns=snapshot.returns,
        is_branch=snapshot.is_branch,
        recipe=recipe,
    )
    fields = manifest.model_dump(mode="json", exclude={"checksum"})
    return orjson.dumps(fields | {"digest": _digest(fields)})


def decode(name: str, data: bytes) -> tuple[Snapshot, Recipe]:
    """Raises ValueError if the manifest is damaged, or of a later format."""
    fields = orjson.loads(data)
    manifest = _Manifest.model_validate(fields)
    digest = fields.pop("digest", None)
    is_sound = digest == _digest(fields) if digest else manifest.format == 1
    if not is_sound:
        raise ValueError("its checksum is missing or wrong")
    content = Prefix(
        manifest.scope,
        manifest.text.encode(),
        manifest.tokens,
        conversation_key=manifest.topic,
        media_tokens=manifest.media_tokens,
        tail=manifest.tail,
        checkpoints=manifest.checkpoints,
        account=manifest.account,
        template=manifest.template,
    )
    snapshot = Snapshot(
        content,
        name,
        model=manifest.model,
        fingerprint=manifest.fingerprint,
        size=manifest.size,
        seconds=manifest.seconds or content.tokens * GUESSED_TOKEN_SECONDS,
        returns=manifest.returns,
        is_branch=manifest.is_branch,
    )
    whole = Recipe(Outline(manifest.size), (Block(name, manifest.size, manifest.checksum),))
    return snapshot, manifest.recipe or whole


def _digest(fields: object) -> str:
    return checksums.of_bytes(orjson.dumps(fields))
