"""What a snapshot is valid for: the build, the flags that bear on the KV state, and the content of what those load.

Reading a model takes seconds, and no reply waits for that. It is read while its server loads it. If the server is the
quicker, this load goes by a provisional fingerprint, which holds for these very files alone. Older snapshots come under
it as soon as the content is known, and at unload all go back under the content's.
"""

import asyncio
import logging
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from warmslot.checksums import digest
from warmslot.llamacpp.flags import (
    BATCH_THREAD_FLAGS,
    THREAD_FLAGS,
    without,
)
from warmslot.llamacpp.state_flags import bearing_on_state
from warmslot.provision import gguf_files
from warmslot.provision.digests import Version, content_digest, version_of
from warmslot.tasks import Tasks, in_daemon_thread

log = logging.getLogger(__name__)

Adopt: TypeAlias = Callable[[str, str], Awaitable[None]]
"""Files the snapshots of one fingerprint under another."""

_SHIFT_FLAGS = ("--cache-reuse", "--context-shift")
_PLACES = re.compile(r".*(PATH|_DIR|VISIBLE_DEVICES|_NUM_THREADS)")
"""Variables that say where things are on one machine."""
_LIBRARIES = ("libllama*", "libggml*", "libmtmd*")


class LaunchFiles:
    """The files that a command line loads, as they are at this moment."""

    def __init__(
        self, binary: Path, args: Sequence[str], env: Mapping[str, str], parts: Sequence[Path], folder: Path
    ) -> None:
        self._given = binary, args, env, parts
        self._words = without(args, (*THREAD_FLAGS, *BATCH_THREAD_FLAGS))
        self._env = sorted(env.items())
        self._folder = folder
        binary = binary.resolve()
        named = [path for word in self._words for path in _paths_in(word, folder)]
        self._versions = _versions_of([binary, *parts, *_libraries(binary, "libllama.*"), *named])
        # The other libraries change with the build, which a fingerprint has already.
        self._watched = self._versions | _versions_of(_libraries(binary, *_LIBRARIES))
        self._have_changed = False
        if any(flag in args for flag in _SHIFT_FLAGS):
            self._words.append("shifts apart")  # Version 0.1.0 saved shifted states as if they were exact.

    def bearing_on_state(self) -> "LaunchFiles":
        """Those of the same command line, without the flags that leave the KV state as it is."""
        binary, args, env, parts = self._given
        return LaunchFiles(binary, bearing_on_state(args), env, parts, self._folder)

    def on_any_machine(self) -> "LaunchFiles":
        binary, args, env, parts = self._given
        kept = {name: value for name, value in env.items() if not _PLACES.fullmatch(name)}
        return LaunchFiles(binary, args, kept, parts, self._folder)

    def have_changed(self) -> bool:
        """Once true, it stays so. A file that has gone does not count: a server keeps it open, and it may come back."""
        if not self._have_changed:
            self._have_changed = any(version_of(path) not in (was, None) for path, was in self._watched.items())
        return self._have_changed

    @property
    def by_date(self) -> str:
        """From paths, sizes and dates. The first release filed snapshots under this."""
        return digest(self._words, self._env, [(str(path), *version[:2]) for path, version in self._versions.items()])

    @property
    def by_version(self) -> str:
        return digest(self.by_date, str(list(self._versions.values())))

    def by_content(self, state: Path | None) -> str:
        """Blocks, and raises OSError. It holds no path, so the files may move."""
        digests = {path: content_digest(path, version, state) for path, version in self._versions.items()}
        words = [
            digests.get(self._folder / word) or [digests.get(self._folder / one, one) for one in re.split("[,:]", word)]
            for word in self._words
        ]
        return digest(words, self._env, sorted(digests.values()))


def _paths_in(word: str, folder: Path) -> Iterator[Path]:
    """A flag may name a file, or a list of them with scales. A split file's name stands for all its parts."""
    for entry in {word, *word.split(",")}:
        for name in {entry, entry.rpartition(":")[0]}:
            path = folder / name
            yield from (path.parent / part for part in gguf_files.parts(path.name))


