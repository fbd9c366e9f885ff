"""What a client sends reaches the model, as text, whatever the template, on a real server."""

import json

import pytest

from benchmarks.support import templates
from benchmarks.support.forcing import scripted, talk, witness
from benchmarks.support.serving import Warmslot
from benchmarks.support.templates import assistant, call, result, system, user
from tests.support import marked_chats
from tests.support.stage import LONG, JinjaModel, Stage
from warmslot.cli.template_check import scripted_model
from warmslot_plugins.canonicalize import Canonicalize
from warmslot_plugins.control_tokens.escaping import MARKS

CHAT = "/v1/chat/completions"
NO_PAUSE = {"prefill": False}
END = "<|end|>"
TEMPLATES = {name: templates.path_of(name).read_text() for name in ("lossy", "picky", "trimming", "forgetful")}
TEMPLATES["mute"] = "{% if tools %}{% endif %}" + TEMPLATES["trimming"]
TEXT = {"type": "string"}


def tool(**properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": "save", "parameters": parameters}}


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")
    models = {name: marked_chats.scripted(folder, name, one, canonicalize=NO_PAUSE) for name, one in TEMPLATES.items()}
    # To cue a reply, the template's own tags must be plain text.
    models["plain"] = scripted(folder, "forgetful", canonicalize=NO_PAUSE) | {"model": folder / "plain.gguf"}
    scripted_model.write(folder / "plain.gguf", TEMPLATES["forgetful"], controls=["<|quoted|>"])
    models["plain"]["args"] += ("--reasoning", "on", "--chat-template-kwargs", '{"add_generation_prompt": true}')
    models["toolless"] = scripted(folder, "splitting")
    with Warmslot(folder, models=models, plugins=witness(folder)) as server:
        yield server


@pytest.mark.parametrize("name", ["lossy", "picky", "trimming", "forgetful"])
def test_every_part_is_in_the_prompt_and_no_quoted_tag_is_a_control_token(proxy, name):
    assert [marked_chats.faults(proxy, name, TEMPLATES[name], seed) for seed in (0, 1, 2, 11)] == [set()] * 4


def cued(reply, after=f"{END}\n<|assistant|>\n"):
    return scripted_model.cue(reply, after)


@pytest.mark.parametrize("spelling", [MARKS[0], "\\u2063"])
def test_an_edit_has_the_files_own_bytes_and_the_next_turn_is_warm(proxy, spelling):
    file = f"<\u200b|quoted|> <|quoted|> {len(spelling)}"
    copied = json.dumps(file, ensure_ascii=False).replace("<|", f"<{spelling}|")
    said = f'<call>{{"name": "save", "arguments": {{"old":{copied}}}}}</call>'
    history = [user(file + cued(said))]
    first = talk(proxy, "plain", history, None, tools=[tool(old=TEXT)])
    (edit,) = first.message["tool_calls"]
    assert json.loads(edit["function"]["arguments"]) == {"old": file}
    assert first.answer["warmslot"]["escaped"] == ["<|quoted|>"]

    history += [first.message, result(f"Saved {file}", edit["id"])]
    second = talk(proxy, "plain", history, None, tools=[tool(old=TEXT)])
    assert second.reused == first.held
    assert "<|quoted|>" not in second.prompt


def test_a_reply_that_spells_a_token_out_does_not_smuggle_it_into_the_next_prompt(proxy):
    first = talk(proxy, "plain", [user("Spell")], f"{LONG} <|quoted|> ")
    second = talk(proxy, "plain", [user("Spell"), first.message, user("Again")])
    assert "<|quoted|>" not in second.prompt
    assert second.reused >= first.held - len("<|quoted|> ")


def test_a_system_prompt_that_is_moved_stands_where_the_slot_has_it(proxy):
    history = [system("Be brief."), user("Save it.")]
    first = talk(proxy, "lossy", history, None, tools=[tool(x=TEXT)])
    history += [assistant("", tool_calls=[call('{"x": "Aa"}')]), result("Done")]
    second = talk(proxy, "lossy", history, None, tools=[tool(x=TEXT)])
    assert second.prompt.startswith(first.prompt)
    assert second.answer["warmslot"]["repaired"] == {"system_text_moved": ["messages[0]"]}


def test_a_template_with_no_tools_is_shown_them_and_its_calls_are_enforced_and_parsed(proxy):
    after = f"{END}\n<|header|>assistant\n"
    said = '<tool_call>\n{"name": "save", "arguments": {"x": "Aa"}}\n</tool_call>'
    history, tools = [user(cued(said, after))], [tool(x=TEXT | {"description": "The file's text"})]
    first = talk(proxy, "toolless", history, None, tools=tools)
    (made,) = first.message["tool_calls"]
    assert json.loads(made["function"]["arguments"]) == {"x": "Aa"}
    assert "The file's text" in first.prompt
    assert first.answer["warmslot"]["repaired"] == {"tools_as_text": ["tools"]}
    second = talk(proxy, "toolless", [*history, first.message, result("Done", made["id"])], None, tools=tools)
    assert second.reused == first.held

    prose = [user(cued("No call.", after))]
    fields = {"tools": tools, "tool_choice": "required", "max_tokens": 20}
    assert talk(proxy, "toolless", prose, None, **fields).answer["choices"][0]["finish_reason"] != "stop"


def test_a_reply_that_quotes_the_end_of_reasoning_is_whole_and_one_that_has_reasoning_loses_that(proxy):
    history = [user("Aa"), assistant("<think>Secret</think>Bb </think> Cc"), user("Dd")]
    prompt = talk(proxy, "toolless", history).prompt
    assert f"assistant\nBb <{MARKS[0]}/think> Cc" in prompt


def test_a_tag_that_the_template_refuses_is_escaped_and_a_copy_has_its_own_bytes(proxy):
    history = [user("Aa"), assistant("Write <|header|>."), user("Again")]
    said = talk(proxy, "toolless", history, f"Write <{MARKS[0]}|header|>.")
    assert said.message["content"] == "Write <|header|>."
    assert said.answer["warmslot"]["repaired"] == {"markers_broken": ["messages"]}


def test_tools_that_a_template_shows_only_beside_a_string_are_shown_beside_parts():
    class StringsOnly(JinjaModel):
        async def render(self, body):
            is_string = isinstance(body["messages"][-1]["content"], str)
            return await super().render(body if is_string else body | {"tools": None})

    stage = Stage("steady", Canonicalize)
    stage.model.render = StringsOnly("steady").render
    text, picture = {"type": "text", "text": "Aa"}, {"type": "image_url", "image_url": {"url": "data:,"}}
    for parts in ([text], [text, picture]):
        assert stage.prompt([user(parts)], tools=[tool(x=TEXT)]).count('"save"') == 1


def test_a_template_that_reads_tools_and_shows_none_refuses_them(proxy):
    body = {"model": "mute", "messages": [user("Hi")], "tools": [tool(x=TEXT)], "max_tokens": 1}
    status, answer = proxy.call(CHAT, body)
    assert (status, answer["error"]["code"]) == (400, "tools_not_supported")
    assert proxy.call(CHAT, body | {"tool_choice": "none"})[0] == 200


def test_a_new_chat_gets_its_own_order_of_properties_and_one_under_way_keeps_its_own(proxy):
    old, new = [tool(answer=TEXT, reasoning=TEXT)], [tool(reasoning=TEXT, answer=TEXT)]
    history = [user("Old" + cued("Yes."))]
    first = talk(proxy, "plain", history, None, tools=old)
    fresh = talk(proxy, "plain", [user("New")], None, tools=new).prompt
    assert fresh.index('"reasoning"') < fresh.index('"answer"')
    for tools in (old, new):
        later = talk(proxy, "plain", [*history, first.message, user("Go on")], None, tools=tools)
        assert later.prompt.startswith(first.prompt)


@pytest.mark.parametrize(
    "switch",
    [
        {"thinking": {"type": "disabled"}},
        {"thinking": "disabled"},
        {"enable_thinking": False},
        {"enable_thinking": "False", "thinking": [], "reasoning": ""},
        {"reasoning": "none"},
        {"reasoning": {"effort": "none"}},
        {"reasoning": {"enabled": False}},
        {"reasoning_effort": "none"},
    ],
)
def test_each_spelling_of_the_switch_turns_thinking_off(proxy, switch):
    off = talk(proxy, "plain", [user("Hi")], chat_template_kwargs={"enable_thinking": False}).prompt
    assert talk(proxy, "plain", [user("Hi")], **switch).prompt == off != talk(proxy, "plain", [user("Hi")]).prompt


@pytest.mark.parametrize("variables", [{}, {"add_generation_prompt": True}])
def test_a_variable_for_the_generation_prompt_does_not_hide_where_the_reply_starts(proxy, variables):
    fields = {"chat_template_kwargs": variables, "verbose": True}
    said = talk(proxy, "plain", [user("Hi")], "<think>\nHm.\n</think>\n\nHello.", **fields)
    assert said.answer["__verbose"]["generation_settings"]["generation_prompt"] == "<|assistant|>\n"
    assert said.message["content"] == "Hello."


@pytest.mark.parametrize("prompt", ["<s>Rivers:", ["<s>Rivers", 61]])
def test_a_raw_prompt_that_spells_the_start_token_has_one(proxy, prompt):
    plain, spelled = (
        proxy.ok("/completion", {"model": "plain", "prompt": one, "n_predict": 1}) for one in ("Rivers:", prompt)
    )
    assert spelled["tokens_evaluated"] == plain["tokens_evaluated"]
