import pytest
from typer.testing import CliRunner

from warmslot.cli import app


@pytest.mark.parametrize("command", [["serve"], ["service", "install"]])
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("-ngl 99", "No such option: -ngl."),
        ("-ctk q8_0", "llama-server's flags follow --."),
        ("--flash-attn on", "llama-server's flags follow --."),
        ("--contxt 9", "Did you mean `--context`?"),
        ("-c 4096", "write --context 4096."),
        ("-- -ngl 99 -c 4096", "gone.gguf"),
    ],
)
def test_a_flag_of_llama_server_among_our_options_is_named(command, words, cause, tmp_path):
    arguments = [*command, "--model", "gone.gguf", *words.split()]
    result = CliRunner().invoke(app, arguments, env={"HOME": str(tmp_path), "WARMSLOT_HOME": str(tmp_path)})
    assert result.exit_code
    assert cause in " ".join(result.output.replace("│", " ").split())
