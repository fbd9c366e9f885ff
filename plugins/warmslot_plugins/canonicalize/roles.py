"""Repairing histories that a template would refuse, reorder or lose part of.

The history is read step by step. For each, the cheapest combination of `repairs` is chosen under which the template
takes a made-up history of the same shape, shows all of it, and lets it go on. The choice depends only on the steps
so far, so a history is repaired alike on each turn, and it is remembered, so later turns render nothing.
"""

import copy
import functools
import hashlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import orjson

from warmslot.plugin import SYSTEM_ROLES, Memo, Message, Request, Storage
from warmslot_plugins.canonicalize import repairs
from warmslot_plugins.canonicalize.probe import TemplateProbe
from warmslot_plugins.canonicalize.repairs import Repair, Site
from warmslot_plugins.canonicalize.shapes import Shape, calls_of, samples, shows_marks, steps

MAX_CHOICES = 4096
MAX_SEARCHES = 256
"""For one request. Further steps of new shapes go as they are."""

_SYSTEM = Shape("system")
_USER = Shape("user")
_REPLY = Shape("assistant")
_ROUND = Shape("assistant", text=False, calls=1, results=1)
_PLAIN = {(None, _SYSTEM), (None, _USER), (_SYSTEM, _USER), (_USER, _REPLY), (_REPLY, _USER)}
"""Every template takes these."""
_THOUGHT = _REPLY._replace(reasoning=True)
_AGENT = (_SYSTEM, _USER, _ROUND, _THOUGHT._replace(calls=2, results=2), _THOUGHT, _USER)
"""An agent's usual history. If a template takes it, its steps need no trials of their own."""


class _Place(NamedTuple):
    """As much of the history before a step as its repair may depend on."""

    previous: Shape | None = None
    has_system: bool = False
    has_user: bool = False

    has_reply: bool = False
    """Since the last user message. Templates that count turns pass over calls and results."""

    @functools.lru_cache(MAX_CHOICES)  # noqa: B019 - Places are small, and every step of every turn asks.
    def after(self, shape: Shape) -> "_Place":
        if shape.role == "tool" and self.previous == _ROUND:
            return self  # A template may take a stray result only because it follows calls.
        outline = shape.outline
        is_user = shape.role == "user"
        has_system = self.has_system or (not self.previous and shape.role in SYSTEM_ROLES)
        has_reply = not is_user and (self.has_reply or outline == _REPLY)
        return _Place(outline, has_system, self.has_user or is_user, has_reply)

    def shapes(self) -> list[Shape]:
        """The shortest history that leads here."""
        if not self.previous:
            return []
        if self.previous.role in SYSTEM_ROLES and not (self.has_user or self.has_reply):
            return [self.previous]
        earlier = [_SYSTEM] * self.has_system + [_USER] * self.has_user + [_REPLY] * self.has_reply
        return earlier if earlier[-1:] == [self.previous] else [*earlier, self.previous]


class _Case(NamedTuple):
    shape: Shape
    place: _Place
    has_tools: bool
    ends: bool

    @property
    def is_plain(self) -> bool:
        return (self.place.previous, self.shape) in _PLAIN and not (self.ends and self.shape == _SYSTEM)

    @property
    def is_usual(self) -> bool:
        shape = self.shape
        place = self.place
        is_whole = not shape.cut and shape.results == shape.calls and bool(shape.text or shape.calls)
        is_due = place.has_user and not place.has_reply and place.previous in (_USER, _ROUND)
        return shape.role == "assistant" and is_whole and is_due


