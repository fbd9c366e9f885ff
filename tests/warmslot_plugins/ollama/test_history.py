import json

import gguf
import orjson
from hypothesis import given
from hypothesis import strategies as st

from warmslot_plugins.ollama import context, messages, models
from warmslot_plugins.ollama.bodies import ChatBody


def translated(*history):
    return messages.to_openai(ChatBody.read({"messages": list(history)}).messages)


def calling(*names):
    return {"role": "assistant", "tool_calls": [{"function": {"name": name}} for name in names]}


def test_results_find_their_calls_by_name_and_then_by_order():
    named = {"role": "tool", "tool_name": "b"}
    asked, *results = translated(calling("a", "b", "b"), named, {"role": "tool"}, named)
    ids = [call["id"] for call in asked["tool_calls"]]
    assert [ids.index(result["tool_call_id"]) for result in results] == [1, 0, 2]


def test_made_up_ids_differ_between_turns_and_stay_as_the_history_grows():
    turn = [calling("a"), {"role": "tool"}]
    twice = translated(*turn, *turn)
    assert twice[:2] == translated(*turn)
    assert twice[1]["tool_call_id"] != twice[3]["tool_call_id"]


def test_a_call_that_was_cut_short_is_left_out():
    calls = [{"id": "1", "function": {"name": "a", "arguments": text}} for text in ('{"b": 1}', '{"b"')]
    assert [orjson.dumps(call["function"]["arguments"]) for call in messages.whole_calls(calls)] == [b'{"b": 1}']


def test_a_call_keeps_its_digits_and_takes_one_line():
    call = {"id": "1", "function": {"name": "a", "arguments": json.dumps({"b": 10**30 + 1, "c": "\n"}, indent=1)}}
    (line,) = orjson.dumps(messages.whole_calls([call])).splitlines()
    assert json.loads(line)[0]["function"]["arguments"] == {"b": 10**30 + 1, "c": "\n"}


@given(st.lists(st.text(), min_size=1, max_size=3))
def test_a_context_holds_any_text_in_int32s(texts):
    numbers = context.encode([{"role": "user", "content": text} for text in texts])
    assert all(0 <= number < 2**31 for number in numbers)
    assert [message.content for message in context.decode(numbers)] == texts


def test_quantizations_have_the_names_that_gguf_gives_them():
    ours = {number: name for number, name in models._FILE_TYPES.items() if name != "-"}
    assert ours == {number: gguf.LlamaFileType(number).name.partition("_")[2] for number in ours}
