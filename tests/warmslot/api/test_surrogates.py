import json
import re

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmslot.api.json_text import without_broken_characters


@settings(derandomize=True)
@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "😀", "\\", "ud83d", "é", '"']), max_size=8).map("".join))
def test_only_lone_halves_are_replaced(text):
    sent = json.dumps(text)
    assert orjson.loads(without_broken_characters(sent.encode())) == re.sub(
        "[\ud800-\udfff]", "\ufffd", json.loads(sent)
    )


@pytest.mark.parametrize("broken", ["😀".encode()[:2], "😀".encode()[:3], "€".encode()[:2], b"\xed\xa0\xbd"])
def test_a_character_that_was_cut_as_bytes_is_replaced(broken):
    assert without_broken_characters("😀é€".encode() + broken + b"a").decode() == "😀é€\ufffda"
