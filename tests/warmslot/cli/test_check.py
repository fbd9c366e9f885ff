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
