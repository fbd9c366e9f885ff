"""For each store: its Nth file operation fails, once or for good, or the process dies there, for every N.

`run` starts this module with `file_faults.c` preloaded. Each case is a fork, after which the store is checked.
"""

import asyncio
import contextlib
import ctypes
import itertools
import logging
import mmap
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from tests.support import second_release
from tests.support.first_release import STATE, rows_of
from warmslot.config.reference import HubReference
from warmslot.llamacpp.capabilities import Capabilities, CapabilitiesFile
from warmslot.plugin_manager.database import Database
from warmslot.plugin_manager.database_file import DAMAGED_NAME, FILE_NAME, FIRST_FILE_NAME
from warmslot.provision.digests import content_digest, version_of
from warmslot.provision.gguf_files import Role
from warmslot.provision.installs import Selection
from warmslot.provision.store import Receipt
from warmslot.usage.store import UsageStore
from warmslot.usage.totals import Row, Usage

MODES = ("once", "for good", "die")
OWNER = ("m", "p", "s")


def files_in(folder):
    return {path.name for path in folder.rglob("*") if path.is_file()}


class Writes:
    """What was reported as written must be there. Anything else is the value from before, or the new one."""

    CHANGES = (("kept", b"new" * 2000), ("gone", None), ("added", b"1"))
    FILES = frozenset({FILE_NAME, DAMAGED_NAME, f"{DAMAGED_NAME}-wal"})
    """To SQLite a page that can't be read is damage, so the file may have been set aside."""

    def prepare(self, folder):
        with contextlib.closing(Database(folder, 2**20)) as database:
            for key in ("kept", "gone", "untouched"):
                database.write(OWNER, key, 1, b"old")

    def act(self, folder, done):
        with contextlib.closing(Database(folder, 2**20)) as database:
            for at, (key, value) in enumerate(self.CHANGES):
                done[at] = database.write(OWNER, key, 1, value) and bool(database.folder)

    def check(self, folder, done):
        with contextlib.closing(Database(folder, 2**20)) as database:
            assert database.folder
            self.check_values(database, done)
        assert files_in(folder) <= self.FILES, files_in(folder)

    def check_values(self, database, done):
        found = {key: value for key, _, value in database.read(OWNER, ["kept", "gone", "added", "untouched"])}
        assert found["untouched"] == b"old"
        for is_done, (key, value), before in zip(done, self.CHANGES, (b"old", b"old", None), strict=False):
            assert found.get(key) in ([value] if is_done else [value, before]), key


class Migration(Writes):
    """Nothing may be lost."""

    CHANGES = ()

    def prepare(self, folder):
        shutil.copy(STATE / FIRST_FILE_NAME, folder)

    def check_values(self, database, done):
        for *owner, key, version, value in rows_of(STATE):
            assert database.read(tuple(owner), [key]) == [(key, version, value)]


class Rebuild(Writes):
    CHANGES = ()

    def prepare(self, folder):
        super().prepare(folder)
        with (folder / FILE_NAME).open("r+b") as file:
            file.write(b"junk" * 25)

    def check_values(self, database, done):
        assert database.read(OWNER, ["kept"]) in ([], [("kept", 1, b"old")])
        assert database.write(OWNER, "added", 1, b"1")


class Clearing(Writes):
    """What another model stored must stay."""

    CHANGES = ()

    def act(self, folder, done):
        with contextlib.closing(Database(folder, 2**20)) as database, contextlib.suppress(OSError, sqlite3.Error):
            database.clear("other")


class Verdict:
    OLD, NEW = Capabilities(build="old"), Capabilities(build="new")

    def prepare(self, folder):
        CapabilitiesFile(folder, "key").write(self.OLD)

    def act(self, folder, done):
        assert CapabilitiesFile(folder, "key").read() in (self.OLD, None)
        CapabilitiesFile(folder, "key").write(self.NEW)

    def check(self, folder, done):
        assert CapabilitiesFile(folder, "key").read() in (self.OLD, self.NEW, None)
        assert files_in(folder) <= {"key.json"}


