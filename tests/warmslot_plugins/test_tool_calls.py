"""Rescuing calls in a near-miss format."""

import json

import pytest

from warmslot.plugin import BufferingWatcher, Delta, Plugin, hook
from warmslot.testing import Harness
from warmslot_plugins.tool_calls import ToolCalls

SCHEMA = {"properties": {"path": {"type": "string"}, "line": {"type": "integer"}}, "required": ["path"]}
TOOLS = [{"type": "function", "function": one} for one in ({"name": "read", "parameters": SCHEMA}, {"name": "stop"})]
ARGUMENTS = {"path": "12", "line": 3}
CALL = json.dumps({"name": "read", "arguments": ARGUMENTS})
XML = "<function=read>\n<parameter=path>\n12\n</parameter>\n<parameter=line>\n3\n</parameter>\n</function>"


@pytest.fixture(scope="module")
def harness():
    return Harness(ToolCalls, {"rescue": True})


def calls_of(reply):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in reply.tool_calls]


@pytest.mark.parametrize(
    ("prose", "text"),
    [
        ("", CALL),
        ("", f"\n```json\n{json.dumps(json.loads(CALL), indent=2)}\n```\n"),
        ("", f"[{CALL}]"),
        ("", CALL.replace("arguments", "parameters")),
        ("", json.dumps({"type": "function", "function": {"name": "read", "arguments": json.dumps(ARGUMENTS)}})),
        ("", f"```xml\n<tools>{CALL}</tools>\n```"),
        ("As 1 < 2 [see above]:\n", f"<function_call>\n{CALL}\n</function_call>"),
        ("Let me look.\n", f"{XML}\n</tool_call>"),
        ("", f"<function=read>{json.dumps(ARGUMENTS)}</function>"),
        ("", '<invoke name="read"><parameter name="path">12</parameter><parameter name="line">3</parameter></invoke>'),
    ],
)
@pytest.mark.parametrize("split", [list, lambda text: [text]], ids=["by-character", "at-once"])
def test_a_near_miss_becomes_a_call(harness, prose, text, split):
    outcome = harness.chat("Go", list(map(Delta, split(prose + text))), tools=TOOLS)
    reply = outcome.reply
    assert (reply.content, calls_of(reply), reply.finish_reason) == (prose, [("read", ARGUMENTS)], "tool_calls")
    assert (outcome.request.notes, reply.raw) == ({"rescued_calls": 1}, None)


@pytest.mark.parametrize(("copies", "kept", "stopped"), [(5, 5, None), (20, 20, None), (21, 1, "repetition")])
def test_copies_are_rescued_unless_they_are_a_loop(harness, copies, kept, stopped):
    outcome = harness.chat("Go", [Delta(f"{CALL}\n" * copies)], tools=TOOLS)
    assert calls_of(outcome.reply) == [("read", ARGUMENTS)] * kept
    assert outcome.request.notes.get("stopped") == stopped


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        (CALL.replace("read", "write"), {}),
        ('{"name": "read"}', {}),
        (json.dumps(TOOLS[0]["function"] | {"description": "Reads."}), {}),
        (f"For example:\n```json\n{CALL}\n```", {}),
        (f"{CALL} is how I would do it.", {}),
        (f"<tool_call>{CALL}</tool_call><tool_call>{CALL[:-2]}", {}),
        (f"<function=read>\n<parameter=path>\n{XML[:-11].replace('<parameter', '<p')}<function=stop></function>", {}),
        (CALL.replace("3", "NaN"), {}),
        (CALL.replace("12", "\\ud83d"), {}),
        ("[" + '{"tool_calls":[' * 5000, {}),
        (CALL, {"tool_choice": "none"}),
        (CALL, {"tool_choice": {"allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "stop"}}]}}}),
        (CALL, {"response_format": {"type": "json_object"}}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_anything_else_stays_text(harness, text, fields):
    reply = harness.chat("Go", [Delta(text[:9]), Delta(text[9:])], tools=TOOLS, **fields).reply
    assert (reply.content, reply.tool_calls, reply.finish_reason) == (text, [], "stop")


@pytest.mark.parametrize("text", [CALL, XML])
def test_a_cut_call_is_never_completed(harness, text):
    for end in range(1, len(text)):
        assert harness.chat("Go", [Delta(text[:end])], tools=TOOLS).reply.content == text[:end]
    at_limit = harness.chat("Go", [Delta(text), Delta(" ")], tools=TOOLS, max_tokens=1).reply
    assert (at_limit.content, at_limit.tool_calls, at_limit.finish_reason) == (text, [], "length")


def test_a_call_that_ends_the_reasoning_counts_only_if_no_answer_follows(harness):
    thought = Delta(reasoning=f"I should look.\n<tool_call>{XML}</tool_call>")
    assert calls_of(harness.chat("Go", [thought], tools=TOOLS).reply) == [("read", ARGUMENTS)]
    assert not harness.chat("Go", [thought, Delta("No need.")], tools=TOOLS).reply.tool_calls


def test_several_calls_and_a_stop_string(harness):
    text = f'{CALL}\n{{"name": "stop"}}\nObservation: done'
    both = harness.chat("Go", text, tools=TOOLS, stop=["Observation:"]).reply
    assert calls_of(both) == [("read", ARGUMENTS), ("stop", {})]
    assert len({call["id"] for call in both.tool_calls}) == 2
    one = harness.chat("Go", text, tools=TOOLS, stop=["Observation:"], parallel_tool_calls=False).reply
    assert calls_of(one) == [("read", ARGUMENTS)]


def test_it_is_off_by_default():
    assert Harness(ToolCalls).chat("Go", CALL, tools=TOOLS).reply.content == CALL


def test_later_watchers_see_ordinary_text_at_once_and_held_text_at_the_end():
    seen, ends = [], []

    class Ending(BufferingWatcher):
        def __call__(self, delta):
            ends.append(delta.finish_reason)

    class Plain(Plugin):
        @hook
        def watch_reply(self):
            return lambda delta: seen.append(delta.content)

    class Buffering(Plugin):
        @hook
        def watch_reply(self):
            return Ending()

    harness = Harness([ToolCalls, Plain, Buffering], {"rescue": True})
    harness.chat("Go", [Delta("```"), Delta("python\n"), Delta("a <"), Delta(" b")], tools=TOOLS)
    assert (seen, ends) == (["", "```python\n", "a ", "< b"], [None] * 4 + ["stop"])
    harness.chat("Go", [Delta('{"name": "Ann"}')], tools=TOOLS)
    assert seen[4:] == ["", '{"name": "Ann"}']
