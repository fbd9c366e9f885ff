"""Snapshots on disk.

`NAME.kv` is the server's own file. `NAME.json`, its manifest, says what it holds, what it is valid for, and its size
and checksum. The manifest is written last and removed first, so a snapshot is whole or absent.

Format 2 adds resume points, what eviction weighs, and a checksum of the manifest itself. Format 1 is still read.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import orjson
import xxhash

from warmslot.cache.snapshot import Snapshot, Tier
from warmslot.plugin import JSON
from warmslot.prefix.prefix import Point, Prefix

FORMAT = 2
FOLDER = "snapshots/v1"
MAX_AGE_SECONDS = 30 * 86400
GUESSED_TOKEN_SECONDS = 0.002
_CHUNK = 4 * 1024**2


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


class DiskTier:
    """These methods block, and raise OSError."""

    def __init__(self, state: Path) -> None:
        self.folder = state / FOLDER

    def data(self, snapshot: Snapshot) -> Path:
        return self.folder / f"{snapshot.name}.kv"

    def read(self) -> list[Snapshot]:
        """The whole snapshots, least recently used first."""
        snapshots = [snapshot for manifest in self.folder.glob("*.json") for snapshot in _parse(manifest)]
        return sorted(snapshots, key=lambda snapshot: snapshot.used)

    def open(self) -> list[Snapshot]:
        """As `read`, and removes what a crash left. The caller holds the state folder's lock."""
        self.make_folder()
        snapshots = self.read()
        whole = {snapshot.name for snapshot in snapshots}
        for path in self.folder.iterdir():
            if path.is_file() and (path.stem not in whole or path.suffix == ".part"):
                path.unlink()
        return snapshots

    def make_folder(self) -> None:
        for folder in (self.folder.parents[1], self.folder.parent, self.folder):
            folder.mkdir(mode=0o700, exist_ok=True)

    def reserve(self, snapshot: Snapshot) -> Path:
        """Make the file that the server, or `copy_in`, is to fill."""
        self.data(snapshot).touch(0o600)
        return self.data(snapshot)

    def copy_in(self, snapshot: Snapshot, source: Path) -> None:
        shutil.copyfile(source, self.reserve(snapshot))
        self.write_manifest(snapshot)

    def write_manifest(self, snapshot: Snapshot) -> None:
        # No fsync: after a power cut the checksums find what was lost.
        content = snapshot.content
        fields = {name: getattr(snapshot, name) for name in ("model", "fingerprint", "size", "checksum")}
        fields |= {name: getattr(snapshot, name) for name in ("seconds", "returns", "is_branch")}
        fields |= {name: getattr(content, name) for name in ("scope", "tokens", "media_tokens", "tail")}
        fields |= {"topic": content.conversation_key, "text": content.text.decode(errors="ignore")}
        fields |= {"format": FORMAT, "checkpoints": list(map(list, content.checkpoints))}
        scratch = self.data(snapshot).with_suffix(".part")
        scratch.touch(0o600)
        scratch.write_bytes(orjson.dumps(fields | {"digest": _digest(fields)}))
        scratch.replace(scratch.with_suffix(".json"))
        self.touch(snapshot)

    def touch(self, snapshot: Snapshot) -> None:
        used = time.time() - (time.monotonic() - snapshot.used)
        with contextlib.suppress(OSError, OverflowError):
            os.utime(self.data(snapshot).with_suffix(".json"), (used, used))

    def remove(self, snapshot: Snapshot) -> None:
        for suffix in (".json", ".kv", ".part"):
            with contextlib.suppress(OSError):
                self.data(snapshot).with_suffix(suffix).unlink()


def _parse(manifest: Path) -> Iterator[Snapshot]:
    """Nothing, if it is damaged. One that merely can't be read now raises OSError, so that it is not removed."""
    with contextlib.suppress(FileNotFoundError, IsADirectoryError, ValueError, KeyError, TypeError, AttributeError):
        fields = orjson.loads(manifest.read_bytes())
        digest = fields.pop("digest", None)
        is_sound = digest == _digest(fields) if digest else fields["format"] == 1
        if not is_sound or fields["format"] > FORMAT or manifest.with_suffix(".kv").stat().st_size != fields["size"]:
            return
        content = Prefix(
            str(fields["scope"]),
            fields["text"].encode(),
            int(fields["tokens"]),
            str(fields["topic"]),
            int(fields.get("media_tokens", 0)),
            fields.get("tail", 0),
            tuple(Point(*point) for point in fields.get("checkpoints", ())),
        )
        # The wall clock may have been set since, in either direction.
        age = min(max(time.time() - manifest.stat().st_mtime, 0), MAX_AGE_SECONDS)
        yield Snapshot(
            content,
            manifest.stem,
            model=str(fields["model"]),
            fingerprint=str(fields["fingerprint"]),
            size=fields["size"],
            checksum=fields["checksum"],
            seconds=fields.get("seconds", content.tokens * GUESSED_TOKEN_SECONDS),
            returns=fields.get("returns", 0),
            is_branch=fields.get("is_branch", False),
            used=time.monotonic() - age,
            tier=Tier.DISK,
        )


def _digest(fields: JSON) -> str:
    return xxhash.xxh3_64_hexdigest(orjson.dumps(fields))
