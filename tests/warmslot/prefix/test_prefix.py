from hypothesis import given
from hypothesis import strategies as st

from warmslot.prefix.index import PrefixIndex
from warmslot.prefix.prefix import Prefix, shiftable_length
from warmslot.text import common_length

texts = st.text("ab", max_size=12).map(str.encode)
contents = st.builds(Prefix, st.sampled_from(["", "key"]), texts, st.just(1))


def naive_length(a, b):
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


@given(st.integers(0, 1000), texts, texts, st.integers(0, 1000))
def test_common_length(before, a, b, after):
    a, b = (b"x" * before + text + b"x" * after for text in (a, b))
    assert common_length(a, b) == naive_length(a, b)


@given(st.lists(st.tuples(st.integers(0, 15), st.none() | contents)), contents)
def test_the_index_finds_what_a_scan_would(changes, wanted):
    index = PrefixIndex()
    for item, content in changes:
        index.put(item, content)
    shared = {
        item: naive_length(content.text, wanted.text)
        for item, content in dict(changes).items()
        if content and content.scope == wanted.scope
    }
    found = index.nearest(wanted, 3)
    assert [length for length, _ in found] == sorted(filter(None, shared.values()), reverse=True)[:3]
    assert all(shared[item] == length for length, item in found)
    longer = [content.text for content in dict(changes).values() if content and content.scope == wanted.scope]
    assert (index.covering(wanted, exactly=False) is not None) == any(text.startswith(wanted.text) for text in longer)
    assert (index.covering(wanted, exactly=True) is not None) == (wanted.text in longer)


def test_shifting_closes_gaps_in_what_is_held_but_not_in_what_is_wanted():
    assert shiftable_length(b"head AAAA BBBB CCCC", b"head BBBB CCCC new", 4) == len(b"head BBBB CCCC")
    assert shiftable_length(b"head AAAA BBBB CCCC DDDD", b"head BBBB DDDD", 4) == len(b"head BBBB DDDD")
    assert shiftable_length(b"head BBBB CCCC", b"head AAAA BBBB CCCC", 4) == len(b"head ")
    assert shiftable_length(b"head AAAA BBBB", b"head BBBB and more", 5) == len(b"head ")
