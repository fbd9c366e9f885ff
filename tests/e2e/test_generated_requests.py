"""A short part of `python -m tests.long.fields`."""

from tests.long import fields


def test_no_generated_request_ends_a_server_or_keeps_a_bystander_out():
    outcome = fields.run(count=120, seed=1)
    assert (outcome.ended, outcome.failed) == (0, [])
    assert outcome.statuses[200] > 40
    assert outcome.statuses[400] > 20
    assert set(outcome.bystander) == {200}
    assert outcome.peak_megabytes < 300
