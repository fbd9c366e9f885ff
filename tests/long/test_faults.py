import pytest

from tests.long import faults


@pytest.mark.slow
def test_a_short_storm_leaves_no_wrong_answer_and_no_leak():
    findings = faults.run(requests=400, clients=16, seed=1, every=35)
    assert (findings.wrong, findings.leaks) == ([], [])
    assert findings.outcomes["right"] > 250
    assert sum(map(bool, findings.faults.values())) >= 4


def test_a_reply_from_another_conversations_state_would_be_noticed():
    findings = faults.Findings()
    client = faults.Client(None, 0, 1, findings)
    client._script = "abcdefghij"
    length = faults.scripted_model.REACH + faults.HEADER_TOKENS + 1
    assert [client._judge([], text, length) for text in ("bcdefghi", "bcdefghX")] == ["right", "wrong"]
