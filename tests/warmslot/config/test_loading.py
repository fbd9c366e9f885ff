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
        (GOOD + "    args: [--ssl-key-file, k]", "6: models.chat.args: --ssl-key-file can't be honoured"),
        (GOOD + "    args: -m other.gguf", "6: models.chat.args: the flags name other.gguf, which contradicts `model`"),
        (GOOD + "    args: --api-key-file gone", "6: models.chat.args: "),
        (GOOD + "    args: --temp '1", "6: models.chat.args: a quotation mark is not closed"),
        (GOOD + "models_dir: gone", "6: models_dir[0]: no such folder"),
        (GOOD + "models_dir: .\nfolder_defaults: {slot: 1}", "7: folder_defaults.slot: unknown key"),
        (GOOD.replace("./chat.gguf", "."), "4: models.chat.model: "),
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
    assert "\n" not in str(mistake.value)


@pytest.mark.parametrize(
    "args",
    [
        "|\n      -fa on\n      # don't use ${UNSET} --top-k 7\n      -t 8  # fewer is faster",
        ">\n      -fa on\n      # --top-k 7\n      -t 8",
        ">\n      ./build/bin/llama-server -fa on \\\n      -t 8",
        "|\n      -fa on ^\n      -t 8",
        "[*listed, -t, 8]",
        "[*line]",
    ],
)
def test_pasted_flags_and_anchors(load, args):
    text = f"x-listed: &listed [-fa, on]\nx-line: &line -fa on -t 8\n{GOOD}    x-note: ${{UNSET}}\n    args: {args}\n"
    assert load(text).config.models["chat"].args == ["-fa", "on", "-t", "8"]


def test_a_hash_in_a_value_is_no_comment(load):
    args = load(f"{GOOD}    args: |\n      -r ### --chat-template 'a\n      # b'\n").config.models["chat"].args
    assert args == ["-r", "###", "--chat-template", "a\n# b"]


def test_flags_that_warmslot_controls_become_keys(load, tmp_path):
    (tmp_path / "keys").write_bytes(b"# Ann's\r\nc\r\n")
    flags = "-m chat.gguf -a chat,gpt --host 0.0.0.0 --port=81 --api-key a,b --api-key-file keys -cram 64 -sps 0.5"
    setup = load(f"models: {{chat: {{args: '{flags} --context-shift --sleep-idle-seconds 9 --no-mmproj -t 1'}}}}")
    config, chat = setup.config, setup.config.models["chat"]
    assert (str(config.listen), config.api_keys, config.cache.memory) == ("0.0.0.0:81", ["a", "b", "c"], 2**26)
    assert (chat.model, chat.aliases, chat.unload_after) == (str(tmp_path / "chat.gguf"), ["gpt"], 9)
    assert (chat.mmproj, chat.args) == ("none", ["-t", "1"])
    assert chat.plugins["loop_guard"]["max_context_shifts"] > 0
    assert ["-sps has no effect" in note for note in setup.notes] == [True]


def test_a_key_prevails_over_a_flag_and_says_so(load):
    setup = load(GOOD + "    args: --port 1")
    assert setup.config.listen.port == 9000
    assert "127.0.0.1:9000 is set and prevails" in setup.notes[0]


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


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("models: {chat: {model: 'hf:a/b'}}\ntypo: 1\nplugin_order: overflow", "plugin_order: Input should be"),
        ("models: {chat: {model: ~nobody-here/a.gguf}}\nmodels_dir: .", "no home folder is known"),
    ],
)
def test_a_mistake_is_named_whatever_stands_beside_it(tmp_path, text, named):
    (tmp_path / "own.yaml").write_text(text)
    with pytest.raises(SetupError, match=named):
        ConfigSource(tmp_path / "own.yaml").load()
