import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmslot.observability.highlights import highlighted

TAIL = " and then the text goes on as before"


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        (f"5{TAIL}", f"6{TAIL}, and further", (["5"], ["6"])),
        (TAIL, f"added{TAIL}", ([""], ["added"])),
        (f"a{TAIL} cat is in the garden now", f"b{TAIL} dog is in the garden now", (["a", "cat"], ["b", "dog"])),
        ("cat?", "dog?", (["cat"], ["dog"])),
        ("", "new", ([""], ["new"])),
    ],
)
def test_only_changes_are_marked(old, new, changes):
    assert tuple([piece.text for piece in side if piece.is_change] for side in highlighted(old, new)) == changes


texts = st.lists(st.sampled_from(["a", "b" * 9, TAIL]), max_size=8).map("".join)


@given(texts, texts)
def test_the_pieces_spell_both_texts(old, new):
    assert ["".join(piece.text for piece in side) for side in highlighted(old, new)] == [old, new]
