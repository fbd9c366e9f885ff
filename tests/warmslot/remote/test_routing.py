from collections import Counter
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from warmslot.plugin import Request
from warmslot.prompts.conversation import Conversation
from warmslot.remote import routing
from warmslot.remote.routing import HEADER, SessionTable, WorkerLoad, best, ranked


@given(st.text(), st.lists(st.text(), min_size=2, unique=True))
def test_a_new_worker_changes_no_order_among_the_others(key, names):
    everyone = ranked(key, {name: name for name in names})
    assert ranked(key, {name: name for name in reversed(names[1:])}) == [name for name in everyone if name != names[0]]


def test_conversations_spread_evenly():
    workers = {name: name for name in "abcd"}
    shares = Counter(ranked(str(number), workers)[0] for number in range(4000))
    assert all(900 < share < 1100 for share in shares.values())


def test_the_holder_wins_unless_it_only_knows_a_common_opening():
    loads = [WorkerLoad(0, busy=3), WorkerLoad(3, busy=5), WorkerLoad(0, busy=1)]
    assert (best(loads, is_opening=False), best(loads, is_opening=True)) == (1, 2)
    assert best([WorkerLoad(0, 0), WorkerLoad(3, 1)], is_opening=True) == 1
    assert best([WorkerLoad(0, 9), WorkerLoad(0, 0)], is_opening=False) == 0


def test_sessions_are_bounded_and_kept_apart_by_scope(monkeypatch):
    monkeypatch.setattr(routing, "MAX_SESSIONS", 4)
    sessions = SessionTable()
    for keys in ("a,a,a", "b,a,a", "x,y,z"):
        sessions.note(Request(body={}, scope="s", headers={HEADER: keys}))
    assert [sessions.match("s", keys) for keys in ("x,y,z", "q,x,z", "q,r,a", "q,b,r")] == [3, 2, 1, 0]
    assert (sessions.match("t", "x,y,z"), sessions.recent_conversations()) == (0, 2)


def test_a_conversation_leaves_its_busy_holder_only_if_the_move_is_quicker_than_the_wait():
    idle = WorkerLoad(store="ours")
    holder = WorkerLoad(3, busy=4, store="ours", wait_seconds=20, move_seconds=2)
    assert best([holder, idle], is_opening=False) == 1
    assert best([replace(holder, move_seconds=19), idle], is_opening=False) == 0
    assert best([holder, replace(idle, wait_seconds=18)], is_opening=False) == 0
    assert best([holder, replace(idle, store="of another model"), WorkerLoad()], is_opening=False) == 0


def test_an_agent_that_has_moved_does_not_go_back():
    assert best([WorkerLoad(3, silent_seconds=60), WorkerLoad(3, silent_seconds=1)], is_opening=False) == 1


def test_a_worker_of_an_earlier_release_is_understood():
    assert WorkerLoad.of({"familiarity": 2, "busy": 1, "conversations": 5}) == WorkerLoad(2, 1, 5)


def test_another_question_on_a_long_text_is_known_to_the_worker_that_has_the_text():
    def keys(text):
        return routing.keys_of(Conversation.of(Request(body={"messages": [{"role": "user", "content": text}]})))

    sessions = SessionTable()
    for text in ("long " * 2000, "short " * 200):
        sessions.note(Request(body={}, headers={HEADER: keys(text + "Why?")}))
    assert [sessions.match("", keys(text + "How?")) for text in ("long " * 2000, "short " * 200)] == [1, 0]
