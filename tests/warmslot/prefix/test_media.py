from hypothesis import given
from hypothesis import strategies as st

from warmslot.cache.catalog import Catalog
from warmslot.cache.snapshot import Snapshot
from warmslot.llamacpp.capabilities import Capabilities, Feature
from warmslot.prefix.media import MAX_COSTS, TAG, WEIGHT, MediaCosts, Tokens, tag
from warmslot.prefix.prefix import Prefix
from warmslot.scheduler.cost_model import CostModel
from warmslot.scheduler.queue import Scheduler
from warmslot.scheduler.state import Job, State
from warmslot_plugins.affinity import Affinity, AffinitySettings

SIZES = st.sampled_from([(64, 64), (640, 480), (480, 640), (8192, 1)])


def image(number, size=(64, 64)):
    return tag(f"{number:032x}", size)


def price(size):
    return size[0] // 8 + 3


@given(st.lists(st.lists(SIZES, min_size=1, max_size=4), max_size=8))
def test_what_is_called_measured_is_exact_and_a_prompt_once_counted_sums_right(prompts):
    costs = MediaCosts(500)
    for sizes in prompts:
        tags, real = [image(*pair) for pair in enumerate(sizes)], sum(map(price, sizes))
        assert all(map(TAG.fullmatch, tags))
        costs.learn("", tags, real)
        assert abs(costs.of("", tags).total - real) <= len(tags)
        assert all(costs.of("other", [image(99, size)]).measured in (0, price(size)) for size in sizes)


def test_a_new_size_is_guessed_from_the_nearest():
    costs = MediaCosts(500)
    assert costs.of("", [image(1)]) == Tokens(guessed=500)
    costs.learn("", [image(1)], 10)
    costs.learn("", [image(2, (900, 900)), image(3)], 310)
    assert costs.of("", [image(4), image(5, (800, 800))]) == Tokens(measured=10, guessed=300)


def test_media_of_unknown_size_stay_in_their_scope_and_are_bounded():
    costs = MediaCosts(500)
    for number in range(MAX_COSTS + 1):
        costs.learn("a", [image(number, None)], 10)
    known = [costs.are_measured(scope, [image(number, None)]) for scope, number in (("a", 0), ("a", 1), ("b", 1))]
    assert known == [False, True, False]


def content(number, question="?", lead=""):
    """A token a character, and 50 for the image."""
    text = (lead + image(number)).encode() + WEIGHT + question.encode()
    return Prefix("", text, len(text) - len(WEIGHT) + 50, str(number), media_tokens=50)


def test_a_prefix_counts_an_image_whole_or_not_at_all():
    held = content(1, lead="s" * 100)
    assert held.tokens_in(held.shared_with(content(2, lead="s" * 100))) == 100 + len("<__media:") + 31
    assert held.tokens_in(held.shared_with(content(1, "!", lead="s" * 100))) == held.tokens - 1


class Bench:
    """Encoding takes ten seconds."""

    def __init__(self, replicas=1, snapshots=False):
        self.saved = Catalog()
        costs = CostModel(Capabilities(lost={} if snapshots else {Feature.SNAPSHOTS: ""}, token_bytes=10**7))
        self.scheduler = Scheduler(costs, self.saved)
        self.scheduler.costs.encode.observe(10, 1)
        self.now = 0.0
        for _ in range(replicas):
            self.scheduler.set_up(self.scheduler.add_replica(2), True)

    def start(self, wanted):
        self.now += 1
        score = Affinity(AffinitySettings(), None).score_slot
        self.scheduler.submit(Job(content=wanted, arrived=self.now, score=score, max_tokens=100), self.now)
        return self.next()

    def next(self):
        grant = self.scheduler.next(self.now)
        return grant and grant.plan

    def end(self, plan):
        self.scheduler.release(plan.slot.grant, plan.slot.content, self.now)
        return plan

    def run(self, wanted):
        return self.end(self.start(wanted))


def test_where_warmslot_places_a_question_goes_to_its_images_slot_or_snapshot():
    bench = Bench(snapshots=True)
    first = bench.run(content(1))
    bench.run(content(2))
    again = bench.run(content(1, "!"))
    assert (again.slot, again.images) == (first.slot, 0)
    # Restoring this takes longer than its tokens would, but not longer than its image.
    bench.saved.put(snapshot := Snapshot(content(3)))
    assert bench.run(content(3, "!")).source is snapshot


def test_a_long_conversation_about_an_image_is_not_overwritten_to_save_less():
    bench = Bench()
    first = bench.run(content(1, "a" * 20_000))
    assert bench.run(content(1, "b")).slot is not first.slot


def test_a_question_waits_for_its_image_to_be_encoded_however_long_that_takes():
    bench = Bench(replicas=2)
    first = bench.start(content(1))
    assert bench.start(content(1, "!")) is None
    bench.now += 1000
    assert bench.next() is None
    first.slot.grant.state = State.SETTLING
    bench.end(first)
    assert bench.next().slot is first.slot
