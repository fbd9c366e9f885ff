from pathlib import Path

import pytest

from warmslot.config_loader import ConfigSource
from warmslot.errors import SetupError

GOOD = """\
listen: 127.0.0.1:9000
models:
  chat:
    model: ./chat.gguf
    slots: 2
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "chat.gguf").touch()

    def read(text, encoding="utf-8"):
        (tmp_path / "w.yaml").write_bytes(text.encode(encoding))
        return ConfigSource(tmp_path / "w.yaml").load()

    return read


def test_paths_start_from_the_file(load, tmp_path):
    config = load(GOOD + "state_dir: state\n").config
    assert (config.models["chat"].model, config.state_dir) == (str(tmp_path / "chat.gguf"), tmp_path / "state")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_windows_file_reads_the_same(load, encoding):
    assert load(GOOD.replace("\n", "\r\n"), encoding).config == load(GOOD).config


def test_no_break_spaces_from_a_web_page_read_as_spaces(load):
    assert load(GOOD.replace(" ", "\xa0")).config == load(GOOD).config


def test_environment_variables(load, monkeypatch):
    monkeypatch.setenv("KEY", "a: #b")
    monkeypatch.setenv("SLOTS", "3")
    text = GOOD.replace("slots: 2", "slots: ${SLOTS}") + 'api_keys: ["${KEY}", "${UNSET:-x}", "$${KEY}"]'
    config = load(text).config
    assert (config.api_keys, config.models["chat"].slots) == (["a: #b", "x", "${KEY}"], 3)


@pytest.mark.parametrize(
    "args", ["[-fa, on, -t, 8, --x, true]", "-fa on -t 8 --x true", "|\n      -fa on \\\n      -t 8 --x true"]
)
def test_flags_are_words_however_they_are_written(load, args):
    assert load(f"{GOOD}    args: {args}\n").config.models["chat"].args == ["-fa", "on", "-t", "8", "--x", "true"]


def test_anchors_merge(load):
    models = load("models:\n  a: &a {model: chat.gguf, slots: 2}\n  3.1: {<<: *a, slots: 3}").config.models
    assert {name: model.slots for name, model in models.items()} == {"a": 2, "3.1": 3}


def test_sizes(load):
    cache = load(GOOD + "cache: {memory: 1.5 GiB, disk: 0}").config.cache
    assert (cache.memory, cache.disk) == (3 * 2**29, 0)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (GOOD.replace("slots", "slot"), "5: models.chat.slot: unknown key. Did you mean `slots`?"),
        (GOOD.replace("models", "Models"), "2: Models: unknown key. Did you mean `models`?"),
        (GOOD.replace("slots: 2", "slots: many"), "5: models.chat.slots: Input should be a valid integer"),
        (GOOD.replace("slots: 2", "slots: true"), "5: models.chat.slots: expected a number"),
        (GOOD.replace("./chat", "./gone"), "4: models.chat.model: no such file"),
        (GOOD.replace("./chat.gguf", "hf:nothing"), "4: models.chat.model: "),
        (GOOD.replace("    model: ./chat.gguf\n", ""), "3: models.chat.model: this key is required"),
        (GOOD.replace(":9000", ""), "1: listen: expected HOST:PORT"),
        (GOOD.replace("    slots", "\tslots"), "5: not valid YAML"),
        (GOOD + "    slots: 3", "6: models.chat.slots: this key is given twice"),
        (GOOD + "    args: [--port, 1]", "6: models.chat.args: --port can't be passed"),
        (GOOD + "    args: -np 3", "6: models.chat.args: -np 3 contradicts `slots: 2`"),
        (GOOD + "api_keys:\n  - ${NOT_SET}", "7: api_keys[0]: the environment variable NOT_SET is not set"),
        (
            GOOD + "plugins:\n  afinity: false",
            "7: plugins.afinity: no such plugin, and no `path`. Did you mean `affinity`?",
        ),
        (
            GOOD + "plugins:\n  affinity:\n    halflife: 1",
            "8: plugins.affinity.halflife: unknown key. Did you mean `half_life`?",
        ),
        (
            GOOD + "    plugins:\n      affinity: {half_life: -1}",
            "7: models.chat.plugins.affinity.half_life: Input should be greater",
        ),
        (GOOD + "plugin_order: [afinity]", "6: plugin_order[0]: unknown plugin. Did you mean `affinity`?"),
        ("", "1: models: this key is required"),
        ("- a", "1: expected lines of `key: value` here"),
    ],
)
def test_a_mistake_gives_file_line_key_and_cause(load, tmp_path, text, expected):
    with pytest.raises(SetupError) as mistake:
        load(text)
    assert str(mistake.value).startswith(f"{tmp_path / 'w.yaml'}:{expected}")


def test_a_value_that_contains_itself_is_refused(load):
    with pytest.raises(SetupError, match="contain themselves"):
        load("models: &a [*a]")


def test_the_command_line_names_a_model_and_an_address():
    config = ConfigSource(model="hf:Org/Thing-GGUF:Q8_0", listen="[::1]:81").load().config
    assert (list(config.models), str(config.listen)) == (["Thing"], "[::1]:81")


@pytest.mark.parametrize("path", sorted((Path(__file__).parents[3] / "configs").glob("*.yaml")), ids=lambda p: p.name)
def test_each_example_loads(path, monkeypatch):
    for name in ("TEAM_KEY", "ADMIN_KEY", "NODE_KEY", "CI_KEY"):
        monkeypatch.setenv(name, name.lower())
    assert ConfigSource(path).load().config.models
