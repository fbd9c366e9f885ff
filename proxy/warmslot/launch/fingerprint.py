"""What a snapshot is valid for: the content of the binary and of every file that it loads, its flags, and its build.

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
from typing import TypeAlias

from warmslot.checksums import digest
from warmslot.provision import gguf_files
from warmslot.provision.digests import Version, content_digest, version_of
from warmslot.tasks import Tasks, in_daemon_thread

log = logging.getLogger(__name__)

Adopt: TypeAlias = Callable[[str, str], Awaitable[None]]
"""Files the snapshots of one fingerprint under another."""

_THREAD_FLAGS = ("-t", "--threads", "-tb", "--threads-batch")
_SHIFT_FLAGS = ("--cache-reuse", "--context-shift")
_LIBRARIES = ("libllama*", "libggml*", "libmtmd*")


class LaunchFiles:
    """The files that a command line loads, as they are at this moment."""

    def __init__(
        self, binary: Path, args: Sequence[str], env: Mapping[str, str], parts: Sequence[Path], folder: Path
    ) -> None:
        pairs = zip(["", *args], args, strict=False)
        self._words = [word for before, word in pairs if word not in _THREAD_FLAGS and before not in _THREAD_FLAGS]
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


class Fingerprint:
    """Of one load. Making it starts the reading of the files."""

    def __init__(self, files: LaunchFiles, state: Path | None) -> None:
        self.files = files
        self.value = self._build = ""
        self._tasks = Tasks()
        self._content = self._tasks.spawn(self._read(state))
        self._adopt: Adopt | None = None

    def settle(self, build: str) -> str:
        """Call this once the servers are up. `value` then stays as it is."""
        self._build = build
        self.value = self._by_content or self._provisional
        return self.value

    async def adopt(self, adopt: Adopt) -> None:
        """Bring under `value` the snapshots that were made with the same files, under any other fingerprint."""
        self._adopt = adopt
        await adopt(self.files.by_date, self.value)
        if self.value == self._provisional:
            self._tasks.spawn(self._adopt_when_read(adopt))
        else:
            await adopt(self._provisional, self.value)  # Those of a Warmslot that never came to unload.

    async def close(self) -> None:
        await self._tasks.cancel()
        if self._adopt and (lasting := self._by_content) and lasting != self.value:
            await self._adopt(self.value, lasting)

    @property
    def _provisional(self) -> str:
        return digest(self.files.by_version, self._build)

    @property
    def _by_content(self) -> str | None:
        content = self._content.done() and not self._content.cancelled() and self._content.result()
        return digest(content, self._build) if content else None

    async def _read(self, state: Path | None) -> str | None:
        try:
            return await in_daemon_thread(lambda: self.files.by_content(state))
        except OSError as error:
            log.warning("A model's files could not be read, so its earlier snapshots are not used: %s", error)
            return None

    async def _adopt_when_read(self, adopt: Adopt) -> None:
        await asyncio.wait([self._content])
        if lasting := self._by_content:
            await adopt(lasting, self.value)
