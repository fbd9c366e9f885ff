"""No route, file or model gets around a plugin's rule, and no plugin holds a slot."""

import asyncio
import threading
from typing import ClassVar

import pytest

from benchmarks.support import models
from benchmarks.support.pictures import b64, noise, showing
from tests.support.documents import attached
from tests.support.examples import example
from tests.support.in_process import eventually
from warmslot.llamacpp.client import Client
from warmslot.observability.misses import Inquiry
from warmslot.plugin import Plugin, RequestError, Settings, hook, rewrite_text
from warmslot.plugin_manager import hook_runner
from warmslot.provision.weights import Weights

SECRET = "ann@example.org"
FILE = attached(f"Write to {SECRET}".encode())
CHAT = {"messages": [{"role": "user", "content": [FILE]}], "max_tokens": 1}
DOCUMENT = {"type": "document", "source": {"type": "base64", "media_type": "text/plain"}}
DOCUMENT["source"]["data"] = FILE["file"]["file_data"].partition(",")[2]
MESSAGES = {"messages": [{"role": "user", "content": [DOCUMENT]}], "max_tokens": 1}
RESPONSES = {"input": [{"role": "user", "content": [{"type": "input_file", **FILE["file"]}]}], "max_output_tokens": 1}
ROUTES = {
    "/v1/chat/completions": CHAT,
    "/v1/chat/completions/input_tokens": CHAT,
    "/apply-template": CHAT,
    "/v1/messages": MESSAGES,
    "/v1/messages/count_tokens": MESSAGES,
    "/v1/responses": RESPONSES,
    "/v1/responses/input_tokens": RESPONSES,
    "/api/generate": {"model": "chat", "prompt": SECRET, "stream": False, "options": {"num_predict": 1}},
    "/completion": {"prompt": SECRET, "n_predict": 1},
    "/infill": {"input_prefix": SECRET, "input_suffix": "", "n_predict": 1},
    "/tokenize": {"content": SECRET},
    "/v1/embeddings": {"input": SECRET},
}


@pytest.fixture(params=["local", "remote"])
async def anywhere(request, in_process):
    return {"urls": [await in_process.bare_server()]} if request.param == "remote" else {}


@pytest.fixture
def sent(monkeypatch):
    """The bodies that go to llama-server, as text."""
    bodies = []
    for name in ("post", "stream"):

        def spy(self, path, body, *rest, send=getattr(Client, name), **options):  # noqa: B008
            bodies.append(str(body))
            return send(self, path, body, *rest, **options)

        monkeypatch.setattr(Client, name, spy)
    return bodies


def two_models(first, second):
    """Plugins are named under the models, so that none is on for both unless a test says so."""
    local = {"model": models.one_layer_model(), "slots": 1, "context": 2048, "preload": False}
    return {"chat": local | {"plugins": first}, "other": local | {"plugins": second}}


class ToOther(Plugin):
    @hook
    def choose_model(self):
        return "other"


class NoGuests(Plugin):
    @hook
    def request_started(self, request):
        if "X-Guest" in request.headers:
            raise RequestError("Not for guests.", status=403)


class MarkSettings(Settings):
    mark: str = "!"


@pytest.fixture
def mark():
    class Mark(Plugin):
        settings: MarkSettings
        calls: ClassVar = []

        @hook
        def request_started(self):
            self.calls.append((self, "started"))

        @hook
        def rewrite_request(self, request):
            rewrite_text(request, lambda text: text + self.settings.mark)

        @hook
        def watch_reply(self):
            def watch(delta):
                delta.content = self.settings.mark

            return watch

        @hook
        def request_ended(self):
            self.calls.append((self, "ended"))

        @classmethod
        def is_paired(cls):
            started = [one for one, call in cls.calls if call == "started"]
            ended = [one for one, call in cls.calls if call == "ended"]
            return started == ended

    return Mark


async def test_a_mask_and_a_refusal_hold_on_every_route(serve, anywhere, sent):
    proxy = await serve(anywhere, [NoGuests], plugins=example("mask") | {"NoGuests": True})
    for path, body in ROUTES.items():
        sent.clear()
        assert (path, (await proxy.post(path, body, {"X-Guest": "1"}))[0]) == (path, 403)
        assert (path, (await proxy.post(path, body))[0]) == (path, 200)
        assert (path, "@masked.invalid" in str(sent), SECRET in str(sent)) == (path, True, False)


async def test_what_only_renders_a_chat_meets_its_rewrites(serve, anywhere, sent, mark):
    proxy = await serve(anywhere, [mark])
    for path in ("/apply-template", "/v1/chat/completions/input_tokens"):
        sent.clear()
        await proxy.post(path, CHAT)
        assert f"{SECRET}!" in str(sent)
    assert [call for _, call in mark.calls] == ["started", "ended"] * 2


async def test_a_routed_request_meets_both_models_rules(serve, sent, mark):
    first = {"ToOther": True, "Mark": {"mark": "<first>"}}
    second = {"NoGuests": True, "Mark": {"mark": "<second>"}}
    proxy = await serve(classes=[ToOther, NoGuests, mark], plugins={}, models=two_models(first, second))
    assert (await proxy.chat("Hi", headers={"X-Guest": "1"}))[0] == 403
    assert not proxy.engine.deployments["other"].local
    _, answer = await proxy.chat("Hi", max_tokens=1)
    assert (answer["model"], "Hi<first><second>'" in str(sent)) == ("other", True)
    await proxy.record(2)
    await eventually(lambda: [call for _, call in mark.calls].count("ended") == 4)


