"""A state folder that version 0.1.0 wrote on the fake server, with two slots of 2,048 tokens.

It holds two chained responses, what `canonicalize` remembered of them, their snapshot, and a value of a plugin `notes`.
"""

import contextlib
import functools
import shutil
import sqlite3
from pathlib import Path

import orjson
import xxhash

STATE = Path(__file__).with_name("state_0_1_0")
LAST_RESPONSE = "resp_826c50f02f6c1f3e"


@functools.cache
def rows_of(state):
    (file,) = state.glob("plugins.v*.sqlite")
    with contextlib.closing(sqlite3.connect(f"file:{file}?immutable=1", uri=True)) as connection:
        return connection.execute("SELECT model, plugin, scope, key, version, value FROM entries").fetchall()


def copy_state(target, model, binary, args=()):
    """That version filed snapshots by their files' paths and dates, so the manifest is given those of this test."""
    shutil.copytree(STATE, target)
    (manifest,) = target.glob("snapshots/v1/*.json")
    original = _fingerprint(("/tmp/fixture/chat.gguf", 35617792, 10**18), ("/tmp/fixture/fake-server", 93, 10**18))
    assert original in manifest.read_text()
    ours = _fingerprint(*((str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in (model, binary)), args)
    manifest.write_text(manifest.read_text().replace(original, ours))


def _fingerprint(model, binary, args=()):
    words = ["--model", model[0], "--parallel", "2", "--ctx-size", "4096", *args]
    return xxhash.xxh3_128_hexdigest(orjson.dumps([words, [], sorted([model, binary])]))
