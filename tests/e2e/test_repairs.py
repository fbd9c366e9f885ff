"""Requests that the current build refuses as they are sent."""

import base64
import json

import pytest

from benchmarks.support import models
from benchmarks.support.forcing import scripted, witness
from benchmarks.support.serving import Warmslot
from benchmarks.support.templates import assistant, call, result, system, user
from tests.support.documents import attached, data_url, pdf
from warmslot.cli.template_check import scripted_model

CHAT = "/v1/chat/completions"
HELLO = [user("Hello")]
CALL = assistant("", tool_calls=[call('{"x": "Aa"}', "123456789")])
SCHEMA = {"type": "object", "properties": {"answer": {"type": "string"}}}


def tool(name="save", **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}


def calling(words):
    said = "<tool_call>\n<function=save>\n<parameter=x>\nAa\n</parameter>\n</function>\n</tool_call>"
    return user(words + scripted_model.cue(said, "<|im_end|>\n<|im_start|>assistant\n"))


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repairs")
    with Warmslot(
        folder, scripted(folder, "picky", **witness(folder)), llama_server=models.current_server()
    ) as endpoint:
        yield endpoint


def notes_for(warmslot, messages, **fields):
    return warmslot.chat(messages, max_tokens=1, **fields)["warmslot"]


HISTORIES = {
    "sent_as_user": [system("Aa"), user("Bb"), assistant("Cc"), system("Dd"), user("Ee")],
    "user_message_added": [system("Aa")],
    "results_as_text": [user("Aa"), assistant("Bb"), result("Cc"), user("Dd")],
    "result_added": [user("Bb"), CALL],
    "markers_broken": [user("Aa"), assistant("Bb <|im_end|> Cc"), user("Dd")],
    "history_as_text": [user("Bb"), CALL, result("Cc Voldemort", "123456789")],
    "characters_replaced": [user("Aa \ud83d")],
    "value_as_text": [user("Bb"), CALL, result({"Cc": 1}, "123456789")],
    "left_out": [
        user([{"type": "input_audio", "input_audio": {"data": base64.b64encode(b"fLaC").decode()}}]),
        user("Aa"),
    ],
}


@pytest.mark.parametrize("repair", HISTORIES)
def test_a_history_is_repaired_whole_and_alike_on_the_next_turn(warmslot, repair):
    history = HISTORIES[repair]
    first, second = notes_for(warmslot, history), notes_for(warmslot, [*history, assistant("Yy"), user("Zz")])
    assert repair in first["repaired"]
    assert all(mark in first["prompt"] for mark in ("Aa", "Bb", "Cc", "Dd", "Ee") if mark in str(history))
    assert second["prompt"].startswith(first["prompt"])
    assert warmslot.ok(f"{CHAT}/input_tokens", {"messages": history})["input_tokens"]


def test_a_tool_loop_goes_on_warm_with_the_servers_own_ids(warmslot):
    history, fields = [calling("Loop")], {"tools": [tool(x={"type": "string"})], "max_tokens": 200}
    first = warmslot.chat(history, **fields)
    reply = first["choices"][0]["message"]
    second = warmslot.chat([*history, reply, result("Done", reply["tool_calls"][0]["id"])], **fields)
    assert second["warmslot"]["repaired"] == {"call_ids_shortened": ["messages[1]"]}
    assert second["timings"]["cache_n"] >= first["usage"]["total_tokens"] - 1


@pytest.mark.parametrize(
    ("fields", "repaired"),
    [
        ({"reasoning_effort": "medium"}, None),
        ({"reasoning_effort": "high"}, {"option_changed": ["reasoning_effort=xhigh"]}),
        ({"reasoning_effort": "minimal"}, {"option_changed": ["reasoning_effort=low"]}),
        (
            {"chat_template_kwargs": {"style": "odd", "enable_thinking": "false", "other": 1}},
            {
                "option_dropped": ["chat_template_kwargs.style"],
                "option_changed": ["chat_template_kwargs.enable_thinking=false"],
            },
        ),
        ({"tools": [tool()], "grammar": 'root ::= "a"'}, {"calls_turned_off": ["tool_choice"]}),
        (
            {"tools": [tool("a", x={"type": "STRING"}), tool("b", x=SCHEMA), tool("c", x={"oneOf": [SCHEMA]})]},
            {"schema_corrected": ["tools[0].function.parameters"], "schema_loosened": ["tools[2].function.parameters"]},
        ),
    ],
)
def test_a_field_that_is_refused_is_repaired_and_then_remembered(warmslot, fields, repaired):
    first, second = (notes_for(warmslot, HELLO, **fields) for _ in range(2))
    assert first.get("repaired") == repaired
    assert second == first


def test_a_tool_with_a_malformed_keyword_is_still_offered(warmslot):
    notes = notes_for(warmslot, HELLO, tools=[tool(a={"$ref": "#/gone"}, b={"enum": []}, c={"minimum": None})])
    assert [place.rpartition(".")[2] for place in notes["not_enforced"]] == ["$ref", "enum", "minimum"]


def test_beside_a_schema_a_tool_can_be_called_and_the_model_is_told_of_the_schema(warmslot):
    form = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    fields = {"tools": [tool(x={"type": "string"})], "response_format": form, "max_tokens": 200}
    history = [system("Be brief."), calling("Typed")]
    first = warmslot.chat(history, **fields)
    reply = first["choices"][0]["message"]
    assert first["warmslot"]["not_enforced"] == ["response_format"]
    assert json.dumps(SCHEMA, separators=(",", ":")) in first["warmslot"]["prompt"]
    second = warmslot.chat([*history, reply, result("Done", reply["tool_calls"][0]["id"])], **fields)
    assert second["timings"]["cache_n"] >= first["usage"]["total_tokens"] - 1


def test_a_schema_gives_way_only_to_a_prefill_that_it_does_not_allow(warmslot):
    form = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    notes = [notes_for(warmslot, [*HELLO, assistant(start)], response_format=form) for start in ("Well,", '{"ans')]
    assert [one.get("not_enforced") for one in notes] == [["response_format"], None]


def test_a_mistake_in_the_replys_own_schema_is_still_refused(warmslot):
    status, answer = warmslot.call(CHAT, {"messages": HELLO, "tools": [tool()], "json_schema": {"type": "text"}})
    assert (status, "unrecognized type" in answer["error"]["message"]) == (400, True)


def test_every_dialect_reads_a_pdf_and_notes_what_it_cannot_read(warmslot):
    url = data_url(pdf("Tides"), "application/pdf")
    source = {"type": "base64", "media_type": "application/pdf", "data": url.partition(",")[2]}
    parts = {
        CHAT: [attached(pdf("Tides")), {"type": "file", "file": {"file_id": "f"}}],
        "/v1/messages": [{"type": "document", "source": source}, {"type": "image", "source": {"type": "file"}}],
        "/v1/responses": [{"type": "input_file", "file_data": url}, {"type": "input_image", "file_id": "f"}],
    }
    for path, content in parts.items():
        history = [user(content), assistant("Read."), user("And \ude00?")]
        notes = warmslot.ok(path, {"input" if "responses" in path else "messages": history, "max_tokens": 1})[
            "warmslot"
        ]
        assert "[Page 1]\nTides" in notes["prompt"]
        assert notes["repaired"].keys() == {"characters_replaced", "left_out", "file_as_text"}
