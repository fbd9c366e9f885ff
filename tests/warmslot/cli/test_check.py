from typer.testing import CliRunner

from warmslot.cli import app


def check(tmp_path, text):
    (tmp_path / "w.yaml").write_text(text)
    return CliRunner().invoke(app, ["check", "--config", str(tmp_path / "w.yaml")])


def test_a_good_file_is_summed_up(tmp_path):
    result = check(tmp_path, "models: {chat: {model: 'hf:a/b'}}")
    assert (result.exit_code, "chat: hf:a/b" in result.output) == (0, True)


def test_a_mistake_is_one_line(tmp_path):
    result = check(tmp_path, "models: {chat: {modle: 'hf:a/b'}}")
    assert result.exit_code == 1
    assert result.output == f"{tmp_path}/w.yaml:1: models.chat.modle: unknown key. Did you mean `model`?\n"


def test_all_mistakes_come_at_once_and_none_twice(workplace):
    lines = {
        "listne: 1": ["Did you mean `listen`?"],
        'api_keys: ["${UNSET}"]': ["UNSET is not set"],
        "plugin_order: [afinity]": [],
        "plugins: {afinity: true, overflow: {policy: drop}}": ["no such plugin", "'error' or 'trim'"],
        "models:": [],
        "  a: {modle: x, slots: many}": ["Did you mean `model`?", "valid integer"],
        "  b: {model: gone.gguf, args: --flash-atn on -t x}": [
            "no such file",
            "--flash-attn?",
            "-t x: expected a number",
        ],
        "  c: {model: 'hf:a/b', slots: 2, args: -np 3 --no-mmap}": ["contradicts", "--load-mode none"],
        "  d: {model: w.yaml, args: --lora gone.gguf --top-k}": ["not a GGUF", "--lora: no such file", "needs a value"],
        "  e: {urls: [x], api_key: k}": ["expected a URL"],
        "  f: {model: 'hf:a/b', devices: CUDA9, aliases: [a]}": ["names two models", "no device `CUDA9`"],
        "  g: {model: 'hf:a/b', args: '--rpc 127.0.0.1:1 -dev RPC0 -n -1 --seed -1 --jinja'}": [],
    }
    result = check(workplace, "\n".join(lines))
    expected = [(f"w.yaml:{number}: ", cause) for number, causes in enumerate(lines.values(), 1) for cause in causes]
    reports = result.output.splitlines()
    assert (result.exit_code, len(reports)) == (1, len(expected)), result.output
    assert [place in report and cause in report for report, (place, cause) in zip(reports, expected, strict=True)] == [
        True
    ] * len(expected)


def test_a_folders_flags_are_reported_once(workplace):
    result = check(workplace, "models_dir: models\nfolder_defaults: {args: --nonsense}")
    assert result.output == f"{workplace}/w.yaml:2: folder_defaults.args: this llama-server has no --nonsense.\n"


def test_with_no_binary_it_says_what_it_did_not_check(workplace):
    (workplace / "bin/llama-server").unlink()
    assert "No flag was checked" in check(workplace, "models: {chat: {model: 'hf:a/b', args: -t 1}}").output
