import itertools

from hypothesis import given
from hypothesis import strategies as st

from warmslot.llamacpp.sse import EventParser


@given(st.lists(st.text("aé{}: ", min_size=1).map(lambda text: f"{{{text}}}".encode())), st.data())
def test_events_survive_any_split_and_comments(events, data):
    before, after = data.draw(st.sampled_from([(b"", b"\n\n"), (b":\n\n", b"\r\n\r\n")]))
    stream = b"".join(before + b"data: " + event + after for event in events)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)))))
    parser = EventParser()
    pieces = (stream[start:end] for start, end in itertools.pairwise([0, *cuts, len(stream)]))
    assert [event for piece in pieces for event in parser.feed(piece)] == events
