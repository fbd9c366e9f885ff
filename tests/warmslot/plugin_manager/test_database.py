import asyncio
import contextlib
import json
import random
import sqlite3
import threading
import time

import pytest

from warmslot.checksums import of_row
from warmslot.plugin import Plugin
from warmslot.plugin_manager import database_file
from warmslot.plugin_manager.database import Database, PluginStorage
from warmslot.plugin_manager.database_file import DAMAGED_NAME, FILE_NAME, SECOND_FILE_NAME
from warmslot.plugin_manager.journal import Place
from warmslot.shares import account

PAGE = 4096
VALUES = {(scope, str(n)): f"{scope} takes {n} mg. " * (1 + n % 3 * 20) for scope in ("ann", "bob") for n in range(40)}


class Second(Plugin):
    storage_version = 2

    @classmethod
    def migrate(cls, version, value):
        return {"was": version, "value": value}


def test_values_are_kept_apart_by_model_plugin_and_scope():
    database = Database(None, 10_000)
    PluginStorage(database, "m", "p", Plugin).put("s", "k", [1])
    assert PluginStorage(database, "m", "p", Plugin).get_many("s", ["k", "other"]) == {"k": [1]}
    for model, plugin, scope in ("xps", "mxs", "mpx"):
        assert PluginStorage(database, model, plugin, Plugin).get(scope, "k") is None


def test_more_keys_than_one_statement_takes_are_all_read():
    storage, values = PluginStorage(Database(None, 10**7), "m", "p", Plugin), {str(n): n for n in range(1200)}
    for key, value in values.items():
        storage.put("", key, value)
    assert storage.get_many("", list(values)) == values


def test_the_oldest_values_go_when_the_limit_is_reached():
    database = Database(None, 10_000)
    storage = PluginStorage(database, "m", "p", Plugin)
    for number in range(100):
        storage.put("", str(number), "x" * 800)
    assert sorted(storage.get_many("", list(map(str, range(100))))) == [str(number) for number in range(91, 100)]
    storage.put("", "huge", "x" * 20_000)
    assert storage.get("", "99")
    assert database.size <= 10_000


def test_a_large_value_evicts_many_small_ones_over_several_writes():
    database = Database(None, 10**6)
    for number in range(5000):
        database.write(("m", "p", ""), str(number), 1, b"")
    database.write(("m", "p", ""), "large", 1, bytes(400_000))
    assert 10**6 < database.size <= 1_250_000
    database.write(("m", "p", ""), "small", 1, b"")
    assert database.size <= 10**6


@pytest.mark.parametrize("scope_of", [lambda _: "bob", "bob {}".format], ids=["one scope", "a new scope each time"])
def test_the_key_that_holds_most_loses_its_values_first(tmp_path, scope_of):
    for start in (0, 40):
        with contextlib.closing(Database(tmp_path, 10_000)) as database:
            if not start:
                database.write(("m", "p", "ann"), "kept", 1, bytes(3000))
            token = account.set("bob")
            for number in range(start, start + 40):
                assert database.write(("m", "p", scope_of(number)), str(number), 1, bytes(500))
            account.reset(token)
            assert database.read(("m", "p", "ann"), ["kept"])
            assert database.size <= 10_000


def test_scopes_that_have_left_make_way_for_a_new_one():
    database = Database(None, 10_000)
    for number in range(100):
        database.write(("m", "p", str(number)), "k", 1, b"")
    for key in "abc":
        database.write(("m", "p", "new"), key, 1, bytes(100))
    assert len(database.read(("m", "p", "new"), "abc")) == 3


async def test_an_erased_value_is_in_no_file_however_the_pages_were_rearranged(tmp_path):
    chance = random.Random(0)
    (tmp_path / DAMAGED_NAME).write_bytes(b"secret")
    with contextlib.closing(Database(tmp_path, 2**20)) as database:
        for _ in range(2000):
            key = chance.randrange(200)
            word = b"secret" if key % 2 else b"public"
            database.write(("m", "p", "ann"), str(key), 1, word * chance.choice([3, 20, 70, 1500]))
        database.write(("m", "p", "bob"), "1", 1, b"other")
        await database.erase("ann", [Place("m", "p", str(key)) for key in range(1, 200, 2)])
        assert not [path for path in tmp_path.iterdir() if b"secret" in path.read_bytes()]
        assert len(database.read(("m", "p", "ann"), list(map(str, range(200))))) == 100
        assert database.read(("m", "p", "bob"), ["1"])


@pytest.mark.parametrize("is_on_disk", [True, False])
async def test_values_are_read_and_written_while_others_are_erased(tmp_path, monkeypatch, is_on_disk):
    copying, may_go_on, attached = threading.Event(), threading.Event(), database_file.attached

    def paused(*arguments):
        copying.set()
        may_go_on.wait(20)
        return attached(*arguments)

    monkeypatch.setattr(database_file, "attached", paused)
    with contextlib.closing(Database(tmp_path if is_on_disk else None, 2**20)) as database:
        storage = PluginStorage(database, "m", "p", Plugin)
        for key in ("erased", "kept", "removed"):
            storage.put("", key, "old")
        erasing = asyncio.create_task(database.erase("", [Place("m", "p", "erased")]))
        await asyncio.to_thread(copying.wait, 20)
        storage.put("", "added", 2)
        storage.put("", "removed", None)
        meanwhile = storage.get_many("", ["kept", "removed", "added"])
        may_go_on.set()
        await erasing
        assert meanwhile == storage.get_many("", ["erased", "kept", "removed", "added"]) == {"kept": "old", "added": 2}


