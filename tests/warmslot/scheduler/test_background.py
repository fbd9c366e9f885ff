from tests.warmslot.scheduler.test_scheduler import Bench
from warmslot.scheduler import background, room
from warmslot.scheduler.state import State

NIGHT = {"is_background": True, "can_pause": True}
SEEDED = {"is_background": True}


def replying(bench, text, **fields):
    grant = bench.start(text, **fields).slot.grant
    grant.state = State.DECODE
    return grant


def paused(bench, grants):
    background.pause_for(bench.scheduler.waiting, bench.scheduler.replicas)
    return [number for number, grant in enumerate(grants) if grant.must_pause.is_set()]


def test_one_reply_is_paused_for_each_other_job_and_none_for_its_own_kind():
    bench = Bench(slots=4)
    grants = [replying(bench, "a" * 50, **SEEDED)]
    grants += [replying(bench, letter * length, **NIGHT) for letter, length in zip("bcd", (300, 100, 200), strict=True)]
    bench.submit("e", **NIGHT)
    assert paused(bench, grants) == []
    bench.now += 1
    ann = bench.submit("ann", priority=lambda: 1000)
    assert paused(bench, grants) == paused(bench, grants) == [2]
    bench.submit("bob", priority=lambda: 2000)
    assert paused(bench, grants) == [2, 3]
    bench.end(grants[2].plan)
    assert bench.scheduler.next(bench.now).job is ann


def test_replies_are_paused_for_room_and_for_pooling_but_not_in_vain():
    bench = Bench(slots=4, pool=1000)
    grants = [replying(bench, letter * 300, **NIGHT) for letter in "ab"] + [replying(bench, "c" * 300)]
    large = bench.submit("d" * 800)
    assert paused(bench, grants) == []
    bench.scheduler.withdraw(large)
    bench.submit("d" * 300)
    assert paused(bench, grants) == [0]

    bench = Bench(slots=4)
    grants = [replying(bench, letter, **NIGHT) for letter in "ab"]
    bench.submit("", is_pooling=True)
    assert paused(bench, grants) == [0, 1]


def test_an_older_background_reply_gives_up_its_room_before_a_younger_other():
    bench = Bench(slots=2, pool=1000)
    night = replying(bench, "a" * 400, **NIGHT)
    bench.now += 1
    ann = replying(bench, "b" * 400, can_pause=True)
    ann.reserved_tokens = 700
    room.pause_excess(ann.slot.replica)
    assert (night.must_pause.is_set(), ann.must_pause.is_set()) == (True, False)


def test_replies_that_cannot_be_paused_leave_the_last_slot_unless_it_is_the_only_one():
    assert Bench(slots=1).start("a", **SEEDED)
    for layout in ({"slots": 2}, {"slots": 1, "replicas": 2}):
        bench = Bench(**layout)
        replying(bench, "a", **SEEDED)
        assert not bench.start("b", **SEEDED)
        assert bench.start("c", **NIGHT)


def test_long_prompts_are_evaluated_one_after_another_while_people_are_about():
    bench = Bench(slots=4)
    assert bench.start("a" * 1000, **NIGHT)
    assert bench.start("b" * 1000, **NIGHT)

    bench = Bench(slots=4)
    bench.run("ann")
    assert bench.start("a" * 100, **NIGHT)
    long = bench.start("b" * 1000, **NIGHT).slot.grant
    assert not bench.start("c" * 100, **NIGHT)
    long.unevaluated = 100
    assert bench.scheduler.next(bench.now)


def test_beside_another_s_reply_prompts_wait_for_its_first_token_and_then_rest():
    bench = Bench(slots=4)
    ann = bench.start("a" * 100).slot.grant
    first = bench.submit("b" * 100, **NIGHT)
    assert not bench.scheduler.next(bench.now)
    ann.state = State.DECODE
    assert bench.scheduler.next(bench.now).job is first

    whole = bench.submit("c" * 1000, **NIGHT)
    stepping = bench.submit("d" * 1000, can_step=True, **NIGHT)
    assert not bench.scheduler.next(1.7)  # The first took 0.2 s.
    stepping_grant = bench.scheduler.next(1.9)
    assert stepping_grant.job is stepping
    stepping_grant.state = State.DECODE
    assert not bench.scheduler.next(100)
    bench.end(ann.plan)
    assert bench.scheduler.next(bench.now).job is whole
