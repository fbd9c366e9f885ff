"""The translated dialects and the stop finder, with no server."""

import asyncio
import contextlib
import copy
import itertools

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.dialects import parsed
from warmslot.api.dialects.messages import Messages
from warmslot.api.dialects.openai import Chat
from warmslot.api.dialects.responses import Responses
from warmslot.api.dialects.responses.store import ResponseStore
from warmslot.errors import RequestError
from warmslot.pipeline.accumulator import DeltaAccumulator
from warmslot.pipeline.pooling import BATCH_BYTES, BATCH_INPUTS, first_batch
from warmslot.pipeline.stops import StopFinder
from warmslot.plugin import Delta, Reply, ScopedCache
from warmslot.plugin_manager.database import Database

words = st.text("ab \n", min_size=1, max_size=4)


def store(limit=2**20):
    return ResponseStore(Database(None, limit), "", limit, 2**20, ScopedCache(0))


def responses(body, kept=None):
    return parsed(Responses(lambda _: kept or store()), body)


def chat(body):
    return parsed(Chat(), body)


def legacy_chat(body):
    return chat(body)


def messages(body):
    return parsed(Messages(), body)


@st.composite
def deltas(draw):
    """A reply as the server streams it, with words even among its calls."""
    made = [Delta(reasoning=text) for text in draw(st.lists(words, max_size=3))]
    made += [Delta(text) for text in draw(st.lists(words, max_size=3))]
    for index in range(draw(st.integers(0, 3))):
        made.append(Delta(tool_calls=[{"index": index, "id": f"c{index}", "function": {"name": "save"}}]))
        for piece in ('{"a":', f"{index}}}"):
            made.append(
                Delta(draw(st.just("") | words), tool_calls=[{"index": index, "function": {"arguments": piece}}])
            )
    return made


def streamed(dialect, made):
    transcript = DeltaAccumulator(chat=True)
    data = dialect.start()
    for delta in made:
        transcript.add(delta)
        data += dialect.delta(0, delta) + dialect.keep_alive()
    reply = transcript.close()
    data += dialect.end_choice(0, reply)
    return [orjson.loads(line[6:]) for line in data.split(b"\n") if line.startswith(b"data: ")], reply


@given(deltas())
def test_a_streamed_response_comes_back_as_the_reply_that_it_was(made):
    events, reply = streamed(responses({"input": "Hi"}), made)
    output = events[-1]["response"]["output"]
    assert output == [event["item"] for event in events if event["type"] == "response.output_item.done"]
    question = {"role": "user", "content": "Hi"}
    assert responses({"input": [question, *output]}).requests[0].messages[1:] == ([reply.message] if made else [])


@given(deltas())
def test_a_streamed_messages_blocks_never_overlap_and_lose_nothing(made):
    events, reply = streamed(messages({"messages": [{"role": "user", "content": "Hi"}]}), made)
    blocks = [list(group) for _, group in itertools.groupby((e for e in events if "index" in e), lambda e: e["index"])]
    assert [(block[0]["type"], block[-1]["type"], block[0]["index"]) for block in blocks] == [
        ("content_block_start", "content_block_stop", index) for index in range(len(blocks))
    ]
    changes = [event["delta"] for event in events if event["type"] == "content_block_delta"]
    arguments = "".join(call["function"]["arguments"] for call in reply.tool_calls)
    said = ["".join(change.get(field, "") for change in changes) for field in ("thinking", "text", "partial_json")]
    assert said == [reply.reasoning, reply.content, arguments]


IMAGE = {"type": "image", "source": {"type": "url", "url": "u"}}
REFUSALS = {"role": "assistant", "content": [{"type": "refusal", "refusal": "a"}], "refusal": "a"}
VALID = {
    chat: {
        "messages": [
            {"role": "user", "content": [{"type": "input_video", "input_video": {"data": "AA=="}}]},
            {"role": "user", "content": [{"type": "video_url", "video_url": {"url": "u"}}]},
            REFUSALS | {"tool_calls": [{"id": "c", "type": "custom", "custom": {"name": "t", "input": "a"}}]},
        ],
        "tools": [{"type": "custom", "custom": {"name": "t", "format": {"grammar": {"definition": "a"}}}}],
        "tool_choice": {"allowed_tools": {"mode": "auto", "tools": [{"type": "custom", "custom": {"name": "t"}}]}},
    },
    legacy_chat: {
        "messages": [
            {"role": "assistant", "function_call": {"name": "t", "arguments": "{}"}},
            {"role": "function", "name": "t", "content": "a"},
        ],
        "functions": [{"name": "t", "description": "a", "parameters": {}}],
        "function_call": {"name": "t"},
    },
    messages: {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            {"role": "user", "content": [IMAGE, {"type": "document", "source": {"type": "text", "data": "a"}}]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "t", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [IMAGE]}]},
        ],
        "tools": [{"name": "t", "input_schema": {}}],
        "tool_choice": {"type": "tool", "name": "t"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "stop_sequences": ["a"],
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {}}},
    },
    responses: {
        "instructions": "a",
        "previous_response_id": None,
        "input": [
            {"role": "user", "content": [{"type": "input_image", "image_url": "u"}]},
            {"role": "user", "content": [{"type": "input_file", "file_data": "data:text/plain;base64,YQ=="}]},
            {"type": "reasoning", "summary": [{"text": "a"}]},
            {"type": "custom_tool_call", "call_id": "c", "namespace": "n", "name": "t", "input": "a"},
            {"type": "custom_tool_call_output", "call_id": "c", "output": "a"},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "t", "format": {}}]}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "n__t"}]},
        "reasoning": {"effort": "low"},
        "include": ["message.output_text.logprobs"],
        "top_logprobs": 1,
        "text": {"format": {"type": "json_schema", "schema": {}}},
    },
}


