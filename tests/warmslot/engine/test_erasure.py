"""Forgetting a key or a person, and `cache.max_age`."""

import asyncio
import gc
import json
import secrets
import sqlite3
import time
from dataclasses import replace
from types import SimpleNamespace

import cachetools

from benchmarks.support.talk import prose
from tests.support.in_process import eventually
from tests.support.searching import files_that_hold
from tests.support.snapshots import listed
from warmslot.engine.forgetting import forgetter
from warmslot.engine.forgetting.pending import FILE_NAME
from warmslot.plugin import Plugin, hook
from warmslot.plugin_manager import database
from warmslot.plugin_manager.database import Database

KEYS = [
    {"key": "root-key", "name": "root", "admin": True},
    {"key": "web-key", "name": "web", "user_header": "X-User"},
    {"key": "bob-key", "name": "bobbington"},
]
ROOT = {"Authorization": "Bearer root-key"}
BOB = {"Authorization": "Bearer bob-key"}
ANN = {"Authorization": "Bearer web-key", "X-User": "annabelle"}
EVE = {"Authorization": "Bearer web-key", "X-User": "eve"}
NARROW = {"X-Warmslot-Scope": "a.b@example.org"}


def text(mark):
    return f"{mark} {prose(mark, 100)}"


def files_with(word, *proxies):
    folders = [folder for one in proxies for folder in (one.folder / "state", one.engine.resources.store.folder)]
    return files_that_hold(word, *folders)


async def respond(proxy, mark, headers):
    status, response = await proxy.post("/v1/responses", {"input": text(mark), "max_output_tokens": 16}, headers)
    assert status == 200, response
    return response["id"]


async def is_warm(proxy, mark, headers):
    status, answer = await proxy.chat(text(mark), headers=headers)
    assert status == 200, answer
    return answer["timings"]["cache_n"] > 100


async def forget(proxy, name, status=200):
    answered, report = await proxy.post("/admin/forget", {"name": name}, ROOT)
    assert answered == status, report
    return report


async def usage_by_name(proxy):
    _, table = await proxy.get("/admin/usage?by=name", ROOT)
    return {row["name"]: row["requests"] for row in table["data"]}


async def test_a_person_goes_and_the_key_keeps_the_totals(serve):
    proxy = await serve({"slots": 1}, api_keys=KEYS)
    await respond(proxy, "heliotrope", ANN | NARROW)
    kept = await respond(proxy, "marigold", EVE)
    await proxy.post("/admin/unload", {}, ROOT)
    gone = await respond(proxy, "heliotrope", ANN)
    await proxy.engine.resources.usage.save()
    assert files_with("heliotrope", proxy)
    assert files_with("annabelle", proxy)

    removed = (await forget(proxy, "web/annabelle"))["removed"]
    assert (removed["slots"], removed["snapshots"], removed["responses"], removed["records"]) == (1, 1, 2, 2)
    assert not files_with("heliotrope", proxy) + files_with("annabelle", proxy)
    assert "annabelle" not in json.dumps((await proxy.get("/admin/requests", ROOT))[1])
    assert await usage_by_name(proxy) == {"web": 2, "web/eve": 1}
    assert (await proxy.get(f"/v1/responses/{gone}", ANN))[0] == 404
    assert (await proxy.get(f"/v1/responses/{kept}", EVE))[0] == 200
    assert await is_warm(proxy, "marigold", EVE)
    assert not await is_warm(proxy, "heliotrope", ANN)


async def test_a_revoked_key_goes_with_its_people_and_narrowed_scopes(serve):
    proxy = await serve({"slots": 1}, api_keys=KEYS)
    for headers in (ANN, ANN | NARROW, {"Authorization": "Bearer web-key"} | NARROW):
        await respond(proxy, "heliotrope", headers)
    await respond(proxy, "marigold", BOB | NARROW)
    await proxy.stop()

    await proxy.start({"slots": 1}, api_keys=[KEYS[0], KEYS[2]])
    report = await forget(proxy, "web")
    assert (report["removed"]["snapshots"], report["notes"]) == (3, [])
    assert not files_with("heliotrope", proxy) + files_with("annabelle", proxy)
    assert await usage_by_name(proxy) == {"(forgotten)": 3, "bobbington": 1}
    assert await is_warm(proxy, "marigold", BOB | NARROW)


