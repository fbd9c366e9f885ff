"""Prompts extend what their slot holds, whatever the client and the template do, on a real server."""

import json

import pytest

from benchmarks.support.forcing import saying, scripted, scripted_file, talk, witness
from benchmarks.support.serving import Bare, Warmslot
from benchmarks.support.templates import assistant, call, result, system, user
from tests.support.stage import LONG
from warmslot.cli.template_check import scripted_model
from warmslot.cli.template_check.scenarios import TOOLS
from warmslot.llamacpp import wrapper
from warmslot.prompts.renderer import MANY_MESSAGES

NO_PAUSE = {"prefill": False}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
OTHER_KEY = {"Authorization": "Bearer other"}
REASONED = f"<think>A secret thought.</think>{LONG}"
COMPACT_CALL = '<call>{"name": "forecast", "arguments": {"days":3,"city":"Zürich"}}</call>'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("prefixes")


@pytest.fixture(scope="module")
def proxy(folder):
    volatile = {"learn": True, "clocks": True, "tags": ["notes", "reminder"]}
    models = {
        "steady": scripted(folder, "steady", canonicalize=NO_PAUSE, volatile_text=volatile),
        "forgetful": scripted(folder, "forgetful", canonicalize=NO_PAUSE),
        "keeping": scripted(folder, "forgetful", 768, canonicalize=NO_PAUSE | {"keep_reasoning": True}),
        "off": scripted(folder, "forgetful", canonicalize=False),
        "strict": scripted(folder, "strict", canonicalize=NO_PAUSE, volatile_text={"learn": True}),
    }
    with Warmslot(folder, models=models, plugins=witness(folder), api_keys=["one", "other"], key="one") as server:
        yield server


@pytest.fixture(scope="module")
def bare(folder):
    with Bare(
        folder, scripted_file(folder, "forgetful"), "--parallel", 1, "--ctx-size", 4096, *scripted_model.ARGS
    ) as server:
        yield server


@pytest.fixture
def question(request):
    """No two tests share a conversation."""
    return user(f"{request.node.name}?")


def cued(reply, opening=""):
    return user(scripted_model.cue(reply, f"<|end|>\n<|assistant|>\n{opening}"))


def test_a_trimmed_reply_and_an_empty_think_block_stay_as_the_slot_holds_them(proxy, question):
    first = talk(proxy, "forgetful", [question], "Ready. \n\n", **NO_THINKING)
    second = talk(proxy, "forgetful", [question, assistant("Ready."), user("Go.")], **NO_THINKING)
    assert second.prompt.startswith(first.prompt + "Ready. \n\n<|end|>\n<|user|>\nGo.")
    assert second.reused == first.held
    assert second.answer["usage"]["prompt_tokens"] == 1 + len(second.prompt)


def test_with_canonicalize_off_the_model_gets_the_templates_own_bytes(proxy, bare, question):
    first = talk(proxy, "off", [question], "Ready. \n\n", **NO_THINKING)
    messages = [question, first.message, user("Go.")]
    second = talk(proxy, "off", messages, **NO_THINKING)
    assert second.prompt == bare.ok("/apply-template", {"messages": messages} | NO_THINKING)["prompt"]
    assert second.answer["usage"]["prompt_tokens"] == 1 + len(second.prompt)
    assert second.reused < first.held


@pytest.mark.parametrize("sent_back", [{}, {"reasoning_content": ""}, {"reasoning": "A secret thought."}])
def test_dropped_or_renamed_reasoning_is_put_back(proxy, question, sent_back):
    first = talk(proxy, "steady", [question], REASONED)
    assert first.message["reasoning_content"] == "A secret thought."
    assert talk(proxy, "steady", [question, assistant(LONG, **sent_back), user("Why?")]).reused == first.held


def test_a_short_reply_proves_nothing_so_its_reasoning_stays_out(proxy, question):
    talk(proxy, "steady", [question], "<think>A secret thought.</think>Hello.")
    assert "secret" not in talk(proxy, "steady", [question, assistant("Hello."), user("Why?")]).prompt


def test_reasoning_that_the_template_drops_stays_only_with_keep_reasoning(proxy, question):
    later = [question, assistant(LONG), user("Why?")]
    talk(proxy, "forgetful", [question], REASONED)
    assert "secret" not in talk(proxy, "forgetful", later).prompt
    first = talk(proxy, "keeping", [question], REASONED)
    assert talk(proxy, "keeping", later).reused == first.held


@pytest.mark.parametrize(("model", "context"), [("keeping", 768), ("steady", 4096)])
def test_reasoning_that_would_not_fit_is_left_out(proxy, question, model, context):
    talk(proxy, model, [question], f"<think>{'Secret. ' * 25}</think>{LONG}")
    assert "Secret" in talk(proxy, model, [question, assistant(LONG), user("Why?")]).prompt
    long = "y" * (context - 250 - len(LONG))
    crowded = talk(proxy, model, [question, assistant(LONG), user(long)])
    assert "Secret" not in crowded.prompt
    assert f"{LONG}<|end|>\n<|user|>\n{long}" in crowded.prompt


