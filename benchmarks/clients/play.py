"""The conversation, and a model that plays its part in it whatever the client wraps around each question."""

import json
from dataclasses import dataclass
from pathlib import Path

from warmslot.cli.template_check import scripted_model
from warmslot.plugin import JSON

CONTEXT = 65536
ARGS = (*scripted_model.ARGS, "--override-kv", f"llama.context_length=int:{CONTEXT}")
_TEMPLATE = Path(__file__).with_name("play.jinja")
_AFTER_CUE = "<|end|>\n<|assistant|>\n"


@dataclass(frozen=True)
class Turn:
    question: str
    reasoning: str
    answer: str


TURNS = (
    Turn(
        "Which bird flies furthest?",
        "Migration is the measure here, and one seabird goes from pole to pole and back in every year of its life.",
        "The Arctic tern does. It breeds in the far north and winters off Antarctica.",
    ),
    Turn(
        "Please check that with a tool.",
        "A check was asked for, so I should see what I have at hand before I say any more about the tern.",
        "I have checked, and the answer stands.",
    ),
    Turn(
        "And which one dives deepest?",
        "Diving favours heavy birds that cannot fly, and the largest of the penguins goes down the furthest.",
        "The emperor penguin does, to about five hundred metres.",
    ),
)

DROPPED_TOKENS = len(f"<think>\n{TURNS[1].reasoning}\n</think>\n\n")
"""A token is a byte to this model."""


def write_model(path: Path, call: JSON | None) -> Path:
    """The template puts a cue after each question. In the second turn the model makes `call`, if there is one."""
    replies = {turn.question: _thought(turn) + turn.answer + "\n" for turn in TURNS}
    if call:
        replies[TURNS[1].question] = f"{_thought(TURNS[1])}<call>{json.dumps(call)}</call>"
    cues = [[question, scripted_model.cue(reply, _AFTER_CUE)] for question, reply in replies.items()]
    variables = {"cues": cues, "result_cue": scripted_model.cue(TURNS[1].answer + "\n", _AFTER_CUE)}
    settings = (f"{{%- set {name} = {json.dumps(value, ensure_ascii=False)} -%}}" for name, value in variables.items())
    return scripted_model.write(path, "".join(settings) + _TEMPLATE.read_text())


def _thought(turn: Turn) -> str:
    return f"<think>\n{turn.reasoning}\n</think>\n\n"