async def test_requests_in_flight_are_ended_and_leave_nothing(serve):
    proxy = await serve({"slots": 1}, api_keys=KEYS)
    running = proxy.send(text("heliotrope"), headers=BOB, max_tokens=1000, fake_pause=0.01)
    await eventually(lambda: proxy.deployment.local.held())
    queued = asyncio.create_task(proxy.post("/v1/responses", {"input": text("heliotrope")}, BOB))
    others = proxy.send(text("marigold"), headers=EVE)
    await eventually(lambda: proxy.engine.in_flight == 3)

    assert (await forget(proxy, "bobbington"))["removed"]["requests"] == 2
    assert [(await call)[0] for call in (running, queued, others)] == [410, 410, 200]
    await proxy.stop()
    assert not files_with("heliotrope", proxy) + files_with("bobbington", proxy)


async def test_a_call_that_is_still_being_uploaded_is_cut_off(serve, monkeypatch):
    monkeypatch.setattr(forgetter, "GRACE_SECONDS", 0)
    proxy = await serve(api_keys=KEYS)
    rest = asyncio.Event()

    async def body():
        yield b'{"input": "heliotrope"'
        await rest.wait()
        yield b"}"

    call = asyncio.ensure_future(proxy.client.post("/v1/responses", data=body(), headers=BOB))
    await eventually(lambda: proxy.engine.forgetter._calls)
    await forget(proxy, "bobbington")
    rest.set()
    assert isinstance((await asyncio.gather(call, return_exceptions=True))[0], Exception)
    await proxy.stop()
    assert not files_with("heliotrope", proxy)


async def test_an_erasure_that_failed_is_reported_and_finished_at_the_next_start(serve, monkeypatch):
    proxy = await serve(api_keys=KEYS)
    await respond(proxy, "heliotrope", BOB)
    with monkeypatch.context() as patch:
        patch.setattr(Database, "_copy_without", lambda *_: sqlite3.connect(proxy.folder / "no" / "such"))
        assert "database could not be cleared" in (await forget(proxy, "bobbington", 503))["error"]["message"]
    await proxy.stop()
    assert files_with("heliotrope", proxy)

    await proxy.start(api_keys=KEYS)
    assert not files_with("heliotrope", proxy) + files_with("bobbington", proxy)


async def test_plugins_are_told_and_their_failure_is_reported(serve):
    told = []

    class Diary(Plugin):
        @hook
        def forget(self, erasure):
            told.append(erasure)
            if erasure.name == "root":
                raise OSError("the diary is locked")

    proxy = await serve(api_keys=KEYS, classes=[Diary])
    await respond(proxy, "heliotrope", ANN)
    await respond(proxy, "marigold", EVE)
    ann, eve = [(await proxy.record(number)).scope for number in (1, 2)]
    await forget(proxy, "web/annabelle")
    assert {(one.name, one.covers(ann), one.covers(eve)) for one in told} == {("web/annabelle", True, False)}
    assert "Diary" in (await forget(proxy, "root", 503))["error"]["message"]


async def test_bad_orders_change_nothing(serve):
    proxy = await serve(api_keys=KEYS)
    await respond(proxy, "heliotrope", BOB)
    for name in ("", "bob", "web/", "bob/annabelle", "../x", "*"):
        await forget(proxy, name, 404)
    for route in ("erase", "load", "unload", "forget"):
        status, answer = await proxy.post(f"/admin/{route}", {"name": "bobbington", "who": "bob"}, ROOT)
        assert (status, answer["error"]["param"]) == (400, "who" if route == "forget" else "name")
        assert (await proxy.post(f"/admin/{route}?name=bobbington", {}, ROOT))[0] == 400
    assert (await proxy.get("/admin/requests?name=bobbington", ROOT))[0] == 400
    assert (await proxy.post("/admin/forget", {"name": "bobbington"}, BOB))[0] == 403
    assert (await proxy.post("/warmslot/v1/peer/erase", {}, BOB))[0] == 400
    assert await is_warm(proxy, "heliotrope", BOB)


