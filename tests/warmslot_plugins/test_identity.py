"""Several people on one key, who open alike and are greeted alike. No prompt may hold a word of another's."""

import json
import random
import re
from pathlib import Path

import pytest

from benchmarks.support.templates import assistant, call, result, system, user
from tests.support.stage import LONG, Stage
from warmslot_plugins.canonicalize import Canonicalize
from warmslot_plugins.overflow import Overflow
from warmslot_plugins.volatile_text import VolatileText

NAMES = ("Ann", "Bob", "Cyd")
RULES = "".join(f"Rule {number} is to read each change twice before it is made.\n" for number in range(6))
VOLATILE = {"learn": True, "clocks": True, "patterns": [r"(?<=Account: )\w+"], "tags": ["notes"]}
PLACES = ("notes", "account", "date", "line", "reminder", "moved", "tools", "variable", "user", "result", "thought")
PRIVATE = re.compile(r"(?:Ann|Bob|Cyd)\d+|19\d\d-01-\d\d")


class Person:
    """All people are the same but for a private word, which each keeps in the same few places."""

    def __init__(self, name, places, client):
        self.name, self.places, self.client = name, places, client
        self.history, self.words, self.version = [], set(), 1

    def word(self, place):
        word = (
            f"19{NAMES.index(self.name):02}-01-{self.version:02}" if place == "date" else f"{self.name}{self.version}"
        )
        self.words.add(word)
        return word if place in self.places else "none"

    def request(self):
        word, last = self.word, self.history[-1] if self.history else {}
        calls = last.get("tool_calls")
        new = result(json.dumps({"owner": word("result")}), calls[0]["id"]) if calls else user("Hi")
        self.history.append(new)
        chat = [*self.history[:-1], new | {"content": f"{new['content']}<notes>{word('reminder')}</notes>"}]
        if "moved" in self.places and not calls:
            chat.insert(-1, system(f"Remember {word('moved')}."))
        values = f"<notes>{word('notes')}</notes>\nAccount: {word('account')}\nDate: {word('date')}\n{word('line')}\n"
        tool = {"type": "function", "function": {"name": "save", "description": word("tools")}}
        return {
            "messages": [system(RULES + values + RULES), *chat],
            "tools": [tool],
            "chat_template_kwargs": {"owner": word("variable")},
            "user": word("user"),
        }

    def reply(self, kind, draw):
        """The reasoning quotes the word. If nothing that was sent holds it, no two get the same long answer."""
        thought = f"This is {self.name}{self.version}."
        if kind == "call":
            reply = assistant("", tool_calls=[call("{}", draw.randbytes(16).hex())], reasoning_content=thought)
            raw = '<call>{"name": "save", "arguments": {}}</call>'
        else:
            own = self.name.lower() * (self.places <= {"thought", "result", "moved"})
            reply = assistant(raw := "Hello." if kind == "greeting" else LONG + own, reasoning_content=thought)
        kept = json.loads(json.dumps(reply))
        if self.client != "keeps reasoning":
            del kept["reasoning_content"]
        if self.client == "makes ids" and kind == "call":
            kept["tool_calls"][0]["id"] = f"{self.word('thought')}_{len(self.history)}"
        self.history.append(kept)
        return reply, f"<think>{thought}</think>{raw}"


def forget(stage, draw):
    for plugin in stage.plugins.values():
        if draw.random() < 0.5:
            plugin.storage.database.clear()


def play(seed):
    """Returns how many prompts got back reasoning that their client had dropped."""
    draw = random.Random(seed)
    volatile = {name: value for bit, (name, value) in enumerate(VOLATILE.items()) if seed >> bit & 1}
    then = [(Canonicalize, {"keep_reasoning": draw.random() < 0.5}), (Overflow, {"policy": "trim"})]
    models = [Stage(draw.choice(["steady", "forgetful"]), VolatileText, then, **volatile) for _ in range(2)]
    models[0].model.context = draw.choice([2200, 10**6])
    places = {"thought"} if draw.random() < 0.2 else set(draw.sample(PLACES, draw.randint(1, 2)))
    client = draw.choice(["keeps reasoning", "drops reasoning", "drops reasoning", "makes ids"])
    people, restored = [Person(name, places, client) for name in NAMES], 0
    for kind in draw.choices(["greeting", "long", "call"], k=4):
        for person in draw.sample(people, len(people)):
            person.version += draw.random() < 0.2
            body, stage = person.request(), models[draw.random() < 0.2]
            reply, raw = person.reply(kind, draw)
            prompt = stage.prompt(reply=reply if draw.random() < 0.7 else None, raw=raw, **body)
            assert set(PRIVATE.findall(prompt)) <= person.words, f"seed {seed}"
            restored += client != "keeps reasoning" and "This is" in prompt
            if draw.random() < 0.1:
                forget(stage, draw)
    return restored


def test_no_prompt_holds_a_private_word_of_another():
    assert sum(map(play, range(48))) > 10


@pytest.mark.parametrize(("sent", "edited"), [('{"python": 3.10}', '{"python": 3.1}'), ("[1,2]", "[1, 2]")])
def test_an_edited_tool_result_reaches_the_model(sent, edited):
    stage, asked = Stage("steady", Canonicalize), [user("Hi"), assistant("", tool_calls=[call("{}")])]
    stage.prompt([*asked, result(sent)], assistant(LONG))
    assert edited in stage.prompt([*asked, result(edited), assistant(LONG), user("Go on.")])


def test_what_version_1_stored_keeps_forms_but_proves_nothing():
    """The file has what the first release stored for Ann's three conversations, by plugin."""
    stage = Stage("steady", VolatileText, [(Canonicalize, {})], tags=["notes"])
    for name, values in json.loads(Path(__file__).with_name("stored_v1.json").read_text()).items():
        for key, value in values.items():
            stage.plugins[name].storage.database.write(("chat", "plugin", ""), key, 1, json.dumps(value).encode())
    hello, more = assistant("Hello."), user("More.")
    assert "Hello. <|end|>" in stage.prompt([user("Hi"), hello, more], hello)
    assert "Ann" not in stage.prompt([user("Who?"), assistant(LONG), more], hello)
    assert "Ann" not in stage.prompt([system("<notes>Bob</notes>"), user("Hi"), hello, more], hello)
