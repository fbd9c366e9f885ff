"""People behind one key: their scopes, names, limits, shares and usage."""

import asyncio
import csv
import io

import pydantic
import pytest

from tests.support.in_process import slot_states
from tests.warmslot.api.test_keys import config
from warmslot.api.rate_limit import RateLimiter
from warmslot.errors import RequestError
from warmslot.plugin import Caller
from warmslot.usage import totals

WEB = {"key": "web-secret", "name": "web", "user_header": "X-User"}
OTHERS = [{"key": "boss-secret", "admin": True}, {"key": "plain-secret", "name": "plain"}]
BOSS = {"x-api-key": "boss-secret"}


def by(person=None, key="web", **headers):
    return {"x-api-key": f"{key}-secret"} | ({} if person is None else {"X-User": person}) | headers


async def asked(proxy, headers):
    count = len(proxy.engine.request_log.recent)
    assert (await proxy.chat("Hello there", headers=headers))[0] == 200
    return await proxy.record(count + 1)


async def names(proxy, path="/admin/usage", headers=BOSS):
    return {row["name"]: row["requests"] for row in (await proxy.get(path, headers))[1]["data"]}


async def test_each_person_has_a_scope_and_usage_and_only_their_key_is_believed(serve):
    proxy = await serve(api_keys=[WEB, WEB | {"key": "gate-secret", "name": "gate"}, *OTHERS])
    ann = await asked(proxy, by("ann"))
    others = [by("bob"), by("Ann"), by(), by("ann", "plain"), by("ann", "gate")]
    others += [by(**{"X-Warmslot-Scope": text}) for text in ("ann", "web/ann", ann.scope)]
    others += [by(person, **{"X-Warmslot-Scope": "part"}) for person in ("ann", "bob")]
    records = [ann] + [await asked(proxy, headers) for headers in others]
    assert len({record.scope for record in records}) == len(records)
    assert not any(record.cached_tokens for record in records)
    assert ann.scope.startswith(f"{records[3].scope}.")
    assert records[-2].scope.startswith(f"{ann.scope}.")
    assert (await asked(proxy, by(" "))).scope == records[3].scope

    of_web = {"web": 5, "web/ann": 2, "web/Ann": 1, "web/bob": 2}
    assert await names(proxy) == of_web | {"plain": 1, "gate/ann": 1}
    assert await names(proxy, "/admin/usage?name=web") == await names(proxy, "/v1/usage", by()) == of_web
    assert await names(proxy, "/v1/usage", by("ann")) == {"web/ann": 2}
    assert (await proxy.get("/v1/usage?name=web/bob", by("ann")))[0] == 400

    await proxy.reload(api_keys=[*OTHERS, WEB])
    assert (await asked(proxy, by("ann"))).scope == ann.scope


async def test_a_name_is_bounded_and_stays_text(serve, monkeypatch):
    monkeypatch.setattr(totals, "MAX_PEOPLE", 3)
    proxy = await serve(api_keys=[WEB, *OTHERS])
    for headers in (by("a" * 257), by("a\tb"), by("a\u2028b"), [*by("ann").items(), ("X-User", "bob")]):
        status, answer = await proxy.chat("Hi", headers=headers)
        assert (status, answer["error"]["param"]) == (400, "X-User")

    odd = ['<script>alert(1)</script>",%s', "a;=1+1", "José/" + "a" * 251]
    scopes = {(await asked(proxy, by(name))).scope for name in (*odd, "fourth", "fifth")}
    assert len(scopes) == 5
    assert await names(proxy) == {"web": 2} | {f"web/{name}": 1 for name in odd}

    async def text(path):
        return await (await proxy.client.get(path, headers=BOSS)).text()

    cells = {row[1] for row in csv.reader(io.StringIO(await text("/admin/usage?format=csv")))}
    assert {f"web/{odd[0]}", "web/a;'=1+1"} < cells
    page = await text("/admin/view")
    assert ("&lt;script&gt;alert" in page, "<script>alert" in page) == (True, False)
    assert "alert" not in await text("/metrics")

    reader, writer = await asyncio.open_connection(proxy.client.host, proxy.client.port)
    head = f"GET /v1/usage HTTP/1.0\r\nx-api-key: web-secret\r\nX-User: {odd[2]}\r\n\r\n"
    writer.write(head.encode("latin-1"))
    assert f'"name":"web/{odd[2]}","model"'.encode() in await reader.read()
    writer.close()


