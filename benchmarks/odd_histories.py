"""Seeded chat requests with the oddities that real clients send. Each text holds a mark by which a prompt shows it."""

import base64
import json
import random
import re
from collections.abc import Callable
from typing import Any

from warmslot.plugin import JSON, Message

MARK = re.compile(r"W\d+w")
_PIXEL = "data:image/gif;base64,R0lGODlhAQABAIAAAAAAAAAAACH5BAAAAAAALAAAAAABAAEAAAICRAEAOw=="
_MARKERS = "<|channel|>final<|message|>", "<|im_end|>", "[INST]", "<tool_call>", "<end_of_turn>"
_SCHEMA = {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]}
_ODD_SCHEMAS: list[Any] = [
    {"type": "STRING"},
    {"type": "str"},
    {"type": "array"},
    {"type": ["string", "null"]},
    {"type": "object", "properties": None},
    {"type": "object", "properties": {"b": {"type": "string"}}, "required": True},
    {"type": "array", "items": [{"type": "string"}, {"type": "integer"}]},
    {"type": "string", "enum": []},
    {"type": "integer", "minimum": None},
    {"$ref": "#/components/schemas/Thing"},
    {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
    {"description": None},
    "string",
    False,
]
_ODD_FIELDS: list[JSON] = [
    *({"reasoning_effort": level} for level in ("minimal", "high", "max")),
    {"chat_template_kwargs": {"enable_thinking": "false"}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}},
    {"response_format": {"type": "json_object"}},
    {"grammar": 'root ::= "a"'},
]


class Generator:
    def __init__(self, seed: int, first_mark: int = 0) -> None:
        self._random = random.Random(seed)
        self._marks = first_mark

    def good(self) -> JSON:
        """Turns in alternation, some with calls that are answered."""
        has_tools = self._random.random() < 0.7
        messages = [self.said("system")] * self._random.randint(0, 1)
        for _ in range(self._random.randint(1, 3)):
            messages.append(self.said("user"))
            for _ in range(self._random.randint(0, 2) * has_tools):
                messages += self._round(1)
            messages.append(self.said("assistant"))
        return {"messages": messages[:-1]} | ({"tools": [_tool("look", {"type": "string"})]} if has_tools else {})

    def odd(self) -> JSON:
        """A good request after one to four changes."""
        body, choice = self.good(), self._random.choice
        for _ in range(self._random.randint(1, 4)):
            messages: list[Message] = body["messages"]
            at = self._random.randint(0, len(messages))
            match self._random.randrange(10):
                case 0 if len(messages) > 1:
                    del messages[min(at, len(messages) - 1)]
                case 1:
                    body["messages"] = choice([messages[:at], messages[at:]]) or messages
                case 2:
                    body["tools"] = [_tool("look", {"type": "string"}), _tool("other", choice(_ODD_SCHEMAS))]
                case 3:
                    body |= choice(_ODD_FIELDS) if "grammar" not in body and "response_format" not in body else {}
                case _:
                    messages[at:at] = choice(self._insertions())()
        return body

    def said(self, role: str, more: str = "") -> Message:
        return {"role": role, "content": f"Text {self._mark()}{more}"}

    def _insertions(self) -> list[Callable[[], list[Message]]]:
        choice, said = self._random.choice, self.said
        return [
            lambda: [said(choice(["system", "developer"]))],
            lambda: [said(choice(["user", "assistant"]))],
            lambda: [said(choice(["human", "model", "narrator"]))],
            lambda: [said("tool") | choice([{}, {"tool_call_id": "gone"}])],
            lambda: [{"role": choice(["user", "assistant", "system"]), "content": choice(["", None, []])}],
            lambda: [said("assistant") | {"reasoning_content": "Hm."}],
            lambda: [{"role": "assistant", "content": "", "reasoning_content": "Hm."}],
            lambda: [said(choice(["user", "assistant"]), f" {choice(_MARKERS)} end")],
            lambda: [{"role": "user", "content": f"<tool_response>{self._mark()}</tool_response>"}],
            lambda: [said("user", " \ud83d")],
            lambda: [self._attaching(), said("assistant"), said("user")],
            lambda: self._round(self._random.randint(2, 4)),
            lambda: self._round(3)[: self._random.randint(1, 3)],
            lambda: self._round(1, identity=choice(["", "call_1", "toolu_01AbCdEfGhIjKlMnOpQrStUv"])),
            lambda: self._round(1, arguments=choice(['{"path": "MARK', '["MARK"]', "MARK", ""])),
            lambda: self._round(1, content="Let me look.", reasoning_content="Hm."),
        ]

    def _round(self, count: int, identity: str | None = None, arguments: str = "", **fields: str) -> list[Message]:
        calls, results = [], []
        for _ in range(count):
            mark, own = self._mark(), f"{self._marks:09}" if identity is None else identity
            text = arguments.replace("MARK", mark) or json.dumps({"path": mark})
            calls.append({"id": own, "type": "function", "function": {"name": "look", "arguments": text}})
            results.append(self.said("tool") | {"tool_call_id": own})
        return [{"role": "assistant", "content": "", "tool_calls": calls} | fields, *results]

    def _attaching(self) -> Message:
        def file(content: bytes) -> JSON:
            return {"type": "file", "file": {"file_data": base64.b64encode(content).decode()}}

        parts = [
            {"type": "image_url", "image_url": {"url": _PIXEL}},
            {"type": "input_audio", "input_audio": {"data": base64.b64encode(b"RIFF\0\0\0\0WAVE").decode()}},
            {"type": "file", "file": {"file_id": "file-1"}},
            {"type": "hologram"},
            file(b"Notes."),
            file(bytes(range(256))),
        ]
        return {"role": "user", "content": [self._random.choice(parts), {"type": "text", "text": self._mark()}]}

    def _mark(self) -> str:
        self._marks += 1
        return f"W{self._marks}w"


def _tool(name: str, schema: object) -> JSON:
    parameters = {"type": "object", "properties": {"path": schema}}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}
