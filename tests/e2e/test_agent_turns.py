"""The turns at which an agent used to lose its history: finding a tool, and summing up. On a real server."""

import json

import pytest

from benchmarks.support import templates
from benchmarks.support.forcing import witness
from benchmarks.support.serving import Warmslot
from benchmarks.support.templates import result, system, user
from tests.support.dialects import CITY
from warmslot.api.dialects.responses import compaction
from warmslot.cli.template_check import scripted_model

TEMPLATE = templates.path_of("parameter_tags").read_text()
AFTER_QUESTION = AFTER_RESULT = "<|im_end|>\n<|im_start|>assistant\n"
THOUGHT = ""

LONG = "word " * 100
SEARCH = {"name": "search", "input_schema": CITY}
DEFERRED = [{"name": f"sky{n}", "description": f"Secret{n} {LONG}", "defer_loading": True} for n in range(8)]
CLIENTS_SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": CITY}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent_turns")
    puppet = {"model": scripted_model.write(folder / "puppet.gguf", TEMPLATE), "slots": 1, "context": 8192}
    puppet["args"] = scripted_model.ARGS
    agents = {"summaries": {"keep_prefix": True}, "canonicalize": {"keep_reasoning": True}}
    models = {"plain": puppet, "agent": puppet | {"plugins": agents}}
    with Warmslot(folder, models=models, plugins=witness(folder)) as server:
        yield server


def cue(reply, after=AFTER_QUESTION):
    return scripted_model.cue(THOUGHT + reply, after)


def call(name):
    return f"<tool_call>\n<function={name}>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"


def message(warmslot, messages, tools):
    answer = warmslot.ok("/v1/messages", {"messages": messages, "tools": tools, "max_tokens": 200, "temperature": 0})
    usage = answer["usage"]
    return answer, usage["input_tokens"] + usage["cache_read_input_tokens"]


def response(warmslot, path="", **fields):
    return warmslot.ok(f"/v1/responses{path}", {"temperature": 0, "max_output_tokens": 200} | fields)


