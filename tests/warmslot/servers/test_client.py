import orjson
from hypothesis import given
from hypothesis import strategies as st

from warmslot.servers.client import without_prompts

TEXTS = st.lists(st.sampled_from(["a", '"', ",", "\\", ',"prompt":"', '","generated":', "}"])).map("".join)
FIELDS = ("prompt", "generated", "other")


@given(st.lists(st.tuples(TEXTS, TEXTS, TEXTS), max_size=3), st.permutations(FIELDS))
def test_nothing_but_prompts_is_ever_cut(texts, order):
    slots = [{"id": number, **dict(zip(order, three, strict=True))} for number, three in enumerate(texts)]
    read = orjson.loads(without_prompts(orjson.dumps(slots)))
    assert [view | {"prompt": slot["prompt"]} for view, slot in zip(read, slots, strict=True)] == slots


def test_prompts_are_cut():
    slots = [{"id": 0}, {"id": 1, "prompt": 'Say "hi", "you"', "generated": "hi"}]
    assert orjson.loads(without_prompts(orjson.dumps(slots))) == [{"id": 0}, {"id": 1, "generated": "hi"}]
