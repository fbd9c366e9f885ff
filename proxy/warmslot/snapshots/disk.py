"""Snapshots on disk: format 1.

`NAME.kv` is the server's own file. `NAME.json`, its manifest, says what it holds, what it is valid for, and its
size and checksum. That file is written last and removed first, so a snapshot is whole or absent.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import orjson
import xxhash

from warmslot.scheduler.prefix import CachedPrefix
from warmslot.scheduler.state import Snapshot

FORMAT = 1
FOLDER = f"snapshots/v{FORMAT}"
_CHUNK = 4 * 1024**2


@dataclass(slots=True, eq=False, kw_only=True)
class StoredSnapshot(Snapshot):
    model: str
    fingerprint: str
    size: int
    used: float
    checksum: str = ""
    on_disk: bool = False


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

    def read(self) -> list[StoredSnapshot]:
        """The whole snapshots, least recently used first."""
        snapshots = [snapshot for manifest in self.folder.glob("*.json") for snapshot in self._parse(manifest)]
        return sorted(snapshots, key=lambda snapshot: snapshot.used)

    def open(self) -> list[StoredSnapshot]:
        """As `read`, and removes what a crash left. The caller holds the state folder's lock."""
        self.folder.parent.mkdir(mode=0o700, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        snapshots = self.read()
        whole = {snapshot.name for snapshot in snapshots}
        for path in self.folder.iterdir():
            if path.is_file() and (path.stem not in whole or path.suffix == ".part"):
                path.unlink()
        return snapshots

    def reserve(self, snapshot: Snapshot) -> Path:
        """Make the file that the server, or `copy_in`, is to fill."""
        self.data(snapshot).touch(0o600)
        return self.data(snapshot)

    def copy_in(self, snapshot: StoredSnapshot, source: Path) -> None:
        shutil.copyfile(source, self.reserve(snapshot))
        self.write_manifest(snapshot)

    def write_manifest(self, snapshot: StoredSnapshot) -> None:
        # No fsync: after a power cut the checksum finds what was lost.
        content = snapshot.content
        fields = {
            "format": FORMAT,
            "model": snapshot.model,
            "fingerprint": snapshot.fingerprint,
            "size": snapshot.size,
            "checksum": snapshot.checksum,
            "scope": content.scope,
            "topic": content.conversation_key,
            "tokens": content.tokens,
            "media_tokens": content.media_tokens,
            "text": content.text.decode(errors="ignore"),
        }
        scratch = self.data(snapshot).with_suffix(".part")
        scratch.touch(0o600)
        scratch.write_bytes(orjson.dumps(fields))
        scratch.replace(scratch.with_suffix(".json"))
        self.touch(snapshot)

    def touch(self, snapshot: StoredSnapshot) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.data(snapshot).with_suffix(".json"), (snapshot.used, snapshot.used))

    def remove(self, snapshot: Snapshot) -> None:
        for suffix in (".json", ".kv", ".part"):
            with contextlib.suppress(OSError):
                self.data(snapshot).with_suffix(suffix).unlink()

    def _parse(self, manifest: Path) -> Iterator[StoredSnapshot]:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            fields = orjson.loads(manifest.read_bytes())
            if fields["format"] == FORMAT and manifest.with_suffix(".kv").stat().st_size == fields["size"]:
                text = fields["text"].encode()
                yield StoredSnapshot(
                    CachedPrefix(
                        str(fields["scope"]),
                        text,
                        int(fields["tokens"]),
                        str(fields["topic"]),
                        int(fields.get("media_tokens", 0)),
                    ),
                    manifest.stem,
                    model=str(fields["model"]),
                    fingerprint=str(fields["fingerprint"]),
                    size=fields["size"],
                    checksum=fields["checksum"],
                    used=manifest.stat().st_mtime,
                    on_disk=True,
                )
