import itertools

from hypothesis import given
from hypothesis import strategies as st

from warmslot.prefix.media import WEIGHT
from warmslot.slots.forecast import in_batches, slice_ends
from warmslot.slots.slices import MEDIA

PICTURE = f"<__media:{'0' * 32}__>".encode() + WEIGHT
PARTS = st.sampled_from([b"word ", b"x" * 90, b"\n", PICTURE])


@given(st.lists(PARTS, min_size=1, max_size=60), st.integers(64, 300))
def test_slices_are_near_their_length_and_have_at_most_one_picture_each(parts, length):
    text = b"".join(parts)
    ends = list(slice_ends(text, 0, length))
    slices = [text[start:end] for start, end in itertools.pairwise([0, *ends])]
    assert b"".join(slices) == text
    assert all(slices)
    assert sum(piece.count(PICTURE) for piece in slices) == len(MEDIA.findall(text))
    for piece in slices:
        assert piece.count(PICTURE) <= 1
        assert all(len(words) <= 1.5 * length for words in piece.split(PICTURE))
    if PICTURE not in text:
        assert all(len(piece) >= length for piece in slices[:-1])


def test_slices_end_between_words():
    text = b"seven " * 100
    assert {text[end] for end in list(slice_ends(text, 3, 64))[:-1]} == {ord(" ")}


def test_a_slice_fills_a_batch_that_the_user_has_made_large():
    assert [in_batches(64, 128), in_batches(512, 2048), in_batches(2048, 1024)] == [64, 2048, 2048]
