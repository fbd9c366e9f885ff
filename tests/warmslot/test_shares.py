import contextvars

from hypothesis import given
from hypothesis import strategies as st

from warmslot.plugin import ScopedCache
from warmslot.shares import account


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 150))))
def test_no_scope_pushes_out_one_that_holds_less_and_the_limit_holds(writes):
    cache = ScopedCache(100, len)
    cache["ann", 0] = "a" * 30
    for key, size in writes:
        cache["bob", key] = "b" * size
        assert cache.size == 30 + sum(len(cache.get(("bob", one)) or "") for one in range(21)) <= 100
    assert ("ann", 0) in cache


def test_within_a_scope_the_value_used_longest_ago_goes():
    cache = ScopedCache(2)
    cache["", "a"], cache["", "b"] = 1, 2
    cache.get(("", "a"))
    cache["", "c"] = 3
    assert [cache.get(("", key)) for key in "abc"] == [1, None, 3]


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(1, 12)), min_size=30))
def test_a_client_gains_no_room_by_spreading_over_many_scopes(writes):
    def as_bob():
        account.set("bob")
        for scope, size in writes:
            cache[f"bob {scope}", 0] = "b" * size

    cache = ScopedCache(100, len)
    cache["ann", 0] = "a" * 30
    contextvars.copy_context().run(as_bob)
    assert ("ann", 0) in cache
    assert cache.size <= 100