async def test_max_age_removes_what_is_unused_and_spares_what_is_used(serve, monkeypatch):
    now = time.time
    proxy = await serve({"slots": 1}, api_keys=KEYS, cache={"max_age": "60d"})

    async def on_day(day):
        monkeypatch.setattr(time, "time", lambda: now() + day * 86400)
        await proxy.engine.forgetter._sweep(60 * 86400)

    used = await respond(proxy, "marigold", EVE)
    await respond(proxy, "heliotrope", ANN)
    await eventually(lambda: not proxy.engine._running)
    await eventually(lambda: not proxy.deployment.local.slots.idle_work)  # Its forecast bears the date too.
    await on_day(40)
    assert (await proxy.get(f"/v1/responses/{used}", EVE))[0] == 200
    assert await is_warm(proxy, "marigold", EVE)  # The other is saved only now, which is no use of it.
    await proxy.stop()
    await proxy.start({"slots": 1}, api_keys=KEYS, cache={"max_age": "60d"})
    assert files_with("heliotrope", proxy)

    await on_day(61)
    assert not files_with("heliotrope", proxy)
    assert (await proxy.get(f"/v1/responses/{used}", EVE))[0] == 200
    assert await is_warm(proxy, "marigold", EVE)
    await on_day(122)
    await proxy.stop()
    assert not files_with("marigold", proxy)


async def test_max_age_restarts_a_server_whose_own_cache_has_old_text(serve, in_process, monkeypatch):
    now = time.time
    in_process.quirks.write_text("full_everywhere")
    proxy = await serve({"slots": 1}, cache={"max_age": "60d"})
    await proxy.chat(text("heliotrope"))
    first = proxy.deployment.local
    assert first.launched.has_ram_cache
    await eventually(lambda: list(first.past_turns))
    for day, is_replaced in [(59, False), (61, True)]:
        monkeypatch.setattr(time, "time", lambda day=day: now() + day * 86400)
        await proxy.engine.forgetter._sweep(60 * 86400)
        await eventually(lambda: proxy.deployment.local)
        assert (proxy.deployment.local is not first) == is_replaced


async def test_nothing_in_memory_keeps_a_forgotten_schema_grammar_or_prompt(serve):
    proxy = await serve({"slots": 1}, api_keys=KEYS)
    mark = secrets.token_hex()
    tool = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"type": "string", "pattern": mark}}}}
    await proxy.chat(text(mark), headers=BOB, tools=[{"type": "function", "function": tool}])
    await proxy.chat(text(mark), headers=BOB, grammar=f'root ::= "{mark}"', chat_template_kwargs={"who": mark})
    await proxy.post("/completion", {"prompt": mark, "n_predict": 2}, BOB)

    def holders():
        mappings = (one for one in gc.get_objects() if cachetools.Cache in type(one).__mro__)
        return [one for one in mappings if mark in repr(one)]

    assert holders()
    await forget(proxy, "bobbington")
    assert not holders()


async def test_a_worker_that_is_down_forgets_when_it_is_back(make_in_process, tmp_path, monkeypatch):
    monkeypatch.setattr(forgetter, "RETRY_SECONDS", 0.01)
    (tmp_path / "worker").mkdir()
    worker = await make_in_process(tmp_path / "worker").start({"slots": 1})
    router = await make_in_process(tmp_path).start({"urls": [worker.url]}, api_keys=KEYS)
    for headers in (ANN | NARROW, {"Authorization": "Bearer web-key"} | NARROW):
        await respond(router, "heliotrope", headers)
    await respond(router, "marigold", BOB)

    worker.engine.ready = False  # It answers as it does while it starts.
    assert worker.url in (await forget(router, "web", 503))["error"]["message"]
    assert not files_with("heliotrope", router) + files_with("annabelle", router)
    assert files_with("heliotrope", worker)
    worker.engine.ready = True
    await eventually(lambda: not (tmp_path / "state" / FILE_NAME).exists())
    assert not files_with("heliotrope", worker)
    assert await is_warm(router, "marigold", BOB)


async def test_narrowed_scopes_with_no_known_owner_lose_their_cache_and_keep_their_responses(serve, monkeypatch):
    proxy = await serve({"slots": 1}, api_keys=KEYS)
    with monkeypatch.context() as release:  # It recorded no account.
        release.setattr(database, "account", SimpleNamespace(get=lambda: None))
        kept = await respond(proxy, "heliotrope", BOB | NARROW)
        await respond(proxy, "marigold", BOB)
    for snapshot in listed(proxy.engine.resources.store):
        snapshot.content = replace(snapshot.content, account="")

    report = await forget(proxy, "web/annabelle")
    assert [note.count("no known owner") for note in report["notes"]] == [1, 1, 1]
    assert (await proxy.get(f"/v1/responses/{kept}", BOB | NARROW))[0] == 200
    assert await is_warm(proxy, "marigold", BOB)
    assert not await is_warm(proxy, "heliotrope", BOB | NARROW)