def reused(answer):
    return answer["usage"]["input_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("is_known_at_first", [True, False])
def test_a_tool_that_messages_finds_is_defined_in_the_result_and_can_be_called(warmslot, is_known_at_first):
    deferred = [tool | {"input_schema": CITY} for tool in DEFERRED]
    history = [user(f"{is_known_at_first} {cue(call('search'))}")]
    _, alone = message(warmslot, history, [SEARCH])
    first, size = message(warmslot, history, [*deferred, SEARCH] if is_known_at_first else [SEARCH])
    assert size == alone

    found = [{"type": "tool_reference", "tool_name": "sky3"}, {"type": "text", "text": cue(call("sky3"), AFTER_RESULT)}]
    answered = {"type": "tool_result", "tool_use_id": first["content"][-1]["id"], "content": found}
    history += [{"role": "assistant", "content": first["content"]}, user([answered])]
    second, _ = message(warmslot, history, [*deferred, SEARCH])
    prompt = second["warmslot"]["prompt"]
    assert (prompt.count("Secret"), prompt.count("Secret3"), "ignored" in second["warmslot"]) == (1, 1, False)
    assert second["usage"]["cache_read_input_tokens"] == size + first["usage"]["output_tokens"] - 1
    assert (second["content"][-1]["name"], second["content"][-1]["input"]) == ("sky3", {"city": "Oslo"})


@pytest.mark.parametrize("is_stored", [True, False])
def test_a_tool_that_responses_finds_is_defined_in_the_output_and_can_be_called(warmslot, is_stored):
    history = [user(f"{is_stored} {cue(call('tool_search'))}")]

    def next_turn(last, *items):
        history.extend([*last["output"], *items])
        going_on = {"previous_response_id": last["id"], "input": items} if is_stored else {"input": history}
        return response(warmslot, model="agent", tools=[CLIENTS_SEARCH], **going_on)

    first = response(warmslot, model="agent", input=history, tools=[CLIENTS_SEARCH])
    search = first["output"][-1]
    assert (search["type"], search["execution"]) == ("tool_search_call", "client")
    assert search["arguments"] == {"city": "Oslo"}

    tool = DEFERRED[3] | {"type": "function", "parameters": CITY}
    found = [{"type": "namespace", "name": "mcp__up", "description": "Above.", "tools": [tool]}]
    second = next_turn(first, {"type": "tool_search_output", "call_id": search["call_id"], "tools": found})
    assert reused(second) == first["usage"]["total_tokens"] - 1
    assert second["warmslot"]["prompt"].count("Secret3") == 1

    third = next_turn(second, user(cue(call("mcp__up__sky3"))))
    called = third["output"][-1]
    assert (called["namespace"], called["name"], json.loads(called["arguments"])) == (
        "mcp__up",
        "sky3",
        {"city": "Oslo"},
    )
    assert reused(third) >= second["usage"]["input_tokens"] - len(AFTER_RESULT)


def worked(warmslot, model, name):
    """A history of 1,000 words with a call, and what it left in its slot."""
    history = [system(f"You are {name}."), user(name + " word" * 1000 + cue(call("weather")))]
    called = warmslot.chat(history, model=model, tools=[WEATHER], max_tokens=200)["choices"][0]["message"]
    history += [called, result(cue("Snow.", AFTER_RESULT), called["tool_calls"][0]["id"])]
    last = warmslot.chat(history, model=model, tools=[WEATHER], max_tokens=200)
    return [*history, last["choices"][0]["message"]], last["usage"]["total_tokens"] - 1


def test_a_summary_request_without_tools_is_warm_and_makes_no_call(warmslot):
    history, held = worked(warmslot, "agent", "Ann")
    summary = warmslot.chat([*history, user("Sum up")], model="agent")
    assert summary["timings"]["cache_n"] == held
    assert summary["timings"]["prompt_n"] < 120
    assert summary["warmslot"]["repaired"]["tools_kept"] == ["tools"]

    tempted = warmslot.chat([*history, user(cue(call("weather")))], model="agent", max_tokens=200)
    assert not tempted["choices"][0]["message"].get("tool_calls")


def test_a_summary_request_under_another_system_prompt_is_warm(warmslot):
    history, held = worked(warmslot, "agent", "Bob")
    summary = warmslot.chat([system("You sum chats up."), *history[1:], user("Go")], model="agent")
    assert summary["timings"]["cache_n"] == held
    assert "You sum chats up.\n\nGo" in summary["warmslot"]["prompt"]


def test_a_summary_request_without_tools_keeps_the_definition_of_a_tool_that_messages_found(warmslot):
    def ask(**fields):
        answer = warmslot.ok("/v1/messages", {"model": "agent", "messages": history, "max_tokens": 200} | fields)
        history.append({"role": "assistant", "content": answer["content"]})
        return answer

    tools = [SEARCH, *(tool | {"input_schema": CITY} for tool in DEFERRED)]
    history = [user(f"Dee {cue(call('search'))}")]
    search = ask(tools=tools, temperature=0)["content"][-1]
    found = [{"type": "tool_reference", "tool_name": "sky3"}, {"type": "text", "text": cue("Found.", AFTER_RESULT)}]
    history.append(user([{"type": "tool_result", "tool_use_id": search["id"], "content": found}]))
    usage = ask(tools=tools, temperature=0)["usage"]
    history.append(user("Sum up"))
    held = usage["input_tokens"] + usage["cache_read_input_tokens"] + usage["output_tokens"] - 1
    assert ask(max_tokens=1)["usage"]["cache_read_input_tokens"] == held


def test_without_the_setting_the_miss_names_it(warmslot):
    history, _ = worked(warmslot, "plain", "Cy")
    summary = warmslot.chat([*history, user("Sum up")], model="plain")
    assert "summaries: {keep_prefix: true}" in warmslot.record(summary)["miss"]["remedy"]


@pytest.mark.parametrize("way", ["route", "trigger"])
def test_a_compaction_is_warm_and_its_item_stands_for_the_history(warmslot, way):
    tools = [{"type": "function", **WEATHER["function"]}]
    history = [user(way + LONG + cue("It snows in Oslo."))]
    first = response(warmslot, model="agent", input=history, tools=tools)
    ending = f"<|im_end|>\n<|im_start|>user\n{compaction.QUESTION}{AFTER_QUESTION}"
    history += [*first["output"], user(cue("Snow was reported.", ending))]
    fields = {"model": "agent", "tools": tools}
    if way == "route":
        compacted = response(warmslot, "/compact", input=history, **fields)
    else:
        compacted = response(warmslot, input=[*history, {"type": "compaction_trigger"}], **fields)
    assert [item["type"] for item in compacted["output"]] == ["message"] * 2 * (way == "route") + ["compaction"]
    assert reused(compacted) == first["usage"]["total_tokens"] - 1

    after = response(warmslot, model="agent", input=[compacted["output"][-1], user(cue("Yes."))])
    assert "Snow was reported." in after["warmslot"]["prompt"]
