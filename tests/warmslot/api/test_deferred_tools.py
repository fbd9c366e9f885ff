"""Which tools the template lists, which the history defines, and which may be called."""

import pytest

from benchmarks.support.templates import assistant, user
from tests.support.dialects import CITY
from warmslot.plugin import IN_HISTORY
from warmslot.testing import Harness
from warmslot_plugins.canonicalize import Canonicalize

SEARCH = {"name": "search", "input_schema": CITY}
SKY = {"name": "sky", "description": "Secret", "input_schema": CITY, "defer_loading": True}
CLIENTS_SEARCH = {"type": "tool_search", "execution": "client"}
FUNCTION = {"type": "function", "name": "sky", "description": "Secret", "defer_loading": True}


@pytest.fixture(scope="module")
def harness():
    return Harness(Canonicalize)


def places(harness, path, **body):
    """Where each tool that may be called is shown, how often `sky` is defined, and what was ignored."""
    answer = harness.post(path, body | {"max_tokens": 0})
    assert answer.status == 200, answer.text
    request = answer.outcomes[0].request
    tools = {tool["function"]["name"]: "history" if IN_HISTORY in tool else "list" for tool in request.body["tools"]}
    return tools, answer.outcomes[0].prompt.text.count("Secret"), request.notes.get("ignored", [])


def turn(name, *content):
    called = assistant([{"type": "tool_use", "id": "c", "name": name, "input": {}}])
    return [called, user([{"type": "tool_result", "tool_use_id": "c", "content": list(content)}])]


def change(kind, **tool):
    tool["type"] = "tool_reference" if "name" in tool else "tool_definition"
    return [assistant("Well"), user([{"type": kind, "tool": tool}])]


FOUND = turn("search", {"type": "tool_reference", "tool_name": "sky"})
ONLY_SEARCH = {"search": "list"}
WITH_SKY = {"search": "list", "sky": "history"}
UNSEARCHED = "tools[].defer_loading"


@pytest.mark.parametrize(
    ("history", "fields", "expected"),
    [
        ([], {}, (ONLY_SEARCH, 0, [])),
        (FOUND + FOUND, {}, (WITH_SKY, 1, [])),
        (FOUND, {"tools": [SEARCH]}, (ONLY_SEARCH, 0, [])),
        (turn("sky"), {}, (WITH_SKY, 0, [])),
        (change("tool_addition", name="sky"), {}, (WITH_SKY, 1, [])),
        (change("tool_addition", definition=SKY | {"defer_loading": False}), {"tools": [SEARCH]}, (WITH_SKY, 1, [])),
        (FOUND + change("tool_removal", name="sky"), {}, (ONLY_SEARCH, 1, [])),
        ([], {"tool_choice": {"type": "tool", "name": "sky"}}, ({"search": "list", "sky": "list"}, 1, [])),
        ([], {"tools": [SKY]}, ({"sky": "list"}, 1, [UNSEARCHED])),
        (
            [],
            {"tools": [SEARCH, SKY, {"type": "tool_search_tool_regex"}]},
            ({"search": "list", "sky": "list"}, 1, ["tool tool_search_tool_regex", UNSEARCHED]),
        ),
    ],
    ids=["hidden", "twice", "gone", "called", "added", "inline", "removed", "chosen", "no search", "hosted search"],
)
def test_messages(harness, history, fields, expected):
    body = {"messages": [user("Hello"), *history], "tools": [SKY, SEARCH]} | fields
    assert places(harness, "/v1/messages", **body) == expected


SEARCHED = [
    {"type": "tool_search_call", "call_id": "c", "arguments": {}},
    {"type": "tool_search_output", "call_id": "c", "tools": [FUNCTION]},
]
ADDED = {"type": "additional_tools", "role": "developer", "tools": [FUNCTION | {"defer_loading": False}]}
BOTH = {"tool_search": "list", "sky": "history"}


@pytest.mark.parametrize(
    ("items", "tools", "expected"),
    [
        ([], [FUNCTION, CLIENTS_SEARCH], ({"tool_search": "list"}, 0, [])),
        (SEARCHED, [FUNCTION, CLIENTS_SEARCH], (BOTH, 1, [])),
        ([assistant("Well"), ADDED], [CLIENTS_SEARCH], (BOTH, 1, [])),
        ([ADDED], [], ({"sky": "list"}, 1, [])),
        (SEARCHED, [], ({"sky": "history"}, 2, [])),
        ([], [FUNCTION, {"type": "tool_search"}], ({"sky": "list"}, 1, [UNSEARCHED, "tool tool_search"])),
    ],
    ids=["hidden", "found", "added later", "added at first", "none other to list", "hosted search"],
)
def test_responses(harness, items, tools, expected):
    assert places(harness, "/v1/responses", input=[user("Hello"), *items], tools=tools) == expected


def test_a_worker_keeps_the_mark_that_its_router_sends(harness):
    search = {"type": "function", "function": {"name": "search"}}
    sky = {"type": "function", "function": {"name": "sky", "description": "Secret"}, IN_HISTORY: True}
    assert places(harness, "/v1/chat/completions", messages=[user("Hello")], tools=[search, sky]) == (WITH_SKY, 0, [])
