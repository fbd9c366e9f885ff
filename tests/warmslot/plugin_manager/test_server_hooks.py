"""The hooks that reach beyond one request's text: routes, dialects, callers, the queue, and teardown."""

import asyncio
import json

import pytest

from tests.support.in_process import eventually, slot_states
from warmslot.errors import SetupError
from warmslot.plugin import Caller, Dialect, Plugin, RequestError, Rights, Route, Settings, hook

KEYS = ["user", {"key": "boss", "admin": True}]


def key(name):
    return {"x-api-key": name}


class Lines(Dialect):
    content_type, streaming = "application/x-ndjson", True

    def parse(self, body, origin):
        return {"messages": [{"role": "user", "content": body.pop("say", None) or 1}], "max_tokens": 2, **body}

    def whole(self, replies):
        return {"said": replies[0].content}

    def delta(self, index, delta):
        return json.dumps({"said": delta.content}).encode() + b"\n" if delta.content else b""

    def end_choice(self, index, reply):
        return b'{"done": true}\n'

    def error_body(self, error):
        return {"problem": error.status}


class Extension(Plugin):
    @hook
    def register_routes(self):
        return [Route("GET", "/notes/{id}", self.note), Route("DELETE", "/notes/{id}", self.note, Rights.ADMIN)]

    @hook
    def register_dialects(self):
        return {"/say": Lines}

    async def note(self, call):
        return {"id": call.params["id"], "models": list(call.models), "admin": call.caller.admin}


async def test_a_route_has_the_rights_that_it_declares_and_follows_a_reload(serve):
    proxy = await serve(classes=[Extension], api_keys=KEYS)
    assert await proxy.get("/notes/7", key("user")) == (200, {"id": "7", "models": ["chat"], "admin": False})
    statuses = [(await proxy.client.delete("/notes/7", headers=key(name))).status for name in ("", "user", "boss")]
    assert statuses == [401, 403, 200]
    await proxy.reload(plugins={})
    assert (await proxy.get("/notes/7", key("user")))[0] == 404


async def test_a_dialect_has_its_own_framing_and_errors_and_gets_the_usual_checks(serve):
    proxy = await serve(classes=[Extension], api_keys=KEYS)
    async with proxy.client.post("/say", json={"say": "Hi"}, headers=key("user")) as response:
        lines = [json.loads(line) async for line in response.content]
    assert (response.content_type, len(lines), lines[-1]) == ("application/x-ndjson", 3, {"done": True})
    _, whole = await proxy.post("/say", {"say": "Hi", "stream": False}, key("user"))
    assert whole == {"said": lines[0]["said"] + lines[1]["said"]}
    assert [(await proxy.post("/say", {}, key(name)))[1] for name in ("", "user")] == [
        {"problem": 401},
        {"problem": 400},
    ]


async def test_a_plugin_cannot_take_a_route_of_warmslots(serve):
    class Thief(Plugin):
        @hook
        def register_dialects(self):
            return {"/v1/chat/completions": Lines}

    with pytest.raises(SetupError, match=r"`Thief`.*also a route of `warmslot`"):
        await serve(classes=[Thief])


async def test_a_plugins_callers_have_caches_and_limits_of_their_own_and_nobody_else_gets_in(serve):
    class Badges(Plugin):
        @hook
        async def authenticate(self, headers):
            return Caller(name=name, requests_per_minute=2) if (name := headers.get("X-Badge")) else None

    proxy = await serve(classes=[Badges])
    outcomes = [await proxy.chat("word " * 100, headers={"X-Badge": name}) for name in ("ann", "bob", "ann", "ann", "")]
    assert [status for status, _ in outcomes] == [200, 200, 200, 429, 401]
    assert [answer["timings"]["cache_n"] > 0 for _, answer in outcomes[:3]] == [False, False, True]
    assert ((await proxy.record(2)).caller, (await proxy.get("/admin/status", {"X-Badge": "ann"}))[0]) == ("bob", 403)


async def test_priority_orders_the_queue_and_a_start_may_refuse(serve):
    class Triage(Plugin):
        @hook
        def request_started(self, request):
            if request.body.get("rank") == 0:
                raise RequestError("No.", status=402)

        @hook
        def prioritize(self, request):
            return request.body.get("rank")

    proxy = await serve({"slots": 1}, [Triage])
    assert (await proxy.chat("Hi", rank=0))[0] == 402
    running = proxy.send("First", max_tokens=1000, fake_pause=0.01)
    await proxy.until(lambda status: slot_states(status) == ["decode"])
    waiting = [proxy.send(f"{rank}", rank=rank, max_tokens=rank) for rank in (3, 1, 2)]
    await proxy.until(lambda status: status["waiting"] == 3)
    running.cancel()
    await asyncio.gather(*waiting)
    assert [(await proxy.record(count)).generated_tokens for count in (3, 4, 5)] == [1, 2, 3]


class Numbered(Settings):
    number: int = 1


async def test_an_instance_is_torn_down_once_after_its_last_request(serve):
    calls = []

    class Tidy(Plugin):
        settings: Numbered

        @hook
        def request_ended(self):
            calls.append(("request_ended", self.settings.number))

        @hook
        def model_stopped(self):
            calls.append(("model_stopped", self.settings.number))

        @hook
        async def teardown(self):
            calls.append(("teardown", self.settings.number))

    proxy = await serve(classes=[Tidy])
    running = proxy.send("Hi", max_tokens=1000, fake_pause=0.01)
    await proxy.until(lambda status: "decode" in slot_states(status))
    await proxy.reload(plugins={"Tidy": {"number": 2}})
    assert calls == []
    running.cancel()
    await eventually(lambda: len(calls) == 2)
    await proxy.stop()
    assert calls == [("request_ended", 1), ("teardown", 1), ("model_stopped", 2), ("teardown", 2)]
