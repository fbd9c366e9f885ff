from hypothesis import given
from hypothesis import strategies as st

from warmslot.observability.stats import MAX_REASONS, POINTS, History, Stats
from warmslot.plugin import Record


def record(**fields):
    return Record(id="a", model="chat", scope="", started=0, **fields)


@given(st.lists(st.floats(0, 200_000), min_size=1, max_size=300))
def test_a_history_has_a_fixed_size_and_holds_what_its_span_saw(times):
    history = History(0)
    for now in sorted(times):
        history.add(record(), now)
    step, points = history.points(max(times))
    assert len(points) == POINTS
    assert sum(point.requests for point in points) == sum(now // step > max(times) // step - POINTS for now in times)


def test_a_plugin_cannot_make_labels_without_end():
    tally = Stats()
    for number in range(1000):
        tally.add(record(notes={"stopped": f"reason {number}"}))
    assert (len(tally.stops), tally.stops.total()) == (MAX_REASONS + 1, 1000)
