from tests.warmslot.scheduler.test_scheduler import Bench
from warmslot.scheduler import room


def test_short_jobs_pass_one_that_waits_for_room_until_only_they_are_in_its_way():
    bench = Bench(slots=4, pool=1000)
    ann = bench.start("a" * 600)
    cat = bench.submit("c" * 950)
    bob = bench.start("b" * 100)
    assert bob
    bench.end(ann)
    assert bench.start("d" * 100) is None
    bench.end(bob)
    assert bench.scheduler.next(bench.now).job is cat


def test_a_promise_waits_only_for_other_promises():
    bench = Bench(slots=4, pool=1000)
    assert bench.start("a" * 100, can_pause=True)
    assert bench.start("b" * 100, promised_tokens=1000)
    assert bench.start("c" * 100, promised_tokens=200) is None
    assert bench.start("d" * 100, can_pause=True)


def test_the_youngest_that_can_pause_are_asked_to_until_the_rest_fit():
    bench = Bench(slots=4, pool=1000)
    grants = []
    for text, promised in zip("abcd", (0, 0, 0, 500), strict=True):
        bench.now += 1
        grants.append(bench.start(text * 200, can_pause=not promised, promised_tokens=promised).slot.grant)
    for oldest, paused in ((400, []), (500, [2]), (600, [2]), (700, [1, 2]), (900, [0, 1, 2])):
        grants[0].reserved_tokens = oldest
        room.pause_excess(grants[0].slot.replica)
        assert [number for number, grant in enumerate(grants) if grant.must_pause.is_set()] == paused