def places(value, path=()):
    for key, member in value.items() if isinstance(value, dict) else enumerate(value):
        yield (*path, key)
        if isinstance(member, dict | list):
            yield from places(member, (*path, key))


@pytest.mark.parametrize("dialect", VALID)
def test_a_wrong_value_anywhere_is_taken_or_refused_but_never_a_crash(dialect):
    assert dialect(copy.deepcopy(VALID[dialect])).requests[0].allowed_tools
    for path, wrong in itertools.product(
        places(VALID[dialect]), (None, 1, -1.5, True, "", "x", [], [[]], {}, {"a": 1})
    ):
        holder = body = copy.deepcopy(VALID[dialect])
        for key in path[:-1]:
            holder = holder[key]
        holder[path[-1]] = wrong
        with contextlib.suppress(RequestError):
            assert dialect(body).requests[0].messages


def test_a_response_too_large_to_store_says_so_and_a_broken_chain_is_refused():
    kept = store(limit=16_000)

    def respond(**body):
        return responses(body, kept).whole([Reply(content="OK", finish_reason="stop")])

    large, first = respond(input="x" * 3000), respond(input="a")
    assert (large["store"], list(large["warmslot"]), first["store"]) == (False, ["not_stored"], True)
    second = respond(input="b", previous_response_id=first["id"])
    assert [message["content"] for message in asyncio.run(kept.history(second["id"]))] == ["a", "OK", "b", "OK"]
    kept.database.clear()
    with pytest.raises(RequestError, match="forgotten"):
        asyncio.run(kept.history(second["id"]))


@given(st.lists(words, min_size=1, max_size=3), st.lists(words, max_size=8))
def test_the_first_stop_to_end_is_found_however_the_text_is_split(stops, pieces):
    finder, passed, text = StopFinder(stops), "", "".join(pieces)
    for piece in pieces:
        passed += "" if finder.found else finder.feed(piece)
    end = next((end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), None)
    assert passed + (finder.found or finder.held) == text[:end]
    assert (finder.found is None) == (end is None)


@given(st.lists(st.integers(0, 9000).map(lambda length: "a" * length) | st.just("a"), min_size=1, max_size=150))
def test_batches_cover_the_inputs_within_their_bounds(inputs):
    parts = []
    while (done := sum(map(len, parts))) < len(inputs):
        parts.append(first_batch(inputs[done:]))
        assert parts[-1]
    assert [item for part in parts for item in part] == inputs
    assert all(1 <= len(part) <= BATCH_INPUTS and sum(map(len, part)) <= BATCH_BYTES for part in parts)


def test_sound_in_a_data_url_becomes_bare_base64():
    sound = {"type": "input_audio", "audio_url": "data:audio/wav;base64,UklGRg=="}
    (message,) = responses({"input": [{"role": "user", "content": [sound]}]}).requests[0].messages
    assert message["content"] == [{"type": "input_audio", "input_audio": {"data": "UklGRg=="}}]


def test_a_summary_is_kept_and_a_system_message_with_nothing_left_is_not():
    history = [
        {"role": "assistant", "content": [{"type": "compaction", "content": "So far."}]},
        {"role": "system", "content": [{"type": "tool_removal"}], "clear_at": "next_user_message"},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "status": "failed"}]},
    ]
    request = messages({"messages": history}).requests[0]
    assert [(one["role"], one["content"].strip()) for one in request.messages] == [
        ("assistant", "So far."),
        ("tool", "[The tool failed]"),
    ]
    assert request.notes["ignored"] == ["messages[].clear_at", "block tool_removal"]


@pytest.mark.parametrize(
    ("block", "param", "problem"),
    [
        ({"type": "text", "text": 1}, ".text", "must be a string"),
        ({"text": "a"}, ".type", "is required"),
        ("a", "", "must be an object"),
        ({"type": "image", "source": {"type": "file"}}, ".source.type", "keeps no files"),
        ({"type": "tool_result", "tool_use_id": "c", "content": [IMAGE] * 1001}, ".content", "limit is 1000"),
    ],
)
def test_an_error_names_its_field_as_the_client_wrote_it(block, param, problem):
    with pytest.raises(RequestError, match=problem) as refusal:
        messages({"messages": [{"role": "user", "content": [IMAGE, block]}]})
    assert (refusal.value.code, refusal.value.param) == ("invalid_value", f"messages[0].content[1]{param}")


@pytest.mark.parametrize("dialect", [messages, responses])
def test_unknown_fields_travel_along(dialect):
    assert dialect(copy.deepcopy(VALID[dialect]) | {"mirostat": 2}).requests[0].body["mirostat"] == 2


@pytest.mark.parametrize(("metadata", "user"), [({"user_id": "ann"}, "ann"), ({"user_id": 7}, None), ("odd", None)])
def test_anthropics_user_id_is_the_user(metadata, user):
    (request,) = messages({"messages": [{"role": "user", "content": "Hi"}], "metadata": metadata}).requests
    assert (request.body.get("user"), "metadata" in request.body) == (user, False)
