import pytest

from warmslot.config_loader import ConfigSource
from warmslot.errors import SetupError
from warmslot_plugins import BUILT_IN

PLUGIN = """
from __future__ import annotations
from warmslot.plugin import Plugin, Settings, hook

class Own(Settings):
    a: int = 0
    b: int = 0

class Mine(Plugin):
    settings: Own

    @hook
    def rewrite_request(self, request): ...
"""
MODELS = "models:\n  one: {model: hf:a/b}\n  two: {model: hf:a/b, plugins: %s}\n"


@pytest.fixture
def choose(tmp_path):
    def load(text, overrides="{}", source=PLUGIN):
        (tmp_path / "mine.py").write_text(source)
        (tmp_path / "w.yaml").write_text(MODELS % overrides + text)
        return {
            model: {p.name: p for p in chosen}
            for model, chosen in ConfigSource(tmp_path / "w.yaml").load().plugins.items()
        }

    return load


def test_built_ins_are_on_and_come_last(choose):
    assert list(choose("plugins: {mine: {path: mine.py}}")["one"]) == ["mine", *BUILT_IN]


def test_the_order_can_be_given(choose):
    chosen = choose("plugins: {mine: {path: mine.py}}\nplugin_order: [affinity, mine]")
    assert list(chosen["one"])[:2] == ["affinity", "mine"]


def test_a_model_overrides_single_settings_and_switches(choose):
    chosen = choose(
        "plugins: {mine: {path: mine.py, a: 1, b: 2}, affinity: off}",
        "{mine: {b: 3}, affinity: true, loop_guard: false}",
    )
    assert [chosen[model]["mine"].settings.model_dump() for model in chosen] == [{"a": 1, "b": 2}, {"a": 1, "b": 3}]
    assert [{"affinity", "loop_guard"} & set(chosen[model]) for model in chosen] == [{"loop_guard"}, {"affinity"}]


def test_an_installed_plugin_is_found_by_its_entry_point_only_when_named(choose, tmp_path, monkeypatch):
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info" / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info" / "entry_points.txt").write_text("[warmslot.plugins]\ninstalled = mine:Mine\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "installed" not in choose("")["one"]
    assert choose("plugins: {installed: {a: 4}}")["one"]["installed"].settings.a == 4


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x = (", "SyntaxError"),
        ("x = 1", "must define one subclass"),
        (PLUGIN.replace("rewrite_request", "rewrite_requests"), "Did you mean `rewrite_request`?"),
        (PLUGIN.replace("self, request", "self, reqest"), "reqest"),
    ],
)
def test_a_broken_plugin_is_reported_at_its_line(choose, source, cause):
    with pytest.raises(SetupError, match=r"w\.yaml:4: plugins\.mine: can't load") as mistake:
        choose("plugins: {mine: {path: mine.py}}", source=source)
    assert cause in str(mistake.value)
