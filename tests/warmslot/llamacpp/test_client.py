"""Reading an event stream, and which failures are the server's."""

import itertools

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from warmslot.llamacpp.client import Client, EventParser
from warmslot.llamacpp.errors import ServerLostError


@pytest.fixture
async def client(aiohttp_server):
    async def echo(request):
        return web.Response(text=(await request.json())["text"])

    app = web.Application()
    app.router.add_post("/", echo)
    server = await aiohttp_server(app)
    made = Client(f"http://127.0.0.1:{server.port}", None)
    yield made
    await made.close()


@pytest.mark.parametrize("kind", [ValueError, ConnectionResetError, UnicodeError])
async def test_an_error_of_the_listener_is_not_blamed_on_the_server(client, kind):
    def listener(event):
        raise kind

    with pytest.raises(kind):
        await client.stream("/", {"text": "data: {}\n\n"}, listener)


@pytest.mark.parametrize("text", ["data: {\n\n", "data: 7\n\n"])
async def test_an_answer_that_cannot_be_parsed_is_the_servers_fault(client, text):
    with pytest.raises(ServerLostError):
        await client.stream("/", {"text": text}, lambda event: False)
    with pytest.raises(ServerLostError):
        await client.post("/", {"text": text})


@given(st.lists(st.text("aé{}: ", min_size=1).map(lambda text: f"{{{text}}}".encode())), st.data())
def test_events_survive_any_split_and_comments(events, data):
    before, after = data.draw(st.sampled_from([(b"", b"\n\n"), (b":\n\n", b"\r\n\r\n")]))
    stream = b"".join(before + b"data: " + event + after for event in events)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)))))
    parser = EventParser()
    pieces = (stream[start:end] for start, end in itertools.pairwise([0, *cuts, len(stream)]))
    assert [event for piece in pieces for event in parser.feed(piece)] == events
