import asyncio
import contextlib

from warmslot.llamacpp.client import Client


async def test_a_hung_worker_is_given_up_though_it_answers_and_then_tried_again(in_process):
    proxy = await in_process.start({"urls": [await in_process.bare_server()], "hang_seconds": 0.5})
    status, answer = await proxy.chat("Hello", fake_hang=str(proxy.folder / "hung"))
    assert (status, answer["error"]["code"]) == (502, "server_lost")
    assert "no progress" in (await proxy.status())["nodes"][0]["failure"]
    await proxy.until(lambda status: status["nodes"][0]["up"])
    assert (await proxy.chat("Hello"))[0] == 200


async def test_a_slow_reply_is_no_hang(in_process):
    proxy = await in_process.start({"urls": [await in_process.bare_server()], "hang_seconds": 0.5})
    assert (await proxy.chat("Hello", max_tokens=15, fake_pause=0.1))[0] == 200


async def test_a_hang_fails_over_to_another_worker(in_process):
    proxy = await in_process.start({"urls": [await in_process.bare_server() for _ in "ab"], "hang_seconds": 0.5})
    status, _ = await proxy.chat("Hello", fake_hang=str(proxy.folder / "hung"))
    assert (status, (await proxy.status())["events"]["failover"]) == (200, 1)


async def test_a_body_may_end_with_its_connection():
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        with contextlib.closing(writer):
            writer.write(b'HTTP/1.0 200 OK\r\n\r\n{"status": "ok"}')

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        client = Client(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", None)
        assert await client.get("/health") == {"status": "ok"}
        await client.close()


async def test_a_deleted_conversation_is_no_longer_reported_as_reused(in_process):
    proxy = await in_process.start({"urls": [await in_process.bare_server()]})
    question = "Which way does the ferry go when the river has frozen over?"

    async def reused(scope):
        body = {"messages": [{"role": "user", "content": question}]}
        response = await proxy.client.post("/v1/chat/completions", json=body, headers={"X-Warmslot-Scope": scope})
        return (await response.json())["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [bool(await reused(scope)) for scope in ("ann", "ann", "bob", "bob")] == [False, True, False, True]
    anns = proxy.engine.request_log.recent[0].scope
    await proxy.engine.forget_messages(anns, [{"role": "user", "content": question}], "chat")
    assert [bool(await reused(scope)) for scope in ("ann", "bob")] == [False, True]
