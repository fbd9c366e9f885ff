"""The bounds on a body's depth, and on the work of making its choices."""

import pytest

from warmslot.edge.body import MAX_DEPTH, parse_json
from warmslot.errors import RequestError


@pytest.mark.parametrize(("opening", "closing"), [(b"[", b"]"), (b'{"a":', b"}")])
def test_a_body_may_be_as_deep_as_the_limit_and_no_deeper(opening, closing):
    def body(depth):
        return b'{"flat": [[1], {}], "deep": %b1%b}' % (opening * (depth - 1), closing * (depth - 1))

    assert "deep" in parse_json(body(MAX_DEPTH))
    with pytest.raises(RequestError, match="`deep` is nested"):
        parse_json(body(MAX_DEPTH + 1))
