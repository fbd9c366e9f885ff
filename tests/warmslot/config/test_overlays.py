import pytest

from tests.support.gguf_stubs import write_tree
from warmslot.cli.common import server_flags
from warmslot.config_loader import ConfigSource
from warmslot.errors import SetupError

MODELS = """\
models:
  chat: {model: "hf:org/chat", args: --threads 2}
  far: {urls: ["http://127.0.0.1:1"]}
"""


@pytest.fixture
def load(tmp_path):
    def read(text, **options):
        (tmp_path / "w.yaml").write_text(text)
        return ConfigSource(tmp_path / "w.yaml", **options).load()

    return read


def settings(setup, model):
    return {plugin.name: plugin.settings for plugin in setup.plugins[model]}


def test_the_preset_is_the_same_from_a_key_and_from_an_option(load):
    for setup in load(MODELS + "preset: agent"), load(MODELS, preset="agent"):
        assert setup.config.models["chat"].min_context == 32768
        assert settings(setup, "chat")["canonicalize"].keep_reasoning
    assert load(MODELS).config.models["chat"].min_context == 8192


def test_the_files_own_keys_prevail_over_the_presets(load):
    setup = load("""
        preset: agent
        models: {chat: {model: "hf:org/chat", min_context: 100}}
        plugins: {volatile_text: {clocks: false}, tool_calls: false, canonicalize: true}
    """)
    chosen = settings(setup, "chat")
    assert (chosen["volatile_text"].clocks, chosen["volatile_text"].learn) == (False, True)
    assert chosen["canonicalize"].keep_reasoning
    assert not setup.config.plugins["tool_calls"]["enabled"]
    assert setup.config.models["chat"].min_context == 100


def test_options_are_for_each_local_model(load):
    models = load(MODELS, context=512, flags=["--threads", "3"]).config.models
    assert (models["chat"].context, models["chat"].args) == (512, ["--threads", "2", "--threads", "3"])
    assert models["far"].context is None


def test_with_a_model_options_are_for_it_alone(load):
    models = load(MODELS, model="hf:org/new", context=512, flags=["-t", "3"]).config.models
    assert (models["new"].context, models["new"].args) == (512, ["-t", "3"])
    assert (models["chat"].context, models["chat"].args) == (None, ["--threads", "2"])


def test_options_and_the_preset_reach_a_folders_models(load, tmp_path):
    write_tree(tmp_path, ["x/a.gguf", "x/b.gguf"])
    text = "{models_dir: x, folder_defaults: {args: -t 2}, models: {a: {slots: 1}}}"
    models = load(text, preset="agent", context=512, flags=["-b", "64"]).config.models
    assert [(one.min_context, one.context, one.args) for one in models.values()] == 2 * [
        (32768, 512, ["-t", "2", "-b", "64"])
    ]


def test_flags_count_before_the_default_model_is_fetched():
    config = ConfigSource(preset="agent", flags=["--port", "81", "--api-key", "secret"]).load().config
    assert (config.models, config.listen.port, config.api_keys) == ({}, 81, ["secret"])


def test_flags_may_name_the_model():
    assert list(ConfigSource(flags=["-hf", "org/chat-GGUF"]).load().config.models) == ["chat"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"preset": "agnet"}, "preset: .*'agent'"),
        ({"context": 512, "flags": ["-c", "1024"]}, "-c contradicts `context`"),
        ({"flags": ["--connect", "--ssl-key-file", "k"]}, "(?s)--connect can't be honoured.*--ssl-key-file can't"),
        ({"flags": ["--connect-code", "abc"]}, "--connect-code can't be honoured"),
    ],
)
def test_a_wrong_option_is_named(options, cause):
    with pytest.raises(SetupError, match=cause):
        ConfigSource(**options).load()


def test_no_variable_opens_a_tunnel(load):
    with pytest.raises(SetupError, match="LLAMA_ARG_CONNECT"):
        load("models: {chat: {model: 'hf:org/chat', env: {LLAMA_ARG_CONNECT: '1'}}}")


def test_a_flags_file_is_found_from_the_shells_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.gguf").touch()
    (tmp_path / "on").touch()
    assert server_flags(["--lora=a.gguf", "-fa", "on"]) == ["--lora", str(tmp_path / "a.gguf"), "-fa", "on"]
    with pytest.raises(SetupError, match="follows --model"):
        server_flags(["a.gguf"])
