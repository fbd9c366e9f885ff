import random

from hypothesis import given, settings
from hypothesis import strategies as st

from warmslot.observability.misses.alignment import Strictness, likeness, rejoined
from warmslot.observability.misses.near_copies import ANY_OTHER, Held, nearest_copy
from warmslot.prefix.media import WEIGHT, tag
from warmslot.prefix.prefix import Prefix
from warmslot.text import common_length

quick = settings(max_examples=40, derandomize=True, deadline=None)
texts = st.lists(st.sampled_from([b"a", b"bc", b"defg"]), max_size=60).map(b"".join)


def noise(seed, length):
    return random.Random(seed).randbytes(length)


@quick
@given(texts, texts)
def test_runs_are_shared_in_order_and_no_longer_than_what_was_held(old, new):
    runs, start = rejoined(old, new, Strictness(4, 0.5)), common_length(old, new)
    assert all(new[run.start : run.stop] in old[start:] for run in runs)
    edges = [start, *(edge for run in runs for edge in (run.start, run.stop)), len(new)]
    assert edges == sorted(edges)
    assert sum(map(len, runs)) <= len(old) - start


@quick
@given(st.integers(0, 5000), st.integers(1, 3000), st.integers(1, 3000), st.integers(0, 100_000))
def test_all_that_follows_a_change_is_found_however_much_is_added(head, before, after, added):
    start, rest = noise(0, head), noise(1, 4000)
    old, new = start + b"x" * before + rest, start + b"y" * after + rest + noise(2, added)
    assert likeness(old, new, head)
    assert sum(map(len, rejoined(old, new, ANY_OTHER))) == len(rest)


def test_a_short_ending_after_much_new_text_is_no_near_copy():
    old, new = (noise(seed, 2000) + noise(0, 400) for seed in (1, 2))
    assert rejoined(old, new, ANY_OTHER) == []


def test_the_same_question_about_another_picture_is_no_near_copy():
    old, new = (Prefix("", tag(digit * 32).encode() + WEIGHT + noise(0, 300), 400, media_tokens=300) for digit in "12")
    assert nearest_copy(new, {"messages": []}, 0, [Held(old, None)]) is None
