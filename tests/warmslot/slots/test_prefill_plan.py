import itertools

from hypothesis import given
from hypothesis import strategies as st

from warmslot.prefix.media import TAG
from warmslot.slots.prefill_plan import slice_ends

PICTURE = f"<__media:{'0' * 32}__>"


@given(st.lists(st.sampled_from(["word ", "x" * 90, "\n", PICTURE]), min_size=1, max_size=60), st.integers(64, 300))
def test_slices_are_near_their_length_and_split_no_picture(parts, length):
    text = "".join(parts)
    ends = list(slice_ends(text, 0, length))
    sizes = [end - start for start, end in itertools.pairwise([0, *ends])]
    assert ends[-1] == len(text)
    assert all(length <= size for size in sizes[:-1])
    assert all(0 < size <= 1.5 * length + len(PICTURE) for size in sizes)
    assert not any(tag.start() < end < tag.end() for tag in TAG.finditer(text) for end in ends)


def test_slices_end_between_words():
    text = "seven " * 100
    assert {text[end] for end in list(slice_ends(text, 3, 64))[:-1]} == {" "}
