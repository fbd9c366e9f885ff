"""Repairs for a history that a template has refused although its shape is sound, as for what a message says.

They are tried on the real request, gentlest first. Each treats a message the same wherever it stands, so the history
that is refused again next turn is repaired alike.
"""

import copy
import functools
import itertools
import re
from collections.abc import Sequence
from dataclasses import replace

from warmslot.plugin import SYSTEM_ROLES, Message, Model, Request, text_of, unless_refused
from warmslot_plugins.canonicalize import repairs
from warmslot_plugins.canonicalize.probe import said
from warmslot_plugins.canonicalize.repairs import Site, call_ids_shortened, everywhere, reasoning_dropped, results_named
from warmslot_plugins.canonicalize.shapes import calls_of, steps

_AS_TEXT = (repairs.sent_as_user, repairs.empty_message_filled, repairs.calls_as_text, repairs.results_as_text)
_WORD = re.compile(r"[A-Za-z0-9]+")


async def repair(request: Request, model: Model) -> bool:
    """Returns whether the history was at fault, and has been repaired."""
    if not await _shows(model, request, [said("user", "Qz0")]):
        return False
    for resort in _RESORTS:
        trial = replace(request, body={"messages": copy.deepcopy(request.messages)}, notes={})
        resort(trial)
        if trial.messages != request.messages and await _shows(model, request, trial.messages):
            resort(request)
            return True
    return False


def _flatten(kept_roles: Sequence[str], request: Request) -> None:
    """To plain turns in alternation, after a first message in one of the `kept_roles`."""
    messages = request.messages
    first = messages[:1] if messages[0]["role"] in kept_roles else []
    rest = messages[len(first) :]
    plain: list[Message] = []
    for index, step in steps(rest):
        site = Site([], step, has_user=True, ends=index + 1 == len(rest))
        plain += map(repairs.with_name_as_text, repairs.applied(_AS_TEXT, site).step)
    if not plain or plain[0]["role"] != "user":
        plain.insert(0, said("user", repairs.OPENER))
    turns = itertools.groupby(plain, lambda message: message["role"])
    messages[:] = [*first, *({"role": role, "content": repairs.joined(list(run), "\n\n")} for role, run in turns)]
    request.report_repair("history_as_text", "messages")


_RESORTS = [
    functools.partial(everywhere, [results_named]),
    functools.partial(everywhere, [call_ids_shortened]),
    functools.partial(everywhere, [reasoning_dropped]),
    functools.partial(everywhere, [call_ids_shortened, results_named, reasoning_dropped]),
    functools.partial(_flatten, SYSTEM_ROLES),
    functools.partial(_flatten, ()),
]


async def _shows(model: Model, request: Request, messages: list[Message]) -> bool:
    """Templates trim and escape text, so a message counts as shown if its last word is."""
    trial = replace(request, body=request.body | {"messages": messages}, notes={}, state=dict(request.state))
    prompt = await unless_refused(model.own_prompt(trial))
    if prompt is None:
        return False
    told = (text_of(message) for message in messages if not calls_of(message) and message["role"] not in SYSTEM_ROLES)
    return all(word in prompt.text for text in told for word in _WORD.findall(text[-80:])[-1:])