def test_a_call_comes_back_as_it_was_generated(proxy):
    asked = cued(COMPACT_CALL)
    first = talk(proxy, "steady", [asked], None, tools=TOOLS)
    respelled = assistant(None, tool_calls=[call('{"city": "Z\\u00fcrich", "days": 3.0}', "new", "forecast")])
    history = [asked, respelled, result('{"rain": 0, "wind": 2}', "new")]
    shuffled = json.loads(json.dumps(TOOLS, sort_keys=True))
    second = talk(proxy, "steady", history, None, tools=shuffled)
    assert second.reused == first.held

    respelled["tool_calls"][0]["id"] = "newer"
    history = [asked, respelled, result('{"rain": 0, "wind": 2}', "newer"), second.message, user("Thanks.")]
    assert talk(proxy, "steady", history, None, tools=TOOLS).reused == second.held


SCHEMA = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"], "additionalProperties": False}
PARSED = {
    "reasoning": ([cued("<think>\nHm.\n</think>\n\nYes.")], {}, "Hm."),
    "call": ([cued(f"<think>\nHm.\n</think>\n\n{COMPACT_CALL}")], {"tools": TOOLS}, "forecast"),
    "required call": ([cued(COMPACT_CALL)], {"tools": TOOLS, "tool_choice": "required"}, "forecast"),
    "prefill": ([user("Count."), assistant("One, ")], saying("two."), "two."),
    "grammar": ([user("Well?")], saying("Forced."), "Forced."),
    "schema": (
        [cued('{"n": 1}')],
        {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}},
        ": 7",
    ),
}


@pytest.mark.parametrize("case", PARSED)
def test_exact_text_is_parsed_as_on_the_unwrapped_server(proxy, bare, question, case):
    last, fields, sign = PARSED[case]
    tools = {"tools": fields["tools"]} if "tools" in fields else {}
    opening = [system(question["content"]), cued("Ready. \n\n")]
    first = talk(proxy, "forgetful", opening, None, **tools)
    messages = [*opening, assistant("Ready."), *last]
    ours, theirs = (talk(server, "forgetful", messages, None, **fields) for server in (proxy, bare))

    assert ours.reused == first.held
    assert ours.answer["usage"]["prompt_tokens"] == theirs.answer["usage"]["prompt_tokens"] + len(" \n\n")
    for one in (*ours.message.get("tool_calls", ()), *theirs.message.get("tool_calls", ())):
        del one["id"]
    assert ours.message == theirs.message
    assert sign in str(ours.message)


@pytest.mark.parametrize("case", PARSED)
def test_a_long_chat_is_answered_as_on_the_unwrapped_server(proxy, bare, question, case):
    last, fields, sign = PARSED[case]
    messages = [question, *[assistant("Ready."), user("Go.")] * MANY_MESSAGES, assistant("Ready."), *last]
    ours, theirs = (talk(server, "forgetful", messages, None, **fields) for server in (proxy, bare))

    assert ours.answer["usage"]["prompt_tokens"] == theirs.answer["usage"]["prompt_tokens"]
    for one in (*ours.message.get("tool_calls", ()), *theirs.message.get("tool_calls", ())):
        del one["id"]
    assert ours.message == theirs.message
    assert sign in str(ours.message)


def test_a_prefilled_reply_is_recognised_whole(proxy, question):
    first = talk(proxy, "forgetful", [question, assistant("One,")], " two. \n")
    assert talk(proxy, "forgetful", [question, assistant("One, two."), user("More.")]).reused == first.held


@pytest.mark.parametrize("variable", [wrapper.HISTORY, wrapper.OPENING])
def test_clients_cannot_set_the_wrappers_variables(proxy, variable):
    body = {"model": "steady", "messages": [user("Hi")], "chat_template_kwargs": {variable: "Mine."}}
    status, answer = proxy.call("/v1/chat/completions", body)
    assert (status, answer["error"]["param"]) == (400, f"chat_template_kwargs.{variable}")


def test_regenerating_branching_and_editing(proxy, question):
    def prompt_after(*history):
        return talk(proxy, "steady", [*history, user("Go on.")]).prompt

    north, south = f"Go north. {LONG}", f"Go south. {LONG}"
    first = talk(proxy, "steady", [question], f"<think>Idea one.</think>{north}")
    again = talk(proxy, "steady", [question], f"<think>Idea two.</think>{south}")
    assert again.prompt == first.prompt
    assert prompt_after(question, assistant(north)).startswith(f"{first.prompt}<think>Idea one.")
    assert prompt_after(question, assistant(south)).startswith(f"{first.prompt}<think>Idea two.")
    assert prompt_after(question, assistant("Go west.")).startswith(f"{first.prompt}Go west.")
    edited = prompt_after(user("Another question?"), assistant(north))
    assert edited.startswith("<|user|>\nAnother question?<|end|>\n<|assistant|>\nGo north.")


