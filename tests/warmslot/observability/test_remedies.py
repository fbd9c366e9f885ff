"""What is offered for a miss, on the fake server, whose token is four characters."""

import re

import yaml

from benchmarks.support.talk import prose
from benchmarks.support.templates import assistant, system, user
from warmslot.plugin import Plugin, hook
from warmslot.prefix import recent


async def miss_of(proxy, *chats, headers=None):
    for messages in chats:
        count = len(proxy.engine.request_log.recent)
        status, _ = await proxy.post("/v1/chat/completions", {"messages": messages, "max_tokens": 2}, headers)
        assert status == 200
        record = await proxy.record(count + 1)
    return record.miss


def pasted(miss):
    found = re.match(r"set `([^`]+)`", miss.remedy)
    return found and yaml.safe_load(found[1])


def sessions(name, *changing):
    return [[system(f"{one}\n{prose(name, 200)}"), user(prose(one, 10))] for one in changing]


def tickets(name, *changing):
    return [[user(f"{one}\n{prose(name, 200)}")] for one in changing]


def window(name, size):
    """A client that keeps so many messages, on two turns."""
    history = [(user, assistant)[at % 2](prose(f"{name} {at}", 50)) for at in range(size + 2)]
    return [system(name), *history[:-2]], [system(name), *history[2:]]


class Broken(Plugin):
    """It is asked first, and its failure must cost neither the report nor another plugin's remedy."""

    @hook
    def suggest_remedy(self):
        raise ValueError


async def test_reports(serve, monkeypatch):
    """The checks share a server, as starting one takes longer than they all do."""
    proxy = await serve({"slots": 1}, [Broken], log_prompts=True, cache={"memory": 0})
    await a_lost_state_says_what_became_of_its_snapshot(proxy)
    await each_change_is_offered_the_setting_that_mends_it(proxy)
    await a_chat_that_repeats_a_raw_prompt_is_a_changed_prompt(proxy)
    monkeypatch.setattr(recent, "MAX_BYTES", 10_000)
    await turns_are_bounded_and_a_conversation_keeps_only_its_last(proxy)
    await proxy.reload(api_keys=["ann", "bob"])
    await no_remedy_quotes_a_prompt_unless_allowed_and_no_scope_sees_another(proxy)


async def a_chat_that_repeats_a_raw_prompt_is_a_changed_prompt(proxy):
    text = prose("raw", 200)
    count = len(proxy.engine.request_log.recent)
    await proxy.post("/v1/completions", {"prompt": text, "max_tokens": 2})
    await proxy.record(count + 1)
    miss = await miss_of(proxy, [user(text)])
    assert (miss.cause, miss.remedy) == ("prompt", "none")


async def each_change_is_offered_the_setting_that_mends_it(proxy):
    cases = [
        (sessions("a", "Time: 10:05", "Time: 10:06"), {"clocks": True}),
        (sessions("b", "<lore>A cat.</lore>", "<lore>Two dogs.</lore>"), {"tags": ["lore"]}),
        (sessions("c", "Time: 10:05 <m>A</m>", "Time: 10:06 <m>B</m>"), {"clocks": True, "tags": ["m"]}),
        (sessions("d", "Time: 10:05\nFolder: /a", "Time: 10:06\nFolder: /b"), {"learn": True}),
        (sessions("e", "Due 2031-05-01. A cat.", "Due 2031-05-01. Two dogs."), {"learn": True}),
        (tickets("f", "Ticket: 17 is open", "Ticket: 23 is open"), {"patterns": [r"(?<=Ticket: )\S+"]}),
    ]
    for chats, settings in cases:
        assert pasted(await miss_of(proxy, *chats)) == {"plugins": {"volatile_text": settings}}
    assert (await miss_of(proxy, *tickets("g", "At 10:05", "At 10:06"))).remedy == "none"
    slid = await miss_of(proxy, *window("long", 13))
    assert (slid.detail, pasted(slid)) == (
        "messages 1 to 2 were dropped",
        {"plugins": {"overflow": {"policy": "trim"}}},
    )
    assert (await miss_of(proxy, *window("too short to cut", 5))).remedy == "none"

    await proxy.reload(log_prompts=False)
    assert "Ticket" not in str(await proxy.get("/admin/requests"))


async def no_remedy_quotes_a_prompt_unless_allowed_and_no_scope_sees_another(proxy):
    ann, bob = ({"x-api-key": key} for key in ("ann", "bob"))
    tagged = await miss_of(proxy, *sessions("a", "<secret>A cat.</secret>", "<secret>Dogs.</secret>"), headers=ann)
    assert pasted(tagged) == {"plugins": {"volatile_text": {"learn": True}}}
    labelled = await miss_of(proxy, *tickets("b", "secret: 17", "secret: 23"), headers=ann)
    assert "log_prompts" in labelled.remedy
    assert "secret" not in str([tagged, labelled])
    for same_or_near in (*tickets("b", "secret: 23"), *sessions("a", "Other.")):
        assert await miss_of(proxy, same_or_near, headers=bob) is None


async def turns_are_bounded_and_a_conversation_keeps_only_its_last(proxy):
    remembered, question = proxy.deployment.local._misses.turns, user(prose("question", 200))
    await miss_of(proxy, [question], [question, assistant("Yes."), user("Why?")])
    assert sum(question["content"].encode() in past.content.text for past in remembered) == 1
    assert 5000 < remembered._recent.size <= 10_000


async def a_lost_state_says_what_became_of_its_snapshot(proxy):
    def chats(names):
        return [[user(f"{name} {prose(name.upper(), 200)}")] for name in names]

    await miss_of(proxy, *chats("ab"))
    store = proxy.engine.resources.store
    await store.flush("chat")
    for path in proxy.folder.glob("state/snapshots/v1/*.kv"):
        path.write_bytes(path.read_bytes()[::-1])
    assert (await miss_of(proxy, *chats("a"))).cause == "snapshot"

    await store.forget(lambda content: True)
    store._inventory.disk = store._inventory.scratch = None
    for names, memory, quirk, detail, offered in [
        ("cdc", 1, "", "no room for a snapshot", {"cache": {"memory": "1MB"}}),
        ("efghe", 2000, "", "dropped to make room", {"cache": {"memory": "1MB"}}),
        ("iji", 10**6, "full_disk", "the save failed", None),
    ]:
        store._inventory.memory.limit = memory
        proxy.quirks.write_text(quirk)
        miss = await miss_of(proxy, *chats(names))
        assert (miss.cause, detail in miss.detail, pasted(miss)) == ("eviction", True, offered)
    proxy.quirks.write_text("")
