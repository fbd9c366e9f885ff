import contextlib
import random
import shutil
import time

import pytest

from warmslot.plugin import Plugin
from warmslot.plugin_manager.database import Database, PluginStorage
from warmslot.plugin_manager.database_file import DAMAGED_NAME, FILE_NAME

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
        (lambda data: b"junk" * 25 + data[100:], 80),
        (lambda data: bytes(PAGE) + data[PAGE:], 80),
        (lambda data: data.replace(b"scope TEXT", b"scopf TEXT"), 80),
        (lambda data: data[: 2 * PAGE] + b"\xff" * 2 * PAGE + data[4 * PAGE :], 80),
        (lambda data: data[: 6 * PAGE] + b"\xff" * PAGE + data[7 * PAGE :], 55),
        (lambda data: data[: -PAGE - 9], 55),
        (lambda data: b"junk" * 1000, 0),
    ],
    ids=["header", "first page", "schema", "indexes", "a page of rows", "cut", "all"],
)
def test_a_damaged_file_is_set_aside_and_rebuilt(tmp_path, whole, damage, least):
    with opened(tmp_path, damage(whole)) as database:
        assert survivors(database) >= least
        assert database.write(("m", "p", ""), "new", 1, b"1")
    assert (tmp_path / DAMAGED_NAME).read_bytes() == damage(whole)
    with contextlib.closing(Database(tmp_path, 60_000)) as database:
        assert database.read(("m", "p", ""), ["new"])


def test_what_a_killed_process_left_in_the_log_is_rescued_too(tmp_path, whole):
    (crashed := tmp_path / "crashed").mkdir()
    with opened(tmp_path, whole) as database:
        database.write(("m", "p", "ann"), "1", 1, None)
        shutil.copy(tmp_path / f"{FILE_NAME}-wal", crashed)
    with opened(crashed, b"junk" * 25 + whole[100:]) as database:
        assert survivors(database) == len(VALUES) - 1


def test_damage_that_comes_while_it_is_open_is_mended(tmp_path, whole):
    with opened(tmp_path, whole) as database:
        with (tmp_path / FILE_NAME).open("r+b") as file:
            file.seek(2 * PAGE)
            file.write(b"\xff" * PAGE)
        database._connection.execute("PRAGMA shrink_memory")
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
