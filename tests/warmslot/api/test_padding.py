"""An answer that is not streamed, and takes longer than clients wait in silence."""

import json

import aiohttp
import ollama
import openai
import pytest

from warmslot.api import padding
from warmslot.plugin import Plugin, RequestError, hook

HELLO = [{"role": "user", "content": "Hello"}]
SLOW = {"messages": HELLO, "max_tokens": 3, "fake_pause": 0.03}


class LateRefusal(Plugin):
    @hook
    def watch_reply(self, request):
        def watch(delta):
            if delta.generated > 1 and request.body.get("refuse"):
                raise RequestError("Not that.", status=422)

        return watch


async def test_a_slow_answer_follows_spaces_and_a_late_error_is_no_reply(serve, monkeypatch):
    warmslot = await serve(classes=[LateRefusal])
    async with warmslot.client.post("/v1/chat/completions", json=SLOW | {"refuse": True}) as response:
        assert (response.status, (await response.read())[:1]) == (422, b"{")

    monkeypatch.setattr(padding, "FIRST_SECONDS", 0)
    monkeypatch.setattr(padding, "EVERY_SECONDS", 0.005)
    for path in ("/v1/chat/completions", "/v1/messages", "/api/chat"):
        async with warmslot.client.post(path, json=SLOW | {"stream": False}) as response:
            text = await response.text()
        assert (text[0], response.content_type, json.loads(text)["model"]) == (" ", "application/json", "chat")
        assert (response.headers["X-Accel-Buffering"], "X-Request-Id" in response.headers) == ("no", True)
    assert (
        await ollama.AsyncClient(warmslot.url, trust_env=False).chat("chat", HELLO, options={"num_predict": 2})
    ).done

    async with warmslot.client.post("/v1/chat/completions", json=SLOW | {"refuse": True}) as response:
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()
    async with openai.AsyncOpenAI(base_url=warmslot.url, api_key="a", max_retries=0) as sdk:
        with pytest.raises(openai.APIConnectionError):
            await sdk.chat.completions.create(model="chat", messages=HELLO, extra_body=SLOW | {"refuse": True})


async def test_a_count_that_waits_for_its_model_follows_spaces(serve, monkeypatch):
    monkeypatch.setattr(padding, "FIRST_SECONDS", 0)
    warmslot = await serve({"preload": False})
    async with warmslot.client.post("/v1/messages/count_tokens", json={"messages": HELLO}) as response:
        text = await response.text()
    assert (text[0], json.loads(text)["input_tokens"] > 0) == (" ", True)
