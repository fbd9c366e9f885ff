"""Repairs for a history that a template has refused although its shape is sound, as for what a message says.

They are tried on the real request, gentlest first. Each treats a message the same wherever it stands, so the history
that is refused again next turn is repaired alike.
"""

import copy
import itertools
import re
from collections.abc import Callable
from dataclasses import replace

from warmslot.plugin import Message, Model, Request, RequestError, text_of
from warmslot_plugins.canonicalize import call_ids, repairs
from warmslot_plugins.canonicalize.probe import said
from warmslot_plugins.canonicalize.repairs import Site
from warmslot_plugins.canonicalize.shapes import INSTRUCTING, calls_of, paired, steps

_WORD = re.compile(r"[A-Za-z0-9]+")


async def repair(request: Request, model: Model) -> bool:
    """Returns whether the history was at fault, and has been repaired."""
    if not await _shows(model, request, [said("user", "Qz0")]):
        return False
    for resorts in _ATTEMPTS:
        trial = replace(request, body={"messages": copy.deepcopy(request.messages)}, notes={})
        for resort in resorts:
            resort(trial)
        if trial.messages != request.messages and await _shows(model, request, trial.messages):
            for resort in resorts:
                resort(request)
            return True
    return False


def _drop_reasoning(request: Request) -> None:
    for index, message in enumerate(request.messages):
        if (plain := repairs.without_reasoning(message)) != message:
            message.clear()
            message |= plain
            request.report_repair("reasoning_dropped", f"messages[{index}]")


def _name_results(request: Request) -> None:
    for index, step in steps(request.messages):
        for call, result in paired(step):
            link = {"name": call["function"]["name"], "tool_call_id": call.get("id", "")}
            if result and result | link != result:
                result.update(link)
                request.report_repair("results_named", f"messages[{index}]")


def _flatten(*kept: str) -> Callable[[Request], None]:
    """To plain turns in alternation, after a first message in one of the `kept` roles."""

    def resort(request: Request) -> None:
        messages = request.messages
        first = messages[:1] if messages[0]["role"] in kept else []
        as_text = (repairs.sent_as_user, repairs.calls_as_text, repairs.results_as_text, repairs.empty_message_filled)
        plain = [
            repairs.with_name_as_text(one)
            for index, step in steps(messages[len(first) :])
            for one in repairs.applied(as_text, Site([], step, True, len(first) + index + 1 == len(messages))).step
        ]
        if not plain or plain[0]["role"] != "user":
            plain.insert(0, said("user", repairs.OPENER))
        turns = itertools.groupby(plain, lambda message: message["role"])
        messages[:] = [*first, *({"role": role, "content": repairs.joined(list(run), "\n\n")} for role, run in turns)]
        request.report_repair("history_as_text", "messages")

    return resort


_ATTEMPTS: list[list[Callable[[Request], object]]] = [
    [_name_results],
    [call_ids.shorten],
    [_drop_reasoning],
    [call_ids.shorten, _name_results, _drop_reasoning],
    [_flatten(*INSTRUCTING)],
    [_flatten()],
]


async def _shows(model: Model, request: Request, messages: list[Message]) -> bool:
    """Templates trim and escape text, so a message counts as shown if its last word is."""
    try:
        trial = replace(request, body=request.body | {"messages": messages}, notes={}, state=dict(request.state))
        prompt = (await model.own_prompt(trial)).text
    except RequestError as error:
        if error.status >= 500:
            raise
        return False
    told = (text_of(message) for message in messages if not calls_of(message) and message["role"] not in INSTRUCTING)
    return all(word in prompt for text in told for word in _WORD.findall(text[-80:])[-1:])
