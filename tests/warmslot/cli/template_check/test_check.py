import subprocess
import sys

import pytest

from benchmarks.support import models, templates
from benchmarks.support.forcing import scripted_file
from warmslot.cli.template_check.check import Mode, check_template
from warmslot.cli.template_check.scenarios import SCENARIOS
from warmslot.cli.template_check.source import read_template
from warmslot.config_loader import ConfigSource
from warmslot.errors import SetupError


async def findings_for(template, *keys):
    scenarios = [scenario for scenario in SCENARIOS if scenario.key in keys]
    return await check_template(templates.path_of(template).read_text(), models.llama_server(), scenarios)


def waiting(finding):
    return [mode for mode in Mode if finding.excess[mode] != 0]


async def test_each_drift_is_named_and_mended():
    findings = await findings_for("forgetful", "a", "c", "e", "fk", "g")
    assert [(finding.drifts, waiting(finding)) for finding in findings] == [
        ([], []),
        (["the reasoning is left out"], [Mode.BARE, Mode.NO_PAUSE]),
        (["the generation prompt is not kept"], [Mode.BARE]),
        (["the call is respelled"], [Mode.BARE]),
        (["earlier turns are rewritten", "the reasoning is left out"], [Mode.BARE, Mode.NO_PAUSE]),
    ]


async def test_text_that_a_template_moves_is_mended_only_by_the_pause():
    findings = await findings_for("moving", "a", "f")
    assert waiting(findings[0]) == [Mode.BARE, Mode.NO_PAUSE, Mode.KEEP]
    assert findings[1].skipped == "the template does not show these calls"


def run_command(target):
    return subprocess.run([sys.executable, "-m", "warmslot", "template", target], capture_output=True, text=True)


def test_the_command_reports_each_break_and_its_remedy():
    done = run_command(templates.path_of("trimming"))
    assert done.returncode == 0, done.stderr
    assert "Plain chat\n  Keeps its prefix.\n" in done.stdout
    assert "edges\n  Breaks: the reply is trimmed or respelled." in done.stdout
    assert "No pause is needed." in done.stdout
    assert "the server's prompts are those of transformers" in done.stdout


def test_the_command_explains_a_template_that_does_not_compile(tmp_path):
    (tmp_path / "broken.jinja").write_text("{% for %}")
    done = run_command(tmp_path / "broken.jinja")
    assert done.returncode == 1
    assert "does not take this template" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_template_is_found_in_a_file_a_model_or_the_configuration(tmp_path):
    model, strict = scripted_file(tmp_path, "steady"), templates.path_of("strict")
    (tmp_path / "c.yaml").write_text(
        f"models: {{own: {{model: {model}}}, given: {{model: {model}, args: [--chat-template-file, {strict}]}}}}"
    )
    setup = ConfigSource(tmp_path / "c.yaml").load()
    assert read_template("own", setup) == read_template(str(model), setup) == templates.path_of("steady").read_text()
    assert read_template("given", setup) == read_template(str(strict), setup) == strict.read_text()
    models.full_model()
    assert "<|im_start|>" in read_template("hf:HuggingFaceTB/SmolLM2-135M-Instruct", setup)
    with pytest.raises(SetupError, match=r"neither a file nor a configured model \(own, given\)"):
        read_template("other", setup)
