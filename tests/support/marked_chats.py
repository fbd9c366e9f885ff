"""Seeded chats with a marked word in every part, and a check of what a real server's prompt makes of them."""

import itertools
import json
import random
import re

from benchmarks.support.templates import assistant, call, result, system, user
from warmslot.cli.template_check import scripted_model

BIG_NUMBER, FINE_NUMBER = "9223372036854775809", "0.0000001234"
ENDINGS = ("question", "result", "prefill")
_TAG = re.compile(r"<[|｜][^<>\s{}'\"]+[|｜]?>|</?[a-z_:]{4,30}>|\[/?[A-Z_]{4,30}\]")  # noqa: RUF001


def tags_of(template):
    return sorted({*_TAG.findall(template), "</s>", "<|in no template|>"})


def scripted(folder, name, template, *, has_tokens=True, **plugins):
    """A model's configuration. Every tag of its template is a control token, or else none is a token at all."""
    path = scripted_model.write(folder / f"{name}.gguf", template, controls=tags_of(template) if has_tokens else ())
    return {"model": path, "slots": 1, "context": 16384, "args": scripted_model.ARGS, "plugins": plugins}


class MarkedChat:
    """Two with the same seed differ only in whether tags stand beside the words."""

    def __init__(self, seed, tags=("",)):
        self.words = {}
        self._random = random.Random(seed)
        self._tags = itertools.islice(itertools.cycle(tags), 7 * seed, None)
        self._numbers = itertools.count()
        self.body = self._body(ENDINGS[seed % 3], has_tools=seed % 4 != 3)

    def _text(self, part, *, is_required=True):
        word = f"W{next(self._numbers)}w"
        if is_required:
            self.words[word] = part
        return f"{word}{next(self._tags)}x"

    def _content(self, part):
        if self._random.random() < 0.7:
            return self._text(part)
        texts = [self._text(f"{part}, in parts") for _ in range(3)]
        tag = next(self._tags)
        texts[:2] = texts[0] + tag[:2], tag[2:] + texts[1]
        return [{"type": "text", "text": text} for text in texts]

    def _said(self, make, part):
        name = {"name": self._text(f"{part}'s name")} if self._random.random() < 0.3 else {}
        return make(self._content(part)) | name

    def _round(self):
        calls, results = [], []
        for _ in range(self._random.choice([1, 1, 2])):
            values = {"text": self._text("argument"), self._text("argument's key"): [{"deep": self._text("nested")}]}
            arguments = json.dumps(values).replace("<", "\\u003c")[:-1] + f', "n": {BIG_NUMBER}, "f": {FINE_NUMBER}}}'
            self.words |= {BIG_NUMBER: "large integer", "1234|1.234e-0?7": "small number"}
            identity = self._text("call id", is_required=False)
            calls.append(call(arguments, identity))
            results.append(result(self._content("result"), identity))
        aside = self._text("text beside calls") if self._random.random() < 0.5 else ""
        return [assistant(aside, tool_calls=calls), *results]

    def _tool(self, name):
        deep = {"type": "string", "description": self._text("nested description"), "enum": [self._text("nested enum")]}
        properties = {
            "text": {"type": "string", "description": self._text("parameter's description")},
            "mode": {"type": "string", "enum": [self._text("enum"), self._text("enum")]},
            "edits": {"type": "array", "items": {"type": "object", "properties": {self._text("property"): deep}}},
        }
        parameters = {"type": "object", "properties": properties, "required": ["text"]}
        self.words[name] = "tool's name"
        function = {"name": name, "description": self._text("tool's description"), "parameters": parameters}
        return {"type": "function", "function": function}

    def _body(self, ending, *, has_tools):
        chance = self._random.random
        messages = [self._said(system, "system text") for _ in range(self._random.choice([1, 1, 1, 2]))]
        for _ in range(self._random.choice([0, 1, 1])):
            messages.append(self._said(user, "question"))
            if chance() < 0.6:
                messages += self._round()
            reasoning = {"reasoning_content": self._text("reasoning", is_required=False)} if chance() < 0.3 else {}
            messages.append(self._said(assistant, "reply") | reasoning)
            if chance() < 0.2:
                messages.append(self._said(system, "late system text"))
        messages.append(self._said(user, "question"))
        if ending == "result" or chance() < 0.3:
            messages += self._round()
            if ending == "question":
                messages.append(self._said(user, "question"))
        if ending == "prefill":
            self.words["Wpw"] = "prefill"
            messages.append(assistant("Wpw"))
        variables = {"model_identity": self._text("variable", is_required=False)}
        tools = {"tools": [self._tool("save"), self._tool("other")]} if has_tools else {}
        return {"messages": messages, "chat_template_kwargs": variables, **tools}


def faults(server, model, template, seed):
    """What is wrong with one chat's prompt. The server must have the witness of `forcing`."""
    tags = tags_of(template)
    controls = []
    for chat in (MarkedChat(seed), MarkedChat(seed, tags)):
        status, answer = server.call("/v1/chat/completions", chat.body | {"model": model, "max_tokens": 1})
        if status != 200:
            return {f"refused: {answer['error']['code']}: {answer['error']['message'][:200]}"}
        prompt = answer["warmslot"]["prompt"]
        if lost := {f"lost: {part}" for word, part in chat.words.items() if not re.search(word, prompt)}:
            return lost
        asked = {"model": model, "content": prompt, "with_pieces": True, "add_special": True}
        pieces = [token["piece"] for token in server.ok("/tokenize", asked)["tokens"]]
        # The server gives no count if its parser refuses the template's own generation prompt.
        if answer["usage"]["prompt_tokens"] not in (len(pieces), 0):
            return {"the server evaluated another prompt"}
        controls.append([piece for piece in pieces if piece in tags])
    return set() if controls[0] == controls[1] else {"quoted text became a control token"}
