"""The bounds on a body's depth, and on the work of making its choices."""

import pytest

from tests.support.dialects import parsed
from warmslot.api.body import parse_json
from warmslot.api.dialects.openai import Chat, TextCompletion
from warmslot.errors import RequestError
from warmslot.validation.fields import MAX_DEPTH


@pytest.mark.parametrize(("opening", "closing"), [(b"[", b"]"), (b'{"a":', b"}")])
def test_a_body_may_be_as_deep_as_the_limit_and_no_deeper(opening, closing):
    def body(depth):
        return b'{"flat": [[1], {}], "deep": %b1%b}' % (opening * (depth - 1), closing * (depth - 1))

    assert "deep" in parse_json(body(MAX_DEPTH))
    with pytest.raises(RequestError, match="`deep` is nested"):
        parse_json(body(MAX_DEPTH + 1))


def test_each_choice_of_each_prompt_has_its_own_body_seed_and_id():
    body = {"prompt": [[1, 2], "b"], "n": 2, "seed": 7, "logit_bias": [[3, 1]]}
    first, *others = requests = parsed(TextCompletion(), body, id="r").requests
    assert [(one.id, one.body["prompt"], one.body["seed"]) for one in requests] == [
        ("r", [1, 2], 7),
        ("r.1", [1, 2], 8),
        ("r.2", "b", 7),
        ("r.3", "b", 8),
    ]
    first.body["prompt"].clear()
    first.body["logit_bias"][0].clear()
    assert (others[0].body["prompt"], [one.body["logit_bias"] for one in others]) == ([1, 2], [[[3, 1]]] * 3)


def test_many_choices_of_a_very_long_chat_are_refused():
    def choices(n):
        messages = [{"role": "user", "content": "a"} for _ in range(10_000)]
        return parsed(Chat(), {"messages": messages, "n": n}).requests

    assert len(choices(4)) == 4
    with pytest.raises(RequestError, match="`n` is too high"):
        choices(64)
