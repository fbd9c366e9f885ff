"""Comparing the server's prompts with those of transformers, on which models are trained."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from warmslot.cli.template_check.differences import Difference, Kind, differences
from warmslot.cli.template_check.reply_search import Conversation, cause_of
from warmslot.cli.template_check.scenarios import Scenario
from warmslot.cli.template_check.scripted_model import END_TOKEN, START_TOKEN
from warmslot.llamacpp.client import Client
from warmslot.llamacpp.errors import UpstreamError
from warmslot.plugin import JSON, Message


@dataclass(frozen=True)
class Comparison:
    differences: list[Difference] = field(default_factory=list)

    refusal: str | None = None
    """Why transformers does not render a turn that the server does."""

    @property
    def matters(self) -> bool:
        return any(difference.matters for difference in self.differences)


class Reference:
    """It has the scripted model's start and end tokens, as the server does."""

    def __init__(self, template: str) -> None:
        # It takes seconds to import, and would announce that torch is missing.
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        import tokenizers
        from transformers import TokenizersBackend

        self._tokenizer = TokenizersBackend(  # type: ignore[no-untyped-call]
            tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()),
            bos_token=START_TOKEN,
            eos_token=END_TOKEN,
            chat_template=template,
        )

    async def compare(self, scenario: Scenario, server: Client) -> Comparison:
        found: list[Difference] = []
        refusal = None
        for body in _bodies(scenario):
            try:
                wanted = self._render(body)
            except Exception as error:  # A template may raise anything.
                if await _takes(server, body):
                    refusal = refusal or f"{type(error).__name__}: {error}"[:120]
                continue
            try:
                given = (await server.post("/apply-template", body))["prompt"]
            except UpstreamError as error:
                found.append(Difference(Kind.REFUSAL, "", cause_of(error)))
            else:
                # The server leaves the start token to its tokenizer.
                found += differences(wanted.removeprefix(START_TOKEN), given.removeprefix(START_TOKEN))
        return Comparison(list(dict.fromkeys(found)), refusal)

    def _render(self, body: JSON) -> str:
        def render(messages: list[Message]) -> str:
            options = {"tools": body.get("tools"), **body.get("chat_template_kwargs", {})}
            text = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)
            return str(text)

        with contextlib.suppress(TypeError):  # Some templates take a call's arguments only as text.
            return render(list(map(_as_trained, body["messages"])))
        return render(body["messages"])


def _bodies(scenario: Scenario) -> Iterator[JSON]:
    """The request for each turn."""
    conversation = Conversation(scenario)
    for number, line in enumerate(scenario.lines):
        text = f"Message {number}."
        yield conversation.body(text)
        conversation.add(text, (line if scenario.thinking else replace(line, reasoning="")).message)


def _as_trained(message: Message) -> Message:
    """transformers takes a call's arguments as an object, where OpenAI's API has a text."""
    calls = [
        call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


async def _takes(server: Client, body: JSON) -> bool:
    with contextlib.suppress(UpstreamError):
        return bool(await server.post("/apply-template", body))
    return False