async def test_a_plugin_of_both_models_runs_once(serve, sent, mark):
    proxy = await serve(classes=[ToOther, mark], plugins={"Mark": True}, models=two_models({"ToOther": True}, {}))
    _, answer = await proxy.chat("Hi", max_tokens=1)
    assert (answer["choices"][0]["message"]["content"], "'Hi!'" in str(sent)) == ("!", True)
    await eventually(mark.is_paired)
    assert len(mark.calls) == 2


async def test_each_instance_that_saw_a_start_sees_the_end_across_a_reload(serve, monkeypatch, sent, mark):
    go, fetch = threading.Event(), Weights.fetch
    monkeypatch.setattr(Weights, "fetch", lambda *names: go.wait(20) and fetch(*names))
    proxy = await serve({"preload": False}, [mark])
    chat = proxy.send("Hi")
    await eventually(lambda: mark.calls)
    await proxy.reload(plugins={"Mark": {"mark": "?"}})
    go.set()
    assert ((await chat)[0], "'Hi?'" in str(sent)) == (200, True)
    await eventually(mark.is_paired)


async def test_a_hook_that_hangs_after_a_turn_holds_no_slot(serve):
    go = asyncio.Event()

    class Collector(Plugin):
        @hook
        async def turn_ended(self):
            await go.wait()

    proxy = await serve({"slots": 1}, [Collector])
    async with asyncio.timeout(20):
        for number in range(3):
            await proxy.chat(f"Question {number}")
    assert not proxy.engine.request_log.recent
    go.set()


async def test_a_hook_that_misses_its_deadline_is_ended_and_logged(serve, monkeypatch, caplog):
    class Stuck(Plugin):
        hook_seconds = 0.05

        @hook
        async def rewrite_request(self, request):
            if request.messages[0]["content"] == "Hang":
                await asyncio.Event().wait()

        @hook
        async def slot_granted(self):
            await asyncio.Event().wait()

        @hook
        async def turn_ended(self):
            await asyncio.Event().wait()

    proxy = await serve({"slots": 1}, [Stuck])
    monkeypatch.setattr(hook_runner, "DEADLINES", dict.fromkeys(hook_runner.DEADLINES, 0.05))
    async with asyncio.timeout(20):
        status, answer = await proxy.chat("Hang")
        assert (status, "`Stuck`" in answer["error"]["message"]) == (500, True)
        assert (await proxy.chat("Hi"))[0] == (await proxy.chat("Hi", "Hello", "More"))[0] == 200
    for name in ("rewrite_request", "slot_granted", "turn_ended"):
        await eventually(lambda name=name: f"`Stuck` did not finish {name} within 0.05 seconds" in caplog.text)


async def test_the_next_turn_does_not_wait_for_a_miss_to_be_explained_and_is_listed_as_newer(serve, monkeypatch):
    go = asyncio.Event()

    async def explain(inquiry):
        if len(inquiry.turn.request.messages) == 1:
            await go.wait()

    monkeypatch.setattr(Inquiry, "miss", explain)
    proxy = await serve()
    async with asyncio.timeout(5):
        _, first = await proxy.chat("Hi")
        status, second = await proxy.chat("Hi", "Hello", "More")
        assert status == 200
    await eventually(lambda: proxy.engine.request_log.recent)
    go.set()
    await proxy.record(2)
    _, listed = await proxy.get("/admin/requests")
    assert [f"chatcmpl-{record['id']}" for record in listed["data"]] == [second["id"], first["id"]]


async def test_media_is_bounded_whichever_plugins_are_on(serve, anywhere):
    proxy = await serve(anywhere, plugins={"images": {"enabled": False, "max_source_pixels": 100}})
    native = {"prompt_string": "<__media__>", "multimodal_data": [b64(noise(1))]}
    bodies = {
        "/v1/chat/completions": {"messages": [showing(noise(1))]},
        "/completion": {"prompt": native},
        "/embeddings": {"content": [native]},
    }
    for path, body in bodies.items():
        status, answer = await proxy.post(path, body)
        assert (status, answer["error"]["code"]) == (400, "image_too_large")
    _, rendered = await proxy.post("/apply-template", bodies["/v1/chat/completions"])
    assert "image_too_large" not in str(rendered)


async def test_the_server_is_given_no_url_to_fetch_whichever_plugins_are_on(serve, anywhere, sent):
    proxy, url = await serve(anywhere, plugins={"images": False}), "http://127.0.0.1:9/a"
    parts = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "image_url", "image_url": {"url": "file://a.png"}},
        {"type": "input_audio", "input_audio": {"data": url, "format": "wav"}},
        {"type": "input_video", "input_video": {"url": url}},
        {"type": "video_url", "video_url": url},
    ]
    for part in parts:
        body = {"messages": [{"role": "user", "content": [part]}]}
        status, answer = await proxy.post("/v1/chat/completions", body)
        assert (status, answer["error"]["code"]) == (400, "image_url_refused")
        await proxy.post("/v1/chat/completions/input_tokens", body)
        await proxy.post("/apply-template", body)
    assert url not in str(sent)
