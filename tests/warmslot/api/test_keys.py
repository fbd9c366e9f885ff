"""Entries of `api_keys`, their limits, reloads, and the warnings."""

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmslot.api.auth import Keys, warn_about_exposure
from warmslot.api.rate_limit import RateLimiter
from warmslot.config.schema import Config
from warmslot.errors import RequestError
from warmslot.plugin import Caller, Plugin, hook


def config(**settings):
    return Config.model_validate({"models": {"chat": {"model": "hf:org/repo"}}, **settings})


@pytest.mark.parametrize(
    ("entries", "admins"),
    [
        (["a"], [True]),
        (["a", "a"], [True]),
        ([{"key": "a"}], [False]),
        (["a", "b"], [False, False]),
        (["a", {"key": "b"}], [False, False]),
        (["a", {"key": "b", "admin": True}], [False, True]),
    ],
)
def test_only_a_lone_plain_key_is_an_admin_without_being_named_one(entries, admins):
    assert [caller.admin for caller in Keys(config(api_keys=entries).api_keys).callers.values()] == admins


@pytest.mark.parametrize(
    ("entry", "place"),
    [
        (" ", ()),
        (None, ()),
        ({"admin": True}, ("key",)),
        ({"key": "a", "max_concurrent": 0}, ("max_concurrent",)),
        ({"key": "a", "weight": 0}, ("weight",)),
        ({"key": "a", "weight": "nan"}, ("weight",)),
        ({"key": "a", "name": "a\nb"}, ("name",)),
    ],
)
def test_a_bad_entry_is_reported_once_at_its_place(entry, place):
    with pytest.raises(pydantic.ValidationError) as mistake:
        config(api_keys=[entry])
    assert [error["loc"] for error in mistake.value.errors()] == [("api_keys", 0, *place)]


def test_a_scope_named_like_a_key_is_not_that_keys():
    first, second = Keys(config(api_keys=["team", {"key": "b", "scope": "team"}]).api_keys).callers.values()
    assert first.scope != second.scope


@given(st.integers(1, 30), st.lists(st.floats(0, 10), max_size=80))
def test_a_rate_holds_and_retry_after_is_long_enough(rate, pauses):
    limiter, caller, now = RateLimiter(), Caller(id="a", requests_per_minute=rate), 1000.0
    for admitted, pause in enumerate(pauses):
        now += pause
        try:
            limiter.admit(caller, now).__enter__()
        except RequestError as refusal:
            assert admitted >= rate
            now += refusal.retry_after
            limiter.admit(caller, now).__enter__()
        assert admitted + 1 <= rate + (now - 1000) * rate / 60 + 1e-6


async def test_a_reload_changes_the_keys_and_keeps_the_counts(serve):
    async def statuses():
        keys = ("slow", "old", "new")
        return [(await proxy.post("/tokenize", {"content": "a"}, {"x-api-key": key}))[0] for key in keys]

    slow = {"key": "slow", "requests_per_minute": 1}
    proxy = await serve(api_keys=[slow, "old"])
    assert await statuses() == [200, 200, 401]
    await proxy.reload(api_keys=[slow, "new"])
    assert await statuses() == [429, 401, 200]


OPS = {"key": "ops", "admin": True}


@pytest.mark.parametrize(
    ("lists", "statuses"),
    [
        ([["ann", "bob", OPS], ["ann", "bob"]], [403, 401]),
        ([["ann", OPS], ["ann"]], [403, 401]),
        ([["ann", "bob"], ["ann"]], [403, 401]),
        ([["ann"], ["ann", "bob"], ["ann"]], [403, 401]),
        ([["bob"], ["ann"]], [403, 401]),
        ([[], ["ann"]], [403, 401]),
        ([["ann"], []], [401, 401]),
        ([[], ["ann"], []], [401, 401]),
        ([["ann"], ["ann"]], [200, 401]),
        ([["bob"], [], [{"key": "ann", "admin": True}]], [200, 401]),
        ([[], []], [200, 200]),
    ],
)
def test_a_reload_gives_no_right_that_it_does_not_name(lists, statuses):
    keys = None
    for entries in lists:
        keys = Keys(config(api_keys=entries).api_keys, earlier=keys)
    callers = [keys.find(headers) for headers in ({"X-Api-Key": "ann"}, {})]
    assert [401 if not caller else 200 if caller.admin else 403 for caller in callers] == statuses


async def test_taking_keys_away_opens_nothing(serve):
    proxy = await serve(api_keys=["ann", "bob", OPS])
    await proxy.reload(api_keys=["ann"])
    assert (await proxy.get("/admin/status", {"x-api-key": "ann"}))[0] == 403
    await proxy.reload(api_keys=[])
    assert [(await proxy.get(path))[0] for path in ("/admin/status", "/v1/models", "/health")] == [401, 401, 200]


async def test_taking_away_the_plugin_that_authenticates_opens_nothing(serve):
    class Gate(Plugin):
        @hook
        def authenticate(self, headers):
            return None

    proxy = await serve(classes=[Gate])
    await proxy.reload(plugins={})
    assert (await proxy.get("/v1/models"))[0] == 401


@pytest.mark.parametrize(
    ("settings", "warned"),
    [
        ({}, []),
        ({"listen": "0.0.0.0:80"}, ["Anyone who can reach it"]),
        ({"listen": "0.0.0.0:80", "api_keys": ["a"]}, []),
        ({"cors_origins": ["*"]}, ["any web page"]),
        ({"api_keys": ["a", "a"]}, ["same key twice"]),
        ({"api_keys": ["a", "b"]}, ["No key has `admin: true`"]),
        ({"api_keys": [OPS | {"scope": "s"}, {"key": "b", "scope": "s"}]}, []),
    ],
)
def test_warnings_come_only_when_due(caplog, settings, warned):
    warn_about_exposure(config(**settings), Keys(config(**settings).api_keys))
    assert all(words in message for words, message in zip(warned, caplog.messages, strict=True))
