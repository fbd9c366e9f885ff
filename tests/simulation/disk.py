"""Real files, with a say before each operation on them."""

import contextlib
import functools
import io
import os
import re
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

OPERATIONS = ("open", "stat", "mkdir", "unlink", "replace", "symlink", "utime", "scandir", "listdir")
SIZE = 10**9
_SNAPSHOTS = re.compile(r"/simulation-.*/(slots|snapshots)")


class Disk:
    def __init__(self):
        self.before = lambda operation: None
        """It may raise OSError. A write is half done by then."""
        self.is_full = False
        self._is_watched = True

    @contextlib.contextmanager
    def mounted(self):
        """Yields a new folder. Only the operations on snapshots in it are watched."""
        operations = {name: self._watched(name, getattr(os, name)) for name in OPERATIONS}
        in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        with (
            tempfile.TemporaryDirectory(prefix="simulation-", dir=in_memory) as folder,
            mock.patch.multiple(os, **operations),
            mock.patch.object(io, "open", functools.partial(self._open, io.open)),
            mock.patch.multiple(shutil, disk_usage=self._watched("usage", self._usage)),
        ):
            yield Path(folder)

    @contextlib.contextmanager
    def unwatched(self):
        """For a server, and for the test itself."""
        was_watched, self._is_watched = self._is_watched, False
        try:
            yield
        finally:
            self._is_watched = was_watched

    def _is_ours(self, path):
        return self._is_watched and _SNAPSHOTS.search(str(path))

    def _watched(self, name, operation):
        def watched(path=".", *arguments, **options):
            if self._is_ours(path):
                self.before(name)
            return operation(path, *arguments, **options)

        return watched

    def _usage(self, path):
        return SimpleNamespace(total=SIZE, free=0 if self.is_full else SIZE)

    def _open(self, real, path, mode="r", *arguments, **options):
        if not self._is_ours(path):
            return real(path, mode, *arguments, **options)
        self.before("open")
        return _File(path, mode, self)


class _File(io.FileIO):
    def __init__(self, path, mode, disk):
        super().__init__(path, mode)
        self._disk = disk

    def read(self, size=-1):
        self._disk.before("read")
        return super().read(size)

    def readinto(self, buffer):
        self._disk.before("read")
        return super().readinto(buffer)

    def write(self, data):
        half = super().write(data[: len(data) // 2])
        self._disk.before("write")
        return half + super().write(data[half:])
