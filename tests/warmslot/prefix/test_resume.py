from hypothesis import given
from hypothesis import strategies as st

from warmslot.cache.transfer import TRANSFER_MEMORY_SECONDS, Transfer
from warmslot.llamacpp.capabilities import Capabilities, Resume
from warmslot.llamacpp.views import Progress
from warmslot.prefix.index import PrefixIndex
from warmslot.prefix.prefix import SHARED_SCOPE, Point, Prefix
from warmslot.prefix.resume import after_prefill, spaced_checkpoints
from warmslot.scheduler.cost_model import CostModel

HYBRID = Capabilities(
    live=Resume.CHECKPOINTS, saved=Resume.CHECKPOINTS, max_checkpoints=6, state_bytes=1000, token_bytes=1
)


def text(letters, scope="", **fields):
    return Prefix(scope, letters.encode(), len(letters), **fields)


def test_a_state_resumes_from_the_last_point_within_what_is_shared():
    held, wanted = text("a" * 100, checkpoints=(Point(30, 30), Point(60, 60))), text("a" * 50 + "b")
    assert [held.reusable_for(wanted, resume).tokens for resume in Resume] == [50, 30, 0]
    assert [held.reusable_for(text("a" * 101), resume).tokens for resume in Resume] == [100, 100, 100]
    assert held.reusable_for(text("a" * 100), Resume.CHECKPOINTS).tokens == 60


def test_checkpoints_follow_the_batches_near_a_prompts_end_and_the_oldest_go():
    def evaluated(held, total, *stops):
        return after_prefill(held, text("a" * total), [Progress(total, stops[0], at) for at in (*stops, total)], HYBRID)

    first = evaluated(None, 4000, 0, 2048, 3484, 3996)
    second = evaluated(evaluated(first, 4100, 4000, 4096), 4200, 4100, 4196)
    rewound = evaluated(second, 4050, 4000, 4046)
    assert [[point.tokens for point in one.checkpoints] for one in (first, second, rewound)] == [
        [3484, 3996],
        [3996, 4000, 4096, 4100, 4196],
        [3996, 4000, 4000, 4046],
    ]


@given(st.lists(st.text("ab", min_size=1, max_size=6), unique=True), st.text("ab", min_size=1, max_size=8))
def test_every_text_that_a_prompt_starts_with_is_among_its_relatives(texts, prompt):
    index = PrefixIndex()
    for one in texts:
        index.put(one, text(one))
    assert set(filter(prompt.startswith, texts)) <= set(index.relatives(text(prompt), 1))


def test_a_declared_prompt_serves_every_scope_and_takes_from_none():
    index = PrefixIndex()
    for scope in ("ann", SHARED_SCOPE):
        index.put(scope, text("system", scope))
    found = [
        [item for _, item in index.nearest(text("system!", scope), 2)] for scope in ("bob", SHARED_SCOPE, "bob\0[]")
    ]
    assert found == [[SHARED_SCOPE], [SHARED_SCOPE], []]


def test_a_snapshots_size_counts_its_checkpoints_and_is_learned_from_real_saves():
    costs, content = CostModel(HYBRID), text("a" * 500, checkpoints=(Point(1, 1),))
    assert costs.snapshot_bytes(content) == 2500
    costs.observe_save(content, 5000, 0.001)
    assert 4990 < costs.snapshot_bytes(content) <= 5000


def test_slow_saves_are_believed_only_when_they_persist_and_not_for_ever(monkeypatch):
    transfer, now = Transfer(), 0
    monkeypatch.setattr("time.monotonic", lambda: now)
    rates = []
    for _ in range(4):
        transfer.observe(1, 1000)
        rates.append(transfer.value)
    now = TRANSFER_MEMORY_SECONDS
    assert [*rates, transfer.value] == [transfer.guess] * 3 + [0.001, transfer.guess]


def test_a_restore_keeps_the_checkpoint_that_it_starts_from_and_earlier_ones_that_lie_apart():
    points = [Point(tokens, tokens) for tokens in (40, 500, 520, 700, 720, 740)]
    held = Prefix("", b"a" * 750, 750, checkpoints=tuple(points))
    assert [point.tokens for point in spaced_checkpoints(held, points[4], spacing=100)] == [500, 700, 720]
    assert spaced_checkpoints(held, Point(750, 750), spacing=1000) == ()
