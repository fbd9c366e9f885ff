from benchmarks import census
from benchmarks.support import models, templates
from warmslot.cli.template_check.check import check_template
from warmslot.cli.template_check.scenarios import SCENARIOS


async def test_the_totals_count_what_was_played_and_the_exceptions_name_the_rest():
    scenarios = [scenario for scenario in SCENARIOS if scenario.key in ("a", "f")]
    findings = await check_template(templates.path_of("moving").read_text(), models.llama_server(), scenarios)
    assert list(census.totals(findings))[-1] == "| All | 1 | 0 | 0 | 0 | 1 |"
    assert list(census.exceptions({"moving": findings})) == [
        f"- moving (a): waits with keep_reasoning: {findings[0].drifts[0]}",
        "- moving (f): not played: the template does not show these calls",
    ]
