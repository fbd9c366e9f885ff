import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmslot.prefix.prefix import Prefix
from warmslot.scheduler.arrivals import Arrivals
from warmslot.scheduler.crowding import Drag, Run


def chat(name, scope=""):
    return Prefix(scope, name.encode() * 100, 100, conversation_key=name)


def after(order):
    arrivals = Arrivals()
    for name in order:
        arrivals.arrive(chat(name))
    return arrivals


@pytest.mark.parametrize(
    ("order", "expected"),
    [("aaa", "a"), ("aba", "b"), ("abcabca", "b"), ("a1a2a3", "a"), ("abbb", "b"), ("aabbaabbaabb", "a")],
)
def test_the_order_so_far_tells_who_is_next(order, expected):
    arrivals = after(order)
    assert arrivals.likeliest()[0] == chat(expected)
    assert arrivals.chance(chat(expected)) > 0.5


def test_an_agent_is_next_once_its_sub_agent_has_answered():
    arrivals = Arrivals()
    for name in "ass":
        arrivals.arrive(chat(name))
        arrivals.await_tool(chat(name))
    assert arrivals.likeliest()[0] == chat("s")
    arrivals.arrive(chat("s"))
    assert arrivals.likeliest()[0] == chat("a")


def test_another_scope_is_another_conversation_and_a_forgotten_one_is_not_expected():
    arrivals = after("aba")
    assert not arrivals.chance(chat("b", "eve"))
    arrivals.forget(lambda content: content == chat("b"))
    assert arrivals.likeliest()[0] == chat("a")


@given(st.text("abcdefghij", max_size=40))
def test_chances_add_up_to_one_at_most(order):
    arrivals = after(order)
    assert sum(arrivals.chance(chat(name)) for name in set(order)) <= 1 + 1e-9


def test_the_drag_of_idle_cells_is_found_despite_a_disturbed_run():
    drag = Drag()
    for number, disturbance in enumerate([1, 1, 1, 5, 1, 1]):
        cells = 1000 * number
        drag.observe(Run(disturbance * 500 * (1e-3 + cells * 1e-6), 500, 250, cells))
    assert drag.value == pytest.approx(1e-6)


def test_a_prompt_that_is_slow_for_its_own_length_says_nothing_of_idle_cells():
    drag = Drag()
    drag.observe(Run(1, 500, 250, 0))
    drag.observe(Run(80, 8000, 4000, 600))
    assert not drag.value
