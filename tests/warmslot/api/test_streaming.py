"""A stream's bounds and its late errors, with a stand-in for the engine and a quick clock."""

import asyncio
from types import SimpleNamespace

import anthropic
import openai
import pytest
from aiohttp import web

from tests.support.dialects import parse
from warmslot.api import streaming
from warmslot.api.dialects.messages import Messages
from warmslot.api.dialects.openai import Chat
from warmslot.api.dialects.responses import Responses
from warmslot.errors import RequestError
from warmslot.plugin import Delta, Reply, Request

HELLO = [{"role": "user", "content": "Hello"}]
PIECE = "x" * 65536


@pytest.fixture
def serve(aiohttp_server, monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.01)

    async def start(dialect, answerer):
        async def handle(http):
            try:
                parse(call := dialect(), await http.json(), Request(body={}))
                return await streaming.Stream(call, answerer).send(http)
            finally:
                ended.set()

        app, ended = web.Application(), asyncio.Event()
        app.router.add_post("/{path:.*}", handle)
        return await aiohttp_server(app), ended

    return start


async def read_nothing(server, ended):
    _, writer = await asyncio.open_connection(server.host, server.port)
    writer.transport.pause_reading()
    body = b'{"stream": true, "messages": [{"role": "user", "content": "a"}]}'
    writer.write(b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
    await ended.wait()
    writer.close()


async def test_too_much_unread_output_ends_the_generation(serve):
    sent = 0

    async def flood(request, emit):
        nonlocal sent
        while sent < 10 * streaming.MAX_UNREAD_BYTES:
            emit(Delta(PIECE))
            sent += len(PIECE)
            await asyncio.sleep(0)
        return Reply()

    await read_nothing(*await serve(Chat, flood))
    # The system's own buffers take some megabytes too.
    assert streaming.MAX_UNREAD_BYTES < sent < 4 * streaming.MAX_UNREAD_BYTES


async def test_a_finished_reply_is_not_kept_for_ever_for_a_stalled_reader(serve, monkeypatch):
    monkeypatch.setattr(streaming, "MAX_UNREAD_SECONDS", 0.05)
    monkeypatch.setattr(streaming, "MAX_UNREAD_BYTES", 2**30)

    async def burst(request, emit):
        emit(Delta(PIECE * 400))
        return Reply(finish_reason="stop")

    server, ended = await serve(Chat, burst)
    async with asyncio.timeout(60):
        await read_nothing(server, ended)
    assert ended.is_set()


async def overflow_late(request, emit):
    emit(Delta("So"))
    await asyncio.sleep(0.05)
    raise RequestError.context_overflow(9, 8)


def storeless():
    dialect = Responses(None)
    dialect._store = SimpleNamespace(conversation="", earlier_tools=[])
    return dialect


async def test_a_late_error_is_raised_by_each_sdk(serve):
    chat, _ = await serve(Chat, overflow_late)
    responses, _ = await serve(storeless, overflow_late)
    messages, _ = await serve(Messages, overflow_late)
    calls = [
        (openai.AsyncOpenAI, chat, lambda sdk: sdk.chat.completions.create(model="a", messages=HELLO, stream=True)),
        (openai.AsyncOpenAI, responses, lambda sdk: sdk.responses.create(input=HELLO, stream=True, store=False)),
        (
            anthropic.AsyncAnthropic,
            messages,
            lambda sdk: sdk.messages.create(model="a", messages=HELLO, max_tokens=9, stream=True),
        ),
    ]
    for client, server, call in calls:
        async with client(base_url=str(server.make_url("/")), api_key="a") as sdk:
            stream = await call(sdk)
            with pytest.raises((openai.APIError, anthropic.APIError), match="prompt is too long"):
                [event async for event in stream]
