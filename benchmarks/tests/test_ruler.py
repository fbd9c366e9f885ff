import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.prose import Prose
from benchmarks.rig import Rig
from benchmarks.ruler import Ruler, distinct_tokens


@pytest.fixture(scope="module")
def ruler(tmp_path_factory):
    with Ruler.open(Rig(), tmp_path_factory.mktemp("ruler")) as ruler:
        yield ruler


@pytest.mark.parametrize(
    ("prompts", "expected"),
    [
        ([], 0),
        ([[1, 2, 3], [1, 2, 3]], 3),
        ([[1, 2, 3, 4], [1, 2]], 4),
        ([[1, 2, 3], [9], [1, 2, 4]], 5),
        ([[1, 2, 3], [9, 2, 3]], 6),
    ],
)
def test_a_token_counts_once_for_each_prefix_that_it_follows(prompts, expected):
    assert distinct_tokens(prompts) == expected


@given(st.lists(st.lists(st.integers(0, 2), max_size=6)))
def test_distinct_tokens_are_as_many_as_distinct_prefixes(prompts):
    prefixes = {tuple(prompt[: end + 1]) for prompt in prompts for end in range(len(prompt))}
    assert distinct_tokens(prompts) == len(prefixes)


@pytest.mark.parametrize(("after_cut", "markers"), [(True, 12), (False, 11)])
def test_the_floor_is_the_message_and_the_markers_of_chatml(ruler, after_cut, markers):
    message = {"role": "user", "content": "one two three four"}
    assert ruler.floor([message], after_cut=after_cut) == 4 + markers


def test_prose_has_the_length_asked_for_and_follows_its_seed(ruler):
    first, again, other = (Prose(ruler, seed).passage(300) for seed in (1, 1, 2))
    assert len(ruler.tokens(first)) == 300
    assert first == again != other
