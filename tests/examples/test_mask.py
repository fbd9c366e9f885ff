"""The example that masks e-mail addresses."""

import base64
import json
import logging
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.support.templates import assistant, call, path_of, result, system, user
from examples.mask import MASK
from tests.support import four_apis
from tests.support.documents import attached, data_url, pdf
from tests.support.examples import example, holding_only, on_and_off
from tests.support.searching import files_that_hold
from tests.support.streams import cut
from warmslot.plugin import Delta
from warmslot.testing import Harness

NAME = "zqzann"
"""In every address, and nowhere else."""
ADDRESS = f"{NAME}@example.org"
PLACES = ("system", "question", "file", "tool", "parameter", "reasoning", "arguments", "result", "answer", "schema")


def harness_with(is_on, folder=None, template="thinker"):
    """A question with many words goes on to `large`, which has no mask of its own."""
    plugins = example("mask", is_on) | example("by_length", long_model="large", characters=2000)
    config = {"models": {"chat": {"plugins": plugins}}, "log_prompts": True}
    config |= {"state_dir": str(folder)} if folder else {}
    return Harness([], models=["chat", "large"], template=path_of(template), context=16384, config=config)


def body_for(api, texts, is_ascii):
    """One conversation in each API, with a text in each place that it has."""
    arguments = json.dumps({"to": texts["arguments"]}, ensure_ascii=is_ascii)
    schema = {"type": "object", "properties": {"to": {"type": "string", "description": texts["parameter"]}}}
    form = {"type": "object", "description": texts["schema"]}
    tool = {"name": "save", "description": texts["tool"]}
    file = texts["file"].encode()
    if api == "responses":
        items = [
            user([{"type": "input_file", "file_data": data_url(file)}]),
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": texts["reasoning"]}]},
            {"type": "function_call", "call_id": "c1", "name": "save", "arguments": arguments},
            {"type": "function_call_output", "call_id": "c1", "output": texts["result"]},
        ]
        return {
            "instructions": texts["system"],
            "input": [*items, assistant(texts["answer"]), user(texts["question"])],
            "tools": [{"type": "function", "parameters": schema, "strict": False, **tool}],
            "text": {"format": {"type": "json_schema", "name": "form", "schema": form, "strict": False}},
        }
    if api == "messages":
        source = {"type": "base64", "media_type": "text/plain", "data": base64.b64encode(file).decode()}
        use = {"type": "tool_use", "id": "c1", "name": "save", "input": json.loads(arguments)}
        messages = [
            user([{"type": "document", "source": source}]),
            assistant([{"type": "thinking", "thinking": texts["reasoning"], "signature": ""}, use]),
            user([{"type": "tool_result", "tool_use_id": "c1", "content": texts["result"]}]),
        ]
        return {
            "system": texts["system"],
            "messages": [*messages, assistant(texts["answer"]), user(texts["question"])],
            "tools": [{"input_schema": schema, **tool}],
            "output_config": {"format": {"type": "json_schema", "schema": form}},
            "max_tokens": 1000,
        }
    if api == "ollama":
        opening = [
            user(texts["file"]),
            assistant("", thinking=texts["reasoning"], tool_calls=[call(json.loads(arguments))]),
        ]
        wanted = {"format": form}
    else:
        opening = [
            user([attached(file)]),
            assistant("", reasoning_content=texts["reasoning"], tool_calls=[call(arguments)]),
        ]
        wanted = {"response_format": {"type": "json_schema", "json_schema": {"name": "form", "schema": form}}}
    later = [result(texts["result"]), assistant(texts["answer"]), user(texts["question"])]
    tools = [{"type": "function", "function": {"parameters": schema, **tool}}]
    return {"messages": [system(texts["system"]), *opening, *later], "tools": tools, **wanted}


