import pytest

from benchmarks.support import models
from warmslot.cli.template_check.check import check_template
from warmslot.cli.template_check.differences import Kind, differences
from warmslot.cli.template_check.report import report
from warmslot.cli.template_check.scenarios import SCENARIOS

TURN = "<|user|>\nWhat is the weather like in the hills?<|end|>\n"


@pytest.mark.parametrize(
    ("server", "found"),
    [
        (TURN, []),
        (TURN.replace("\n", ""), [(Kind.SPACING, "\n", ""), (Kind.SPACING, "\n", "")]),
        (TURN.replace("<|end|>", "</s>"), [(Kind.MARKER, "<|end|>", "</s>")]),
        (TURN.replace("<|end|>", ""), [(Kind.MARKER, "<|end|>", "")]),
        (TURN.replace("?", ""), [(Kind.LOST_TEXT, "?", "")]),
        (f"{TURN}None", [(Kind.ADDED_TEXT, "", "None")]),
        (TURN.replace("the hills", "these parts"), [(Kind.OTHER_TEXT, "the hills", "these parts")]),
        ("", [(Kind.LOST_TEXT, TURN, "")]),
    ],
)
def test_each_difference_is_found_and_named(server, found):
    assert [(one.kind, one.reference, one.server) for one in differences(TURN, server)] == found


# The server gives a template a date of its own, and transformers does not.
TEMPLATE = """{{ bos_token }}
{%- for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}
{%- if tools %}{% set seen = [] %}{{ seen.append(1) or "" }}
{%- elif enable_thinking is not defined or enable_thinking %}{{ "" if date_string is defined else "Be brief." }}
{%- else %}{{ " " if date_string is defined }}{% endif %}
{%- if add_generation_prompt %}<|assistant|>{% endif %}"""


async def test_the_report_says_where_the_server_differs_and_whether_that_matters():
    scenarios = [scenario for scenario in SCENARIOS if scenario.key in ("a", "b", "e", "f")]
    text = "\n".join(report(await check_template(TEMPLATE, models.llama_server(), scenarios)))
    assert "<|end|>', transformers has 'Be brief.', and the server ' '." in text
    assert "  Differs from transformers, and it matters:\n    As above: lost text." in text
    assert "  Differs from transformers only in spacing:\n    Spacing: after " in text
    assert "transformers refuses a turn: SecurityError" in text
    assert "In 3 of 3 conversations" in text
    assert text.endswith("2 in a way that matters, and 1 only in spacing.")
