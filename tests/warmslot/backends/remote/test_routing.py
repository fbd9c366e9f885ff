from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from tests.support.templates import assistant, system, user
from warmslot.backends.remote import routing
from warmslot.backends.remote.routing import HEADER, SessionKey, SessionTable, WorkerLoad, best, ranked
from warmslot.plugin import Request


def trail(*messages, scope=""):
    return SessionKey.of(Request(body={"messages": list(messages)}, scope=scope))


@given(st.text(), st.lists(st.text(), min_size=2, unique=True))
def test_a_new_node_changes_no_order_among_the_others(key, names):
    everyone = ranked(key, {name: name for name in names})
    assert ranked(key, {name: name for name in reversed(names[1:])}) == [name for name in everyone if name != names[0]]


def test_conversations_spread_evenly():
    nodes = {name: name for name in "abcd"}
    shares = Counter(ranked(trail(user(str(number))).first, nodes)[0] for number in range(4000))
    assert all(900 < share < 1100 for share in shares.values())


def test_a_trail_outlasts_what_clients_change_but_not_its_scope():
    first = trail(system("It is 10:00."), user("Hi"))
    second = trail(system("It is 10:05."), user("Hi"), assistant("Hello"), user("More"))
    assert (second.first, second.previous) == (first.first, first.current)
    assert (first.is_opening, second.is_opening) == (True, False)
    assert trail(user("Hi"), scope="other").first != first.first


def test_the_holder_wins_unless_it_only_knows_a_common_opening():
    offers = [WorkerLoad(0, busy=3), WorkerLoad(3, busy=5), WorkerLoad(0, busy=1)]
    assert (best(offers, is_opening=False), best(offers, is_opening=True)) == (1, 2)
    assert best([WorkerLoad(0, 0), WorkerLoad(3, 1)], is_opening=True) == 1
    assert best([WorkerLoad(0, 9), WorkerLoad(0, 0)], is_opening=False) == 0


def test_visits_are_bounded_and_kept_apart_by_scope(monkeypatch):
    monkeypatch.setattr(routing, "MAX_VISITS", 4)
    visits = SessionTable()
    for keys in ("a,a,a", "b,a,a", "x,y,z"):
        visits.note(Request(body={}, scope="s", headers={HEADER: keys}))
    assert [visits.familiarity("s", keys) for keys in ("x,y,z", "q,x,z", "q,r,a", "q,b,r")] == [3, 2, 1, 0]
    assert (visits.familiarity("t", "x,y,z"), visits.recent_conversations()) == (0, 2)