def repeating(sizes):
    """A model that reasons about the first address that it finds, names it, and calls a tool with it."""

    def reply(prompt):
        found = re.search(rf"{MASK.pattern}|{NAME}@example\.org", prompt)[0]
        arguments = json.dumps({"to": f"\n{found}"}).replace("@", "\\u0040")
        return [
            *(Delta(reasoning=piece) for piece in cut(f"It is {found}", sizes)),
            *map(Delta, cut(f"To {found}.", sizes)),
            Delta(tool_calls=[{"index": 0, "id": "c2", "type": "function", "function": {"name": "save"}}]),
            *(Delta(tool_calls=[{"index": 0, "function": {"arguments": piece}}]) for piece in cut(arguments, sizes)),
        ]

    return reply


@on_and_off
def test_an_address_in_any_place_reaches_only_the_client_however_the_stream_is_cut(tmp_path, caplog, is_on):
    caplog.set_level(logging.INFO)
    harness = harness_with(is_on, tmp_path)

    @settings(max_examples=40 if is_on else 1, phases=["generate"])
    @given(
        api=st.sampled_from(four_apis.APIS),
        place=st.sampled_from(PLACES),
        address=st.sampled_from([ADDRESS, f"é.{NAME}+1@mail.example.co.uk"]) if is_on else st.just(ADDRESS),
        frame=st.sampled_from(["{}", "See\n{}.", '"{}"', "Ann <{}>,", "\\\t{}\\"]),
        sizes=st.lists(st.integers(1, 12), min_size=1, max_size=4),
        switches=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    )
    def ask(api, place, address, frame, sizes, switches):
        is_streamed, is_routed, is_ascii = switches
        texts = dict.fromkeys(PLACES, "Nothing") | {place: frame.format(address)}
        # The template shows no old reasoning, and the model must have read the address somewhere to repeat it.
        texts["question"] += f" Mail {address} now" * (place == "reasoning") + " Please." * 300 * is_routed
        answer = four_apis.post(harness, api, body_for(api, texts, is_ascii), repeating(sizes), stream=is_streamed)
        assert answer.content == f"To {address}."
        assert list(map(json.loads, answer.arguments)) == [{"to": f"\n{address}"}]

    ask()
    harness.close()
    assert "chat 200" in caplog.text
    with holding_only(is_on):
        assert "large 200" in caplog.text or not is_on
        assert NAME not in json.dumps(harness.sent)
        assert NAME not in caplog.text
        assert not files_that_hold(NAME, tmp_path)


@pytest.fixture(scope="module")
def harness():
    return harness_with(is_on=True)


def test_a_pdf_a_files_name_and_a_raw_prompt_are_masked(harness):
    harness.chat([user([attached(pdf(f"Write to {ADDRESS}"), filename=f"From {ADDRESS}")])])
    assert harness.complete(f"Say {ADDRESS}", lambda prompt: prompt).reply.content == f"Say {ADDRESS}"
    assert NAME not in json.dumps(harness.sent)


def test_a_stored_response_gives_it_back_and_can_be_followed(tmp_path):
    harness = harness_with(True, tmp_path)
    first = harness.post("/v1/responses", {"model": "chat", "input": f"I am {ADDRESS}"}).json
    body = {"model": "chat", "input": "Who am I?", "previous_response_id": first["id"]}
    second = harness.post("/v1/responses", body, lambda prompt: MASK.search(prompt)[0]).json
    assert harness.get(f"/v1/responses/{second['id']}").json["output"][0]["content"][0]["text"] == ADDRESS
    harness.close()
    assert not files_that_hold(NAME, tmp_path)
    assert harness_with(True, tmp_path).get(f"/v1/responses/{second['id']}").status == 404


def test_a_mask_differs_by_scope_and_means_nothing_in_another(harness):
    mask = MASK.search(harness.chat(ADDRESS, scope="ann").prompt.text)[0]
    other = harness.chat(f"{ADDRESS} or {mask}?", mask, scope="bob")
    assert (len(set(MASK.findall(other.prompt.text))), other.reply.content) == (2, mask)