class HistoryRepair:
    def __init__(self, probe: TemplateProbe, storage: Storage) -> None:
        self._probe = probe
        self._storage = storage
        self._choices: Memo[_Case, Sequence[Repair]] = Memo(MAX_CHOICES)
        self._takes_agents: dict[bool, bool] = {}
        self._wants_short_ids: bool | None = None

    async def repair_steps(self, request: Request) -> None:
        messages = request.messages
        has_tools = bool(request.body.get("tools"))
        history: list[Message] = []
        places = [_Place()]
        searches = 0
        for index, step in steps(messages):
            shape = Shape.of(step)
            place = places[-1]
            ends = self._ends(request, range(index, index + len(step)), shape, place)
            case = _Case(shape, place, has_tools, ends)
            chosen = () if case.is_plain else self._choices.get(case)
            if chosen is None and searches < MAX_SEARCHES:
                searches += 1
                chosen = self._choices[case] = await self._search(case)
            if not chosen:
                history += step
                places.append(place.after(shape))
                continue
            site = repairs.applied(chosen, Site(history[-1:], step, place.has_user, case.ends))
            if history and not site.before:
                places.pop()  # The message before has been merged into this step.
            history[-1:] = [*site.before, *site.step]
            for _, made in steps(site.step):
                places.append(places[-1].after(Shape.of(made)))
            for repair in chosen:
                request.report_repair(repair.__name__, f"messages[{index}]")
            if case.ends:
                self._storage.put(request.scope, _ending_key(messages[index]), True)
        messages[:] = history

    async def fit_ids(self, request: Request) -> None:
        """Some templates insist on ids of nine characters, and the server makes longer ones."""
        if not any(map(calls_of, request.messages)):
            return
        if self._wants_short_ids is None:
            short = _flat(samples(_USER, _ROUND))
            takes_long = await self._takes_agent(bool(request.body.get("tools"))) or await self._keeps(_long_ids(short))
            self._wants_short_ids = not takes_long and await self._keeps(short)
        if self._wants_short_ids:
            repairs.everywhere([repairs.call_ids_shortened], request)

    def _ends(self, request: Request, step: range, shape: Shape, place: _Place) -> bool:
        """Whether a request ends with this step, or once did: what was added to it then has to stay."""
        messages = request.messages
        if step.stop == len(messages):
            return (
                not request.body.get("continue_final_message")
                and request.body.get("add_generation_prompt") is not False
            )
        is_odd_end = shape.results < shape.calls or (shape.role in SYSTEM_ROLES and not place.has_user)
        if not is_odd_end or messages[step.stop]["role"] != "assistant":
            return False
        return bool(self._storage.get(request.scope, _ending_key(messages[step.start])))

    async def _search(self, case: _Case) -> Sequence[Repair]:
        if case.is_usual and await self._takes_agent(case.has_tools):
            return ()
        *earlier, step = samples(*case.place.shapes(), case.shape)
        history = _flat(earlier)
        for chosen, site in repairs.candidates(Site(history[-1:], step, case.place.has_user, case.ends)):
            if await self._holds([*history[:-1], *site.before, *site.step], case):
                return chosen
        return ()

    async def _holds(self, history: list[Message], case: _Case) -> bool:
        """Whether the history can be a request where it may have to be one, and can go on."""
        last = history[-1]
        awaits_user = last["role"] == "assistant" or all(message["role"] in SYSTEM_ROLES for message in history)
        if (case.ends or not awaits_user) and not await self._keeps(history, has_tools=case.has_tools):
            return False
        if case.ends and last["role"] == "assistant" and not last["content"]:
            return True  # The reply will fill this prefill.
        later = samples(*([_USER] if awaits_user else [_REPLY, _USER]), start=100)
        return await self._keeps([*history, *_flat(later)], has_tools=case.has_tools)

    async def _takes_agent(self, has_tools: bool) -> bool:
        if has_tools not in self._takes_agents:
            self._takes_agents[has_tools] = await self._keeps(_long_ids(_flat(samples(*_AGENT))), has_tools=has_tools)
        return self._takes_agents[has_tools]

    async def _keeps(self, messages: list[Message], *, has_tools: bool = True) -> bool:
        prompt = await self._probe.render(messages, {"tools": has_tools})
        return prompt is not None and shows_marks(prompt, messages)


def _flat(many: Sequence[list[Message]]) -> list[Message]:
    return list(itertools.chain.from_iterable(many))


def _long_ids(messages: list[Message]) -> list[Message]:
    """A copy of made-up messages, with ids as long as the server's."""
    copies: list[Message] = copy.deepcopy(messages)
    for message in copies:
        for call in calls_of(message):
            call["id"] = f"call_{call['id'] * 4}"
        if message["role"] == "tool":
            message["tool_call_id"] = f"call_{message['tool_call_id'] * 4}"
    return copies


def _ending_key(message: Message) -> str:
    return f"ending:{hashlib.sha256(orjson.dumps(message)).hexdigest()}"
