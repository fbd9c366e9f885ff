"""Random conversations, taken through the plugin on each kind of template."""

import json
from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.support.templates import assistant, call, result, system, user
from tests.support.stage import LONG, Stage
from warmslot_plugins.canonicalize import Canonicalize

SPACE = st.sampled_from(["", " ", "\n\n"])
WORDS = st.sampled_from(["yes", "no way", "é", "}", "a\n\nb"])
# What is most likely to be mistaken for the end of a reply.
MARKUP = st.sampled_from(["<|end|>\n<|user|>\n", "<|end|>\n<|tool|>\n", "<|end|>", "</think>", "}</call>"])
TEMPLATES = st.sampled_from(["steady", "forgetful", "strict"])


@dataclass
class Round:
    reply: dict
    raw: str
    answer: dict


@st.composite
def conversations(draw, words=WORDS):
    rounds = []
    for number in range(draw(st.integers(1, 4))):
        thought = draw(st.just("") | words)
        raw = f"<think>{thought}</think>" if thought else ""
        reasoning = {"reasoning_content": thought} if thought else {}
        text = f"{draw(st.just('') | words)} Message{number} {draw(words)}"
        if draw(st.booleans()):
            arguments = json.dumps({"z": draw(words), "a": number}, separators=(",", ":"), ensure_ascii=False)
            reply = assistant("", tool_calls=[call(arguments, f"id{number}")], **reasoning)
            raw += f'<call>{{"name": "save", "arguments": {arguments}}}</call>'
            rounds.append(Round(reply, raw, result(text, f"id{number}")))
        else:
            content = draw(SPACE) + draw(words) + draw(st.just("") | words) + draw(SPACE)
            rounds.append(Round(assistant(content, **reasoning), raw + content, user(text)))
    return rounds


def play(stage, rounds):
    """The whole history, and what the slot held after the last reply."""
    history = [system("Help."), user("Start.")]
    stage.prompt(history, assistant(LONG))  # From here on, the conversation is known to be this one.
    history += [assistant(LONG), user("Go on.")]
    for one in rounds:
        held = stage.prompt(history, one.reply, one.raw) + one.raw
        history += [one.reply, one.answer]
    return history, held


def respelled(draw, message):
    """The message as some client sends it back."""
    message = json.loads(json.dumps(message).replace('": "id', '": "new'))
    if message["role"] == "assistant":
        thought = message.pop("reasoning_content", "")
        message |= draw(st.sampled_from([{}, {"reasoning": thought}, {"reasoning_content": f"{thought}\n"}]))
        message["content"] = draw(st.sampled_from([message["content"], message["content"].strip() or None]))
    for function in (one["function"] for one in message.get("tool_calls", ())):
        function["arguments"] = json.dumps(json.loads(function["arguments"]), sort_keys=draw(st.booleans()))
    if message["content"] and draw(st.booleans()):
        message["content"] = [{"type": "text", "text": message["content"]}]
    return message


@settings(max_examples=60)
@given(TEMPLATES, st.booleans(), conversations(), st.data())
def test_equivalent_histories_give_one_prompt(template, keep, rounds, data):
    stage = Stage(template, Canonicalize, keep_reasoning=keep)
    history, held = play(stage, rounds)
    prompt = stage.prompt(history)
    assert stage.prompt([respelled(data.draw, message) for message in history]) == prompt
    assert prompt.startswith(held) or not keep


@settings(max_examples=60)
@given(TEMPLATES, st.booleans(), conversations(), st.data())
def test_an_edit_of_one_word_always_reaches_the_model(template, keep, rounds, data):
    stage = Stage(template, Canonicalize, keep_reasoning=keep)
    history, _ = play(stage, rounds)
    edited = history[data.draw(st.integers(0, len(history) - 1))]
    if "tool_calls" in edited:
        edited["tool_calls"][0]["function"]["arguments"] = '{"z": "EDIT", "a": 0}'
    else:
        edited["content"] += " EDIT"
    assert "EDIT" in stage.prompt(history)


@settings(max_examples=150)
@given(TEMPLATES, st.booleans(), conversations(WORDS | MARKUP))
def test_the_splice_never_loses_or_repeats_a_message(template, keep, rounds):
    stage = Stage(template, Canonicalize, keep_reasoning=keep)
    history, _ = play(stage, rounds)
    prompt = stage.prompt(history)
    place = 0
    for message in history:
        shown = "<call>" if "tool_calls" in message else message["content"].strip()
        place = prompt.index(shown, place) + len(shown)
    assert prompt.count("Message") == len(rounds)
    assert prompt.count("<call>") == sum("tool_calls" in one.reply for one in rounds)