def _libraries(binary: Path, *patterns: str) -> Iterator[Path]:
    for place in (binary.parent, binary.parent.parent / "lib"):
        for pattern in patterns:
            yield from place.glob(pattern)


def _versions_of(paths: Iterable[Path]) -> dict[Path, Version]:
    files = sorted(filter(os.path.isfile, set(paths)), key=str)
    return {path: version for path in files if (version := version_of(path))}


class _Digests(NamedTuple):
    of_state: str
    portable: str

    of_all_flags: str
    """The second release filed snapshots under this."""


class Fingerprint:
    """Of one load. Making it starts the reading of the files."""

    def __init__(self, files: LaunchFiles, state: Path | None) -> None:
        self.files = files
        self.value = ""
        self._state_files = files.bearing_on_state()
        self._portable_files = self._state_files.on_any_machine()
        self._build = ""
        self._geometry: Mapping[str, object] = {}
        self._tasks = Tasks()
        self._content = self._tasks.spawn(self._read(state))
        self._adopt: Adopt | None = None
        self.has_adopted = asyncio.Event()
        """Once it is set, a snapshot under any other fingerprint is known not to suit this load."""

    def settle(self, build: str, geometry: Mapping[str, object]) -> str:
        """Call this once the servers are up. `geometry` is what else shapes their states. `value` then stays."""
        self._build = build
        self._geometry = geometry
        self.value = self._by_content or self._provisional
        return self.value

    async def adopt(self, adopt: Adopt) -> None:
        """Bring under `value` the snapshots that were made with the same files, under any other fingerprint."""
        self._adopt = adopt
        # The provisional ones are those of a Warmslot that never came to unload.
        await self._take(self.files.by_date, digest(self.files.by_version, self._build), self._provisional)
        if self._content.done():
            await self._adopt_by_content()
        else:
            self._tasks.spawn(self._adopt_by_content())

    @property
    def values(self) -> list[str]:
        """What this load's snapshots are filed under, now and after it."""
        return [self.value, self._by_content or self.value]

    @property
    def of_model(self) -> str:
        """It stays the same when only the slots, the context or the sampling change."""
        return self._state_files.by_version

    def portable(self, *, any_streams: bool) -> str | None:
        """For other machines, once the files have been read. With `any_streams`, a file is rewritten to suit."""
        geometry = {name: value for name, value in self._geometry.items() if not (any_streams and name == "streams")}
        return digest(self._digests.portable, self._build, geometry) if self._digests else None

    async def close(self) -> None:
        await self._tasks.cancel()
        lasting = self._by_content
        if self._adopt and lasting and lasting != self.value:
            await self._adopt(self.value, lasting)

    @property
    def _provisional(self) -> str:
        return digest(self._state_files.by_version, self._build, self._geometry)

    @property
    def _by_content(self) -> str | None:
        digests = self._digests
        return digest(digests.of_state, self._build, self._geometry) if digests else None

    @property
    def _digests(self) -> _Digests | None:
        is_read = self._content.done() and not self._content.cancelled()
        return self._content.result() if is_read else None

    async def _read(self, state: Path | None) -> _Digests | None:
        def read() -> _Digests:
            all_files = (self._state_files, self._portable_files, self.files)
            return _Digests(*(files.by_content(state) for files in all_files))

        try:
            return await in_daemon_thread(read)
        except OSError as error:
            log.warning("A model's files could not be read, so its earlier snapshots are not used: %s", error)
            return None

    async def _adopt_by_content(self) -> None:
        await asyncio.wait([self._content])
        if self._digests:
            await self._take(self._by_content, digest(self._digests.of_all_flags, self._build))
        self.has_adopted.set()

    async def _take(self, *fingerprints: str | None) -> None:
        assert self._adopt
        for former in fingerprints:
            if former and former != self.value:
                await self._adopt(former, self.value)