def test_an_older_value_is_migrated_and_a_newer_one_ignored(tmp_path):
    database = Database(tmp_path, 10_000)
    PluginStorage(database, "m", "p", Plugin).put("", "old", "a")
    PluginStorage(database, "m", "p", Second).put("", "new", "b")
    database.close()
    database = Database(tmp_path, 10_000)
    assert PluginStorage(database, "m", "p", Second).get("", "old") == {"was": 1, "value": "a"}
    assert PluginStorage(database, "m", "p", Plugin).get("", "new") is None


def test_a_value_that_is_read_outlives_newer_ones_though_the_clock_runs_backwards(monkeypatch):
    monkeypatch.setattr(time, "time", iter(range(10**9, 0, -3600)).__next__)
    storage = PluginStorage(Database(None, 10_000), "m", "p", Plugin)
    for number in range(100):
        storage.put("", str(number), "x" * 800)
        assert storage.get("", "0")
    assert list(storage.get_many("", ["1", "99"])) == ["99"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    with contextlib.closing(Database(folder := tmp_path_factory.mktemp("whole"), 2**20)) as database:
        for (scope, key), value in VALUES.items():
            PluginStorage(database, "m", "p", Plugin).put(scope, key, value)
    return (folder / FILE_NAME).read_bytes()


def survivors(database):
    storage = PluginStorage(database, "m", "p", Plugin)
    found = {place: value for place in VALUES if (value := storage.get(*place))}
    assert found.items() <= VALUES.items()
    return len(found)


def opened(folder, data):
    (folder / FILE_NAME).write_bytes(data)
    return contextlib.closing(Database(folder, 60_000))


def test_a_changed_digit_is_a_miss_and_the_value_can_be_written_again(tmp_path, whole):
    with opened(tmp_path, whole.replace(b"ann takes 15 mg", b"ann takes 95 mg")) as database:
        assert survivors(database) == len(VALUES) - 1
        PluginStorage(database, "m", "p", Plugin).put("ann", "15", VALUES["ann", "15"])
        assert survivors(database) == len(VALUES)


def test_a_value_does_not_pass_to_another_scope(tmp_path, whole):
    with opened(tmp_path, whole.replace(b"mpann", b"mpcat")) as database:
        assert database.read(("m", "p", "cat"), list(map(str, range(40)))) == []


@pytest.mark.parametrize(
    ("damage", "least"),
    [
        (lambda data: b"junk" * 25 + data[100:], 0),
        (lambda data: data.replace(b"scope TEXT", b"scopf TEXT"), 0),
        (lambda data: data[: 2 * PAGE] + b"\xff" * 2 * PAGE + data[4 * PAGE :], 80),
        (lambda data: data[: 6 * PAGE] + b"\xff" * PAGE + data[7 * PAGE :], 10),
        (lambda data: data[: -PAGE - 9], 0),
    ],
    ids=["header", "schema", "indexes", "a page of rows", "cut"],
)
def test_a_damaged_file_is_set_aside_and_what_can_be_read_is_kept(tmp_path, whole, damage, least):
    with opened(tmp_path, damage(whole)) as database:
        assert survivors(database) >= least
        assert database.write(("m", "p", ""), "new", 1, b"1")
    assert (tmp_path / DAMAGED_NAME).read_bytes() == damage(whole)
    with contextlib.closing(Database(tmp_path, 60_000)) as database:
        assert database.read(("m", "p", ""), ["new"])


def test_a_file_of_the_second_format_is_converted_whole(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / SECOND_FILE_NAME)) as old, old:
        old.execute("PRAGMA journal_mode = WAL")
        old.execute("CREATE TABLE entries (model, plugin, scope, key, version, used REAL, checksum, value)")
        for used, ((scope, key), text) in enumerate(VALUES.items()):
            place, value = ("m", "p", scope, key, 1), json.dumps(text).encode()
            old.execute(f"INSERT INTO entries VALUES ({'?,' * 7}?)", (*place, used, of_row(place, value), value))
    with contextlib.closing(Database(tmp_path, 2**20)) as database:
        assert survivors(database) == len(VALUES)
    assert [path.name for path in tmp_path.iterdir()] == [FILE_NAME]


def test_damage_that_comes_while_it_is_open_is_mended(tmp_path, whole):
    with opened(tmp_path, whole) as database:
        with (tmp_path / FILE_NAME).open("r+b") as file:
            file.seek(2 * PAGE)
            file.write(b"\xff" * PAGE)
        database._table.connection.execute("PRAGMA shrink_memory")
        survivors(database)
    assert (tmp_path / DAMAGED_NAME).exists()
    with contextlib.closing(Database(tmp_path, 60_000)) as database:
        assert survivors(database) == len(VALUES)


def test_no_flipped_bits_give_a_wrong_value_or_stop_eviction(tmp_path, whole):
    for seed in range(60):
        data, chance = bytearray(whole), random.Random(seed)
        for _ in range(3):  # The start of a page holds its structure.
            data[chance.randrange(0, len(data), PAGE) + chance.randrange(chance.choice([120, PAGE]))] ^= 1 << seed % 8
        with opened(tmp_path, data) as database:
            survivors(database)
            database.write(("m", "p", ""), "large", 1, bytes(50_000))
        with contextlib.closing(Database(tmp_path, 60_000)) as database:
            assert database.folder
