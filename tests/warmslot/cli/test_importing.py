from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from warmslot.cli import app
from warmslot.config.values import words
from warmslot.config_loader import ConfigSource
from warmslot.plugin import Request
from warmslot_plugins.parameters import Parameters, ParametersSettings

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture
def imported(workplace, monkeypatch):
    monkeypatch.setenv("HOME_KEY", "secret")

    def run(text, *options):
        (workplace / "theirs").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
        result = CliRunner().invoke(app, ["import", "theirs", *options])
        assert result.exit_code == 0, result.output
        (workplace / "ours.yaml").write_text(result.stdout)
        return ConfigSource(workplace / "ours.yaml").load().config, result.stderr

    return run


def test_llama_swap(imported, workplace):
    config, report = imported((SAMPLES / "llama-swap.yaml").read_text())
    assert (list(config.models), config.max_loaded_models, config.api_keys) == (["chat", "coder"], 1, ["secret"])
    chat, coder = config.models.values()
    assert " ".join(chat.args) == '--parallel 2 -t 1 -c 512 -fa on --chat-template-kwargs {"enable_thinking": false}'
    assert (chat.aliases, chat.env) == (["gpt-4o-mini", "chat:calm"], {"CUDA_VISIBLE_DEVICES": "0"})
    assert chat.plugins["parameters"]["strip"] == ["temperature", "top_p"]
    assert chat.plugins["parameters"]["aliases"] == {"chat:calm": {"set": {"top_k": 1}}}
    assert (coder.model, coder.args) == (str(workplace / "models/my coder.gguf"), ["-t", "1", "-c", "256"])
    assert [(model.preload, model.unload_after) for model in (chat, coder)] == [(False, 600), (True, None)]
    assert [word for word in ("logLevel", "chat: name", "whisper-server") if word not in report] == []


def test_groups_peers_and_models_that_cannot_be_carried(imported):
    config, report = imported(
        "models:\n"
        + "".join(f"  {name}: {{cmd: llama-server -hf org/{name}}}\n" for name in "abcd")
        + "  typo: {cmd: 'llama-server -hf ${nothing}'}\n  boxed: {cmd: docker run llama-server}\n"
        "groups:\n  always: {persistent: true, swap: false, exclusive: false, members: [a]}\n"
        "  pair: {swap: false, members: [b, c]}\n"
        "peers: {far: {proxy: 'http://far:1', apiKey: k, models: [big]}}\nmatrix: {sets: {x: a}}\n"
    )
    assert (list(config.models), config.max_loaded_models) == ([*"abcd", "big"], 3)
    assert ([name for name, model in config.models.items() if model.pinned], config.models["big"].api_key) == (
        ["a"],
        "k",
    )
    assert [
        word for word in ("no macro is named nothing", "runs docker", "matrix", "groups") if word not in report
    ] == []


def test_the_paths_of_windows_keep_their_backslashes(workplace):
    (workplace / "c.yaml").write_text('models:\n  a:\n    cmd: C:\\bin\\llama-server.exe -m "D:\\my models\\a.gguf"')
    assert "model: D:\\my models\\a.gguf\n" in CliRunner().invoke(app, ["import", "c.yaml"]).stdout


def test_presets(imported):
    config, report = imported((SAMPLES / "presets.ini").read_text())
    chat, gemma = config.models.values()
    assert (" ".join(chat.args), chat.preload) == ("--ctx-size 256 --threads 1 --jinja --no-warmup --top-k 7", True)
    assert (gemma.model, gemma.mmproj, gemma.args[:2]) == (
        "hf:ggml-org/gemma-3-1b-it-GGUF:Q4_K_M",
        "none",
        ["--ctx-size", "512"],
    )
    assert [word for word in (":18: stop-timeout", ":19: this llama-server has no") if word not in report] == []


def test_presets_for_a_folder(imported):
    config, _ = imported("[*]\nThreads = '1'\nc =\n[chat]\nngl = 0", "--models-dir", "models")
    args = {name: " ".join(model.args) for name, model in config.models.items()}
    assert args == {"chat": "--threads 1 --gpu-layers 0", "my coder": "--threads 1"}


@pytest.mark.parametrize("command", ["serve", "check"])
@pytest.mark.parametrize("sample", ["llama-swap.yaml", "presets.ini"])
def test_serve_and_check_point_to_import(command, sample):
    result = CliRunner().invoke(app, [command, "--config", str(SAMPLES / sample)])
    assert (result.exit_code, result.output.count("\n"), "warmslot import" in result.output) == (1, 1, True)


def test_an_escaped_quote_beside_a_path_of_windows_is_a_quote(workplace):
    command = r'llama-server.exe -m C:\llm\a.gguf --chat-template-kwargs "{\"enable_thinking\": false}" --lora \\nas\b'
    (workplace / "c.yaml").write_text(f"models:\n  a:\n    cmd: |\n      {command}")
    entry = yaml.safe_load(CliRunner().invoke(app, ["import", "c.yaml"]).stdout)["models"]["a"]
    assert entry["model"] == r"C:\llm\a.gguf"
    assert words(entry["args"]) == ["--chat-template-kwargs", '{"enable_thinking": false}', "--lora", r"\\nas\b"]


def test_a_question_mark_makes_a_default_and_a_dot_is_a_path(imported):
    config, report = imported("""models:
  a:
    cmd: llama-server -hf org/a
    filters:
      stripParams: chat_template_kwargs.style, stream
      setParams: {"max_tokens?": 7, "chat_template_kwargs.deep.er?": 1, stream_options.include_usage: true}
      setParamsByID:
        quick: {chat_template_kwargs.enable_thinking: false, chat_template_kwargs: {tone: dry}, "top_k?": 3}
""")
    settings = {name: value for name, value in config.models["a"].plugins["parameters"].items() if name != "enabled"}

    def sent(alias, **fields):
        request = Request(body={"messages": []} | fields, requested_model=alias)
        Parameters(ParametersSettings.model_validate(settings), None).rewrite_request(request)
        return request.max_tokens, request.body.get("top_k"), request.body["chat_template_kwargs"]

    own = {"style": "x", "deep": {"own": 2}}
    assert sent("a", chat_template_kwargs=own) == (7, None, {"deep": {"own": 2, "er": 1}})
    assert sent("quick", top_k=9) == (7, 9, {"deep": {"er": 1}, "enable_thinking": False, "tone": "dry"})
    assert "stream, stream_options.include_usage" in report