def test_two_users_with_one_opening_never_see_each_others_notes(proxy, question):
    def opening(name):
        return [system(f"Help. <notes>{name} owns a kayak.</notes>"), question]

    for name in ("Ada", "Bob"):
        assert name in talk(proxy, "steady", opening(name), f"<think>It is {name}.</think>Hello.").prompt
    for name, other in (("Ada", "Bob"), ("Bob", "Ada")):
        prompt = talk(proxy, "steady", [*opening(name), assistant("Hello."), user("Who am I?")]).prompt
        assert f"{name} owns" in prompt
        assert other not in prompt


def test_a_prefilled_turn_is_not_taken_for_anothers(proxy, question):
    ada, bob = ([system(f"<notes>{name}</notes>"), question] for name in ("Ada", "Bob"))
    talk(proxy, "steady", ada, "Hello.")
    talk(proxy, "steady", [*bob, assistant("Hel")], "lo.")
    assert "Ada" not in talk(proxy, "steady", [*bob, assistant("Hello."), user("Who am I?")]).prompt


def test_nothing_is_remembered_across_keys(proxy, question):
    talk(proxy, "steady", [question], REASONED)
    later = [question, assistant(LONG), user("Why?")]
    stranger = talk(proxy, "steady", later, headers=OTHER_KEY)
    assert ("secret" in stranger.prompt, stranger.reused) == (False, 0)
    assert "secret" in talk(proxy, "steady", later).prompt


REFUSED = {
    "late system": [system("Aa"), user("Bb"), system("Cc")],
    "developer": [
        {"role": "developer", "content": "Aa"},
        system("Bb"),
        user("Cc"),
        {"role": "developer", "content": "Dd"},
    ],
    "two users": [user("Aa"), user("Bb")],
    "greeting": [system("Aa"), assistant("Bb"), user("Cc")],
    "cut call": [user("Aa"), assistant("Bb", tool_calls=[call('{"path": "no')]), user("Cc")],
    "user after result": [user("Aa"), assistant("Bb", tool_calls=[call("{}")]), result("Cc"), user("Dd")],
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_history_that_the_template_refuses_is_repaired_in_place_and_stays_warm(proxy, case):
    history = REFUSED[case]
    first = talk(proxy, "strict", history)
    places = [first.prompt.index(message["content"]) for message in history]
    assert places == sorted(places)
    second = talk(proxy, "strict", [*history, first.message, user("Yy"), system("Zz")])
    assert second.reused == first.held
    assert second.prompt.index("Yy") < second.prompt.index("Zz")


def test_a_billing_line_costs_nothing(proxy, question):
    lines = [
        "",
        *(f"x-anthropic-billing-header: cc_version=2.1.{n}; cc_prompt_id={n};\n" for n in ("358.0a", "358.7b")),
    ]
    plain, *billed = (talk(proxy, "forgetful", [system(f"{line}Be brief."), question]) for line in lines)
    assert [said.prompt for said in billed] == [plain.prompt] * 2


def test_a_clock_and_a_moving_reminder_stay_warm_and_never_stale(proxy):
    history, last = [], None
    for time in ("2031-04-02 23:59:50", "2031-04-03 00:00:20", "2031-04-03 00:07:00"):
        said = talk(proxy, "steady", [system(f"Clock: {time}."), *history, user("Tidy.<reminder>Be brief.</reminder>")])
        assert time in said.prompt.rpartition("OK<|end|>")[2]
        assert said.prompt.count("2031") == 1
        assert last is None or said.reused == 1 + last.prompt.index("\n\n[Now: ")
        history, last = [*history, user("Tidy."), said.message], said


def test_a_session_in_a_third_folder_reuses_the_system_prompt_and_the_tools(proxy):
    for folder in ("apple", "birch", "cedar"):
        rules = "Read each change twice before you make it, and say what you did.\n" * 4
        said = talk(proxy, "steady", [system(f"{rules}You are in /{folder}.\n{rules}"), cued("OK")], None, tools=TOOLS)
    assert said.reused > said.prompt.index("<|user|>") > said.prompt.index("forecast")
    assert ["apple" in said.prompt, "birch" in said.prompt, "cedar" in said.prompt] == [False, False, True]


def test_an_authors_note_stays_warm_on_a_template_that_refuses_it(proxy, question):
    history, last = [], None
    for number in range(5):
        chat = [*history, user(f"Then {number}.")]
        said = talk(proxy, "strict", [system(question["content"]), *chat[:-2], system("Be merry."), *chat[-2:]])
        assert last is None or said.reused == last.held
        history, last = [*chat, said.message], said


def test_replies_are_remembered_across_a_restart(tmp_path, question):
    settings = {"models": {"chat": scripted(tmp_path, "steady")}, "plugins": witness(tmp_path)}
    with Warmslot(tmp_path, **settings) as server:
        first = talk(server, "chat", [question], REASONED)
    with Warmslot(tmp_path, **settings) as server:
        second = talk(server, "chat", [question, assistant(LONG), user("Why?")])
    assert second.prompt.startswith(first.prompt + REASONED)
