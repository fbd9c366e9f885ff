"""The example that answers known questions."""

import pytest

from tests.support import four_apis
from tests.support.examples import example, holding_only, on_and_off
from warmslot.testing import Harness

ANSWERS = {"Where is the office?": "On the third floor."}


@on_and_off
def test_a_known_question_is_answered_in_every_api_and_reaches_no_model(is_on):
    harness = Harness([], config={"plugins": example("faq", is_on, answers=ANSWERS)})
    answers = [
        four_apis.post(harness, api, four_apis.body_for(api, "where is  the OFFICE"), stream=stream).content
        for api in four_apis.APIS
        for stream in (False, True)
    ]
    with holding_only(is_on):
        assert set(answers) == {"On the third floor."}
        assert "OFFICE" not in str(harness.sent)


@pytest.mark.parametrize(
    ("question", "fields"),
    [("Where is the office party?", {}), ("Where is the office?", {"response_format": {"type": "json_object"}})],
)
def test_another_question_or_one_that_wants_json_goes_to_the_model(question, fields):
    harness = Harness([], config={"plugins": example("faq", answers=ANSWERS)})
    assert harness.chat(question, "{}", **fields).reply.content == "{}"