async def test_a_day_s_tokens_are_limited_for_each_person_and_for_the_key(serve, monkeypatch):
    async def refusal(person):
        status, answer = await proxy.chat("Hello there", headers=by(person))
        return (status, answer["error"]["message"].partition(" may")[0], answer["error"]["code"])

    proxy = await serve(api_keys=[WEB | {"per_user": {"tokens_per_day": 1}}])
    first = await asked(proxy, by("ann"))
    assert await refusal("ann") == (429, "This person", "token_limit_exceeded")
    await asked(proxy, by("bob"))
    monkeypatch.setattr(totals, "MAX_PEOPLE", 2)
    assert await refusal("cem") == (429, "This key", "too_many_people")

    await proxy.reload(api_keys=[WEB | {"tokens_per_day": first.prompt_tokens + first.generated_tokens + 1}])
    assert await refusal("cem") == await refusal(None) == (429, "This key", "token_limit_exceeded")


@pytest.mark.parametrize("limit", ["max_concurrent", "requests_per_minute"])
def test_a_person_who_is_refused_spends_nothing_of_the_key_s(limit):
    limiter, running = RateLimiter(), []

    def outcome(person):
        running.append(limiter.admit(Caller(id="web", person=Caller(id=person, **{limit: 1}), **{limit: 2}), 0))
        try:
            running[-1].__enter__()
        except RequestError as refusal:
            return str(refusal).partition(" may")[0]

    assert list(map(outcome, "aaabc")) == [None, "This person", "This person", None, "This key"]


async def test_a_person_gains_no_share_by_narrowing_the_scope(serve):
    proxy = await serve({"slots": 1}, api_keys=[WEB, *OTHERS])
    proxy.client.session.headers.update(BOSS)
    running = proxy.send("First", max_tokens=1000, fake_pause=0.01)
    await proxy.until(lambda status: slot_states(status) == ["decode"])
    calls = [proxy.send("Hi " * 50, headers=by("ann", **{"X-Warmslot-Scope": str(part)})) for part in range(5)]
    await proxy.until(lambda status: status["waiting"] == 5)
    calls.append(proxy.send("Hi", headers=by("bob")))
    await proxy.until(lambda status: status["waiting"] == 6)
    running.cancel()
    await asyncio.gather(*calls)
    assert "web/bob" in [record.caller for record in proxy.engine.request_log.recent if record.status == 200][:2]


@pytest.mark.parametrize(
    ("entries", "place"),
    [
        ([{"key": "a", "per_user": {"max_concurrent": 1}}], (0, "per_user")),
        ([WEB | {"user_header": "X-User: ann"}], (0, "user_header")),
        ([WEB | {"user_header": "Authorization"}], (0, "user_header")),
        ([WEB | {"name": "a/b"}], (0, "name")),
        ([WEB, {"key": "a", "name": "web/ann"}], (1, "name")),
        ([{"key": "a", "monitor": True, "admin": True}], (0, "monitor")),
    ],
)
def test_entries_that_make_no_sense_are_refused(entries, place):
    with pytest.raises(pydantic.ValidationError) as mistake:
        config(api_keys=entries)
    (error,) = mistake.value.errors()
    assert (*error["loc"], *error.get("ctx", {}).get("keys", ())) == ("api_keys", *place)


def test_people_are_several_scopes_and_a_monitor_is_none():
    assert config(api_keys=[WEB]).has_several_scopes
    assert not config(api_keys=["a", {"key": "b", "monitor": True}]).has_several_scopes
