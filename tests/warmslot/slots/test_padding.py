from hypothesis import given
from hypothesis import strategies as st

from warmslot.slots.padding import FULL_BATCH, Padding


@given(st.integers(0, 5000), st.integers(1, 100_000), st.floats(1e-5, 1))
def test_filler_always_completes_the_last_batch_and_never_starts_another(new, context, seconds):
    filler = Padding(enabled=True, suspected=True).tokens_for(new, context, seconds)
    assert filler == 0 or (FULL_BATCH <= new % 512 + filler <= 512 and new % 512 < FULL_BATCH)


def test_it_pays_only_where_a_small_batch_is_much_slower():
    padding = Padding(enabled=True)
    assert padding.tokens_for(52, 2000, 0.01) == 0
    padding.observe(seconds=0.6, tokens=52, context=2000)
    assert padding.tokens_for(52, 2000, 0.01) == 0
    padding.observe(seconds=5, tokens=52, context=2000)
    assert [padding.tokens_for(new, 2000, 0.01) for new in (5, 52, 64, 512 + 52)] == [0, 12, 0, 12]
    assert padding.tokens_for(52, 100, 0.01) == 0


def test_beside_other_work_a_whole_batch_is_left_after_the_first_token():
    padding = Padding(enabled=True, suspected=True)
    assert [padding.tokens_for(new, 2000, 0.01, is_alone=False) for new in (52, 64, 65)] == [13, 1, 0]


def test_a_short_first_chat_does_not_clear_a_suspect():
    padding = Padding(enabled=True, suspected=True)
    padding.observe(seconds=0.2, tokens=30, context=30)
    assert padding.tokens_for(52, 2000, 0.01) > 0
    assert Padding(enabled=False, suspected=True).tokens_for(52, 2000, 0.01) == 0
