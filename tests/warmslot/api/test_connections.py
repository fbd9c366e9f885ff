"""Clients that are slow, silent, large or many."""

import asyncio
import contextlib
import resource

import pytest
import yarl

from tests.support.in_process import eventually
from warmslot import service
from warmslot.api import connections
from warmslot.platform import sockets

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture
def serve(whole_service):
    return whole_service.start


def upload(length, path="/completion", kind="application/json"):
    return (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\n\r\n".encode()
    )


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:

        async def opened(warmslot, data=b""):
            reader, writer = await asyncio.open_connection("127.0.0.1", yarl.URL(warmslot.url).port)
            stack.callback(writer.close)
            writer.write(data)
            return reader, writer

        yield opened


async def status_of(reader):
    return int((await reader.readuntil(b"}")).split()[1])


async def is_closed(reader):
    with contextlib.suppress(ConnectionResetError):
        await reader.read()
    return True


async def test_headers_and_bodies_have_deadlines_and_replies_have_none(serve, connect):
    warmslot = await serve(limits={"read_seconds": 0.3})
    slow_reply = warmslot.send("Hi", fake_pause=0.4)
    idle, again = [await connect(warmslot, HEALTH) for _ in range(2)]
    assert [await status_of(reader) for reader, _ in (idle, again)] == [200, 200]
    again[1].write(b"GET /hea")
    quiet = [again, await connect(warmslot), await connect(warmslot, b"GET /hea")]
    form = upload(99, "/v1/audio/transcriptions", "multipart/form-data; boundary=b") + b"--b\r\n"
    stalled = [await connect(warmslot, data) for data in (upload(99) + b"{", form)]

    reader, writer = await connect(warmslot, upload(10**6))
    answer = asyncio.create_task(status_of(reader))
    while not answer.done():
        writer.write(b" ")
        await asyncio.wait([answer], timeout=0.02)
    assert [answer.result(), *[await status_of(reader) for reader, _ in stalled]] == [408] * 3
    assert all([await is_closed(reader) for reader, _ in quiet])
    assert (await slow_reply)[0] == 200
    idle[1].write(HEALTH)
    assert await status_of(idle[0]) == 200


async def test_a_steady_upload_may_take_longer_than_a_pause(serve, connect):
    warmslot = await serve(limits={"read_seconds": 0.5})
    body = b'{"prompt": "Hi", "n_predict": 1}'
    reader, writer = await connect(warmslot, upload(len(body) + 15 * 4096))
    for _ in range(15):
        writer.write(b" " * 4096)
        await asyncio.sleep(0.05)
    writer.write(body)
    assert await status_of(reader) == 200


async def test_large_bodies_share_a_budget_and_leave_room_for_small_ones(serve, connect):
    warmslot = await serve(limits={"body": 100_000, "all_bodies": 300_000})
    large = {"prompt": "Hi", "n_predict": 1, "padding": " " * 90_000}
    stalled = [await connect(warmslot, upload(100_000) + b" " * 99_999) for _ in range(2)]
    while (answer := await warmslot.post("/completion", large))[0] == 200:
        pass
    assert (answer[0], answer[1]["error"]["code"]) == (503, "overloaded")
    assert (await warmslot.chat("Hi"))[0] == 200
    stalled[0][1].close()
    while (await warmslot.post("/completion", large))[0] != 200:
        pass

    status, answer = await warmslot.post("/v1/responses", {"input": "a" * 4000, "max_output_tokens": 1})
    assert (status, answer["store"]) == (200, True)
    warmslot.engine.resources.database._table.connection.execute("PRAGMA max_page_count = 1")
    status, answer = await warmslot.post("/v1/responses", {"input": "b" * 6000, "max_output_tokens": 1})
    assert (status, answer["store"]) == (200, False)
    assert "disk may be full" in answer["warmslot"]["not_stored"]


async def test_quiet_connections_make_way_and_too_many_calls_get_a_503(serve, connect, monkeypatch):
    monkeypatch.setattr(service, "raise_descriptor_limit", lambda: connections.OWN_DESCRIPTORS + 2 * 16)
    warmslot = await serve()
    quiet = [await connect(warmslot) for _ in range(40)]
    assert (await warmslot.chat("Hi"))[0] == 200
    assert all([await is_closed(reader) for reader, _ in quiet[:25]])
    assert not quiet[-1][0].at_eof()

    for _ in range(14):
        await connect(warmslot, upload(99))
    while (answer := await warmslot.chat("Hi"))[0] == 200:
        pass
    assert (answer[0], answer[1]["error"]["code"]) == (503, "overloaded")


async def test_a_response_that_nobody_reads_is_dropped(serve, connect, monkeypatch):
    monkeypatch.setattr(connections, "UNREAD_SECONDS", 0.05)
    aborted, abort = [], connections.Connection.abort
    monkeypatch.setattr(connections.Connection, "abort", lambda self: aborted.append(abort(self)))
    body = b'{"messages": [{"role": "user", "content": "%b"}]}' % ("🦩" * 2**22).encode()
    reader, _ = await connect(await serve(), upload(len(body), "/apply-template") + body)
    assert b"200" in await reader.readline()
    await eventually(lambda: aborted)


def test_a_low_descriptor_limit_is_raised():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))
    try:
        assert 256 < sockets.raise_descriptor_limit() == resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