class Digest:
    def prepare(self, folder):
        (folder / "model").write_bytes(b"weights")
        (folder / "twin").write_bytes(b"weights")

    def act(self, folder, done):
        with contextlib.suppress(OSError):
            self._digest(folder / "model", folder)

    def check(self, folder, done):
        assert self._digest(folder / "model", folder) == self._digest(folder / "twin", None)
        assert len(files_in(folder)) == 3

    def _digest(self, path, state):
        return content_digest(path, version_of(path), state)


class Records:
    """A model's receipt, and the choice of a server. A command that failed is run again."""

    RECEIPT, SELECTION = Receipt(HubReference("org/m"), Role.MODEL), Selection("b1", explicit=True)

    def prepare(self, folder):
        os.environ["WARMSLOT_HOME"] = str(folder)
        self.SELECTION.binary.parent.mkdir(parents=True)
        self.SELECTION.binary.touch()
        (folder / "m.gguf").write_bytes(b"weights")

    def act(self, folder, done):
        with contextlib.suppress(OSError):
            self.RECEIPT.write([folder / "m.gguf"])
            self.SELECTION.write()
            done[0] = True

    def check(self, folder, done):
        assert self.RECEIPT.read() in ([folder / "m.gguf"], None)
        assert Selection.read() in (self.SELECTION, None)
        if not done[0]:
            self.act(folder, done)
        assert (self.RECEIPT.read(), Selection.read()) == ([folder / "m.gguf"], self.SELECTION)
        assert files_in(folder) == {"m.gguf", "llama-server", "selection.json", "model-default.json"}


class UsageMigration:
    """The totals of format 1 must stay, and a save that went through must be there."""

    OLD = Row("2027-01-01", "ann", "chat", 2, 188, 203, 8)
    NEW = OLD._replace(requests=3)

    def prepare(self, folder):
        shutil.copytree(second_release.STATE / "usage", folder / "usage")

    def act(self, folder, done):
        store = UsageStore(folder)
        asyncio.run(store.save(Usage()))
        usage = Usage([self.NEW])
        usage.unsaved.add(self.NEW.day)
        asyncio.run(store.save(usage))
        done[0] = not usage.unsaved

    def check(self, folder, done):
        (row,) = UsageStore(folder).read().rows([self.NEW.day])
        assert row in ([self.NEW] if done[0] else [self.OLD, self.NEW])


def meets_fault(store, folder, nth, mode):
    folder.mkdir()
    store.prepare(folder)
    done, shim = memoryview(mmap.mmap(-1, 8)), ctypes.CDLL(None)
    if not (child := os.fork()):
        try:
            shim.arm(nth, mode)
            store.act(folder, done)
        except BaseException:
            shim.arm(0, 0)
            traceback.print_exc()
            os._exit(1)
        os._exit(9 * ctypes.c_int.in_dll(shim, "has_failed").value)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 9), folder.name
    try:
        store.check(folder, done)
    except Exception as error:
        error.add_note(folder.name)
        raise
    shutil.rmtree(folder)
    return status == 9


def run(step):
    """Tries every `step`th operation. Returns the cases that met their fault, for each store."""
    with tempfile.TemporaryDirectory() as scratch:
        shim = f"{scratch}/faults.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, Path(__file__).with_suffix(".c")], check=True)
        env = os.environ | {"LD_PRELOAD": shim, "PYTHONPATH": os.pathsep.join(sys.path)}
        lines = subprocess.check_output([sys.executable, "-m", __name__, scratch, str(step)], env=env, text=True)
    return {name: int(count) for name, count in map(str.split, lines.splitlines())}


def main(scratch, step):
    logging.disable()
    for store in (Writes, Migration, Rebuild, Clearing, Verdict, Digest, Records, UsageMigration):
        cases = 0
        for mode, how in enumerate(MODES):
            for nth in itertools.count(1 + mode % step, step):
                if not meets_fault(store(), scratch / f"{store.__name__}, {how} at {nth}", nth, mode):
                    break
                cases += 1
        print(store.__name__, cases, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
