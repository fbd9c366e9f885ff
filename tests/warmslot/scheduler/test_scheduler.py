from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from warmslot.cache.catalog import Catalog
from warmslot.cache.snapshot import Snapshot
from warmslot.llamacpp.capabilities import Capabilities, Feature, Resume
from warmslot.prefix.prefix import Prefix
from warmslot.scheduler.cost_model import CostModel
from warmslot.scheduler.queue import Scheduler
from warmslot.scheduler.state import Action, Job, Slot, State
from warmslot_plugins.affinity import Affinity, AffinitySettings

SYSTEM = "s" * 1000


def content(text, scope=""):
    return Prefix(scope, text.encode(), len(text), conversation_key=text.removeprefix(SYSTEM)[:1])


class Bench:
    """A token a character, 2 ms to evaluate one, 20 ms to generate one, and snapshots that cost little."""

    def __init__(self, slots=2, replicas=1, pool=None, token_bytes=1000, snapshots=True, rewinds=True):
        lost = {} if snapshots else {Feature.SNAPSHOTS: ""}
        self.snapshots = Catalog()
        costs = CostModel(
            Capabilities(token_bytes=token_bytes, lost=lost, saved=Resume.ANYWHERE if rewinds else Resume.END)
        )
        self.scheduler = Scheduler(costs, self.snapshots)
        self.now = 0.0
        for _ in range(replicas):
            self.scheduler.set_up(self.scheduler.add_replica(slots, pool), True)

    def submit(self, text, scope="", **fields):
        score = Affinity(AffinitySettings(), None).score_slot
        fields = {"max_tokens": 10_000, "reserved_tokens": len(text), "score": score} | fields
        job = Job(content=content(text, scope), arrived=self.now, **fields)
        self.scheduler.submit(job, self.now)
        return job

    def start(self, text, **fields):
        job = self.submit(text, **fields)
        grant = self.scheduler.next(self.now)
        assert grant is None or grant.job is job
        return grant and grant.plan

    def end(self, plan):
        self.now += 1
        if isinstance(plan.source, Slot):
            self.scheduler.release(plan.source.grant, plan.source.content, self.now)
        for cleared in plan.cleared:
            self.scheduler.release(cleared, None, self.now)
        self.scheduler.release(plan.slot.grant, plan.slot.content, self.now)
        return plan

    def run(self, text, **fields):
        return self.end(self.start(text, **fields))

    def save(self, text):
        self.snapshots.put(snapshot := Snapshot(content(text)))
        return snapshot


def test_a_conversation_returns_to_its_slot_with_nothing_saved():
    bench = Bench()
    first = bench.run("a" * 100)
    bench.run("b" * 100)
    again = bench.run("a" * 150)
    assert (again.slot, again.reused, again.save, again.source) == (first.slot, 100, False, None)


def test_a_turn_stays_in_its_slot_unless_a_plugin_charges_for_that():
    for charge, stays in ((0, True), (100, False)):
        bench = Bench()
        home = bench.run("a" * 100).slot
        bench.submit("a" * 150, score=lambda option, home=home, charge=charge: charge * (option.slot == home.id))
        assert (bench.scheduler.next(bench.now).plan.slot is home) == stays


def test_jobs_choose_by_priority_and_then_by_arrival():
    bench = Bench(slots=4)
    jobs = [
        bench.submit(text, priority=lambda rank=rank: rank) for text, rank in zip("abcd", (1, 0, 1, -1), strict=True)
    ]
    assert [jobs.index(bench.scheduler.next(0).job) for _ in jobs] == [3, 1, 0, 2]


def test_pooling_jobs_share_a_replica_only_with_each_other_and_let_a_chat_have_its_turn():
    bench = Bench(slots=3)
    idle = [bench.run(text * 100).slot for text in "abc"]
    first = bench.start("", is_pooling=True)
    assert {first.slot, *(cleared.slot for cleared in first.cleared)} == set(idle)
    for cleared in first.cleared:
        bench.scheduler.release(cleared, None, 0)
    first.cleared = []
    second, chat = bench.start("", is_pooling=True), bench.submit("d")
    assert bench.start("", is_pooling=True) is None
    for plan in (first, second):
        bench.end(plan)
    assert bench.scheduler.next(bench.now).job is chat


def test_a_snapshot_that_holds_more_beats_a_slot_that_could_be_added_to():
    bench = Bench()
    bench.run("a" * 100)
    snapshot = bench.save("a" * 1000)
    assert bench.run("a" * 1050).source is snapshot


def test_a_conversations_own_snapshot_beats_a_stranger_whose_text_has_more_tokens_a_byte():
    bench = Bench(slots=1)
    stranger = bench.run(SYSTEM + "z" * 1000).slot
    bench.scheduler.hold(stranger, replace(stranger.content, tokens=6000))
    snapshot = bench.save(SYSTEM + "a" * 500)
    assert bench.run(SYSTEM + "a" * 550).source is snapshot


def test_a_slow_first_prompt_is_not_given_up_on_just_as_it_ends():
    bench = Bench()
    first = bench.start(SYSTEM + "a", max_tokens=1)
    bench.submit(SYSTEM + "b", max_tokens=1)
    assert bench.scheduler.next(60) is None
    first.slot.grant.state = State.DECODE
    assert bench.scheduler.next(60.1) is None
    assert bench.scheduler.next(120)


def test_the_stalest_conversation_is_evicted_and_saved():
    bench = Bench()
    first = bench.run("a" * 100)
    bench.run("b" * 100)
    third = bench.run("c" * 100)
    assert (third.slot, third.save, third.displaced) == (first.slot, True, content("a" * 100))


