"""The plugin, on a queue that calls its hooks as the scheduler does."""

import itertools
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmslot.plugin import Caller, Delta, Prompt, Record, Request
from warmslot_plugins.fair_share import FairShare, FairShareSettings


class Queue:
    def __init__(self, **settings):
        self.plugin = FairShare(FairShareSettings(**settings), None)
        self.waiting = {}

    def add(self, key, count=1, *, tokens=50, cached=0, weight=1, text="", header="", **body):
        for _ in range(count):
            request = Request(body=body, caller=Caller(id=key, scope=key, weight=weight), scope=header or key)
            record = Record(id=request.id, model="", scope="", caller=key, started=0)
            self.waiting[request] = record, tokens, cached, Prompt(text), self.plugin.watch_reply(request, Prompt(text))
        return request

    def start(self):
        request = min(self.waiting, key=self.plugin.prioritize)
        record, tokens, *_ = entry = self.waiting.pop(request)
        self.plugin.slot_granted(record, tokens)
        return request, *entry

    def serve(self, count=1):
        """On one slot. Returns the requests in the order in which they ran."""
        served = []
        for _ in range(count):
            request, record, tokens, cached, _, watch = self.start()
            record.prompt_tokens, record.cached_tokens = tokens + cached, cached
            watch(Delta(finish_reason="stop"))
            self.plugin.request_ended(record)
            served.append(request)
        return served


def keys(requests):
    return "".join(request.caller.id for request in requests)


@pytest.mark.parametrize("slack", [0, 512])
@pytest.mark.parametrize("weight", [0.01, 1, 1000])
def test_a_newcomer_is_next_whatever_waits(weight, slack):
    queue = Queue(slack=slack)
    queue.add("a", 50, weight=weight, text="system " * 400)
    queue.serve(5)
    queue.add("b")
    assert keys(queue.serve(2)) == "ba"


@given(st.tuples(st.integers(1, 4), st.integers(1, 4)), st.tuples(st.integers(20, 100), st.integers(20, 100)))
def test_tokens_go_by_weight_whatever_the_size_of_requests(weights, sizes):
    queue = Queue()
    for key, weight, tokens in zip("ab", weights, sizes, strict=True):
        queue.add(key, 20, weight=weight, tokens=tokens)
    counts = Counter(keys(queue.serve(20)))
    a, b = (counts[key] * tokens / weight for key, weight, tokens in zip("ab", weights, sizes, strict=True))
    assert abs(a - b) <= max(tokens / weight for weight, tokens in zip(weights, sizes, strict=True)) + 1


def test_work_counts_while_it_runs():
    queue = Queue()
    queue.add("a", 3, tokens=1000)
    queue.add("b", 9, tokens=300)
    running = [queue.start() for _ in range(6)]
    assert keys(request for request, *_ in running) == "abbbba"
    running[1][-1](Delta(generated=5000))
    assert queue.start()[0].caller.id == "a"


def test_reused_tokens_are_nearly_free():
    queue = Queue()
    queue.add("a", 20, tokens=90, cached=1000)
    queue.add("b", 20, tokens=100)
    assert Counter(keys(queue.serve(20))) == {"a": 10, "b": 10}


def test_a_quiet_time_earns_no_credit_and_a_lone_one_no_debt():
    queue = Queue()
    queue.add("b")
    queue.add("a", 60)
    queue.serve(50)
    queue.add("b", 10)
    assert Counter(keys(queue.serve(10))) == {"a": 5, "b": 5}


@pytest.mark.parametrize(("slack", "switches"), [(512, 3), (0, 39)])
def test_a_caller_stays_in_a_slot_that_holds_its_prefix_while_it_is_due(slack, switches):
    queue = Queue(slack=slack)
    for key in "ab":
        queue.add(key, 40, text=key * 3000)
    assert sum(one != other for one, other in itertools.pairwise(keys(queue.serve(40)))) == switches


@given(st.lists(st.tuples(st.integers(1, 5000), st.sampled_from("xy")), min_size=1, max_size=12))
def test_a_lone_user_is_served_in_order_of_arrival(requests):
    queue = Queue()
    sent = [queue.add("a", tokens=tokens, text=letter * 3000) for tokens, letter in requests]
    assert queue.serve(len(sent)) == sent


@pytest.mark.parametrize("field", ["user", "header"])
def test_users_divide_their_keys_share_and_do_not_add_to_it(field):
    queue = Queue()
    for name in "xyz":
        queue.add("a", 20, **{field: name})
    queue.add("b", 30)
    served = Counter(request.user for request in queue.serve(60))
    assert served[""] == 30
    assert all(abs(served[name] - 10) <= 1 for name in "xyz")


def test_a_new_user_for_each_request_starves_nobody():
    queue, names = Queue(), itertools.count()
    queue.add("a", 5, user="steady")
    queue.add("a", user="first")
    served = []
    for name in itertools.islice(names, 60):
        queue.add("a", user=f"{name}")
        served += queue.serve()
    assert sum(request.user == "steady" for request in served) == 5


def test_another_plugins_priority_prevails():
    queue = Queue()
    heavy = queue.add("a", 2, tokens=1_000_000)
    queue.add("b", 2)
    queue.serve()
    assert 0 < queue.plugin.prioritize(heavy) < 0.01
