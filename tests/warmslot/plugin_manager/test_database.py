from warmslot.plugin import Plugin
from warmslot.plugin_manager.database import FILE_NAME, Database, PluginStorage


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


def test_an_older_value_is_migrated_and_a_newer_one_ignored(tmp_path):
    database = Database(tmp_path, 10_000)
    PluginStorage(database, "m", "p", Plugin).put("", "old", "a")
    PluginStorage(database, "m", "p", Second).put("", "new", "b")
    database.close()
    database = Database(tmp_path, 10_000)
    assert PluginStorage(database, "m", "p", Second).get("", "old") == {"was": 1, "value": "a"}
    assert PluginStorage(database, "m", "p", Plugin).get("", "new") is None


def test_a_damaged_file_is_left_alone_and_memory_used(tmp_path):
    (tmp_path / FILE_NAME).write_bytes(b"junk" * 1000)
    storage = PluginStorage(Database(tmp_path, 10_000), "m", "p", Plugin)
    storage.put("", "k", 1)
    assert storage.get("", "k") == 1
    assert (tmp_path / FILE_NAME).read_bytes() == b"junk" * 1000