def test_a_snapshot_is_passed_over_only_for_a_prefill_that_was_measured_to_be_faster():
    measured = {"prefill": 0.002, "restore": [1e-9]}
    for token_bytes, rates, is_restored in ((1000, measured, True), (10**7, measured, False), (10**7, {}, True)):
        bench = Bench(token_bytes=token_bytes)
        bench.scheduler.costs.recall(rates)
        snapshot = bench.save("a" * 100)
        assert (bench.run("a" * 150).source is snapshot) == is_restored


def test_an_extend_only_snapshot_is_never_rewound():
    bench = Bench(rewinds=False)
    snapshot = bench.save("a" * 100)
    assert bench.run("a" * 90 + "b" * 50).source is None
    assert bench.run("a" * 150).source is snapshot


def test_another_scope_or_a_fresh_request_reuses_nothing():
    bench = Bench(slots=1)
    bench.save("a" * 100)
    bench.run("a" * 100)
    assert bench.run("a" * 100, no_cache=True).reused == 0
    assert bench.run("a" * 100, scope="other").reused == 0


def test_a_job_waits_for_a_shared_prefill_and_lets_a_stranger_pass():
    bench = Bench(slots=3)
    first = bench.start(SYSTEM + "a" * 50)
    assert bench.start(SYSTEM + "b" * 50) is None
    assert first.slot.grant.cuts_that(Action.SHARE) == [1050]
    assert bench.start("z" * 50)


def test_a_job_waits_for_a_shared_prefill_that_would_take_turns_with_its_own():
    bench = Bench(slots=4)
    bench.start(SYSTEM * 2 + "a" * 600, can_step=True, max_tokens=1)
    assert bench.start(SYSTEM * 2 + "b" * 600, can_step=True, max_tokens=1) is None


def test_a_job_waits_for_a_reply_only_while_that_is_cheaper():
    for tokens_left, waits in ((5, True), (5000, False)):
        bench = Bench()
        holder = bench.start(SYSTEM + "a", max_tokens=tokens_left).slot.grant
        holder.state = State.DECODE
        assert (bench.start(SYSTEM + "b", max_tokens=1) is None) == waits


def test_nobody_waits_for_ever_for_a_reply_that_should_have_ended():
    bench = Bench()
    bench.start(SYSTEM + "a", max_tokens=5).slot.grant.state = State.DECODE
    assert bench.start(SYSTEM + "b", max_tokens=1) is None
    assert bench.scheduler.next(bench.now + 60)


def test_a_busy_replica_is_avoided_and_its_prefix_copied():
    bench = Bench(replicas=2)
    idle = bench.run(SYSTEM + "a" * 50)
    busy = bench.start("z" * 5000)
    plan = bench.start(SYSTEM + "b" * 50)
    assert plan.slot.replica is not busy.slot.replica
    assert plan.reused == 1000
    assert idle.slot in (plan.slot, plan.source)


def test_a_shared_pool_admits_by_tokens_in_order_and_clears_idle_slots():
    bench = Bench(slots=4, pool=1000)
    idle = bench.run("a" * 400)
    running = bench.start("b" * 700)
    (cleared,) = running.cleared
    assert (cleared.slot, cleared.plan.displaced) == (idle.slot, content("a" * 400))
    large = bench.submit("c" * 700)
    assert bench.start("d" * 400) is None
    bench.end(running)
    assert bench.scheduler.next(bench.now).job is large


def test_without_snapshots_nothing_is_saved_or_copied():
    bench = Bench(snapshots=False)
    plans = [bench.run(SYSTEM + letter * 500) for letter in "abca"]
    assert not any(plan.save or plan.source for plan in plans)


def test_a_job_of_a_dead_server_releases_nothing():
    bench = Bench(slots=1)
    old = bench.start("a")
    grant = old.slot.grant
    for up in (False, True):
        bench.scheduler.set_up(old.slot.replica, up)
    assert bench.start("b")
    bench.scheduler.release(grant, None, 0)
    assert bench.start("c") is None


@given(
    st.lists(st.tuples(st.booleans(), st.sampled_from("abcd"), st.integers(1, 600)) | st.integers(0, 9), max_size=60),
    st.sampled_from([None, 2000]),
    st.booleans(),
)
def test_every_job_is_served_and_no_slot_or_pool_is_overbooked(steps, pool, snapshots):
    bench = Bench(slots=2, replicas=2, pool=pool, snapshots=snapshots)
    running, unserved = [], set()

    def dispatch():
        while grant := bench.scheduler.next(bench.now):
            unserved.remove(grant.job)
            running.append(grant.plan)
            assert len({plan.slot for plan in running}) == len(running)
            for replica in bench.scheduler.replicas if pool else ():
                assert sum(plan.slot.grant.reserved_tokens for plan in running if plan.slot.replica is replica) <= pool

    for step in steps:
        if isinstance(step, tuple):
            unserved.add(bench.submit(SYSTEM * step[0] + step[1] * step[2]))
        elif running:
            bench.end(running.pop(step % len(running)))
        dispatch()
    while running:
        bench.end(running.pop())
        dispatch()
    assert not unserved


def test_a_short_chat_is_saved_only_if_that_is_quicker_than_evaluating_it_again():
    for token_seconds, is_saved in ((1e-2, True), (1e-5, False)):
        bench = Bench(slots=1)
        bench.scheduler.costs.prefill.observe(10_000 * token_seconds, 10_000)
        bench.run("a" * 30)
        assert bench.run("b" * 300).save == is_saved
        assert bench.run("c" * 300).save
