"""Repairs the options, tools and constraints of a request that the template or the server has refused.

Nothing is done until then. What is at fault is found by rendering a one-line chat with part of the request at a time.
The repairs that worked are remembered, and made at once when the same fields come again.
"""

import copy
import hashlib
from dataclasses import dataclass, field

import orjson
from cachetools import LRUCache

from warmslot.plugin import JSON, Model, Plugin, Request, RequestError, Turn, hook
from warmslot_plugins.repair import constraints, options, tools
from warmslot_plugins.repair.trials import Change, Trials

MAX_REMEMBERED_BYTES = 16 * 1024**2
_FIELDS = (*options.FIELDS, *constraints.FIELDS, "tools")


@dataclass
class _Progress:
    key: bytes
    changes: list[Change] = field(default_factory=list)


class Repair(Plugin):
    @hook
    def model_started(self) -> None:
        self._known: LRUCache[bytes, list[Change]] = LRUCache(
            MAX_REMEMBERED_BYTES, lambda made: len(orjson.dumps(made))
        )

    @hook
    def rewrite_request(self, request: Request) -> None:
        if self._known and request.kind == "chat" and (changes := self._known.get(key := _key(request))):
            request.state[self] = _Progress(key, list(changes))
            _make(changes, request)

    @hook(tryfirst=True)
    async def repair_request(self, request: Request, error: RequestError, model: Model) -> bool | None:
        request.state.setdefault(self, _Progress(_key(request)))
        fields = _fields(request)
        changes: list[Change] = []
        if error.code == "invalid_grammar":
            changes = constraints.without_schema(fields) or tools.loosened(fields)
        elif error.code == "invalid_prompt":
            changes = await _search(fields, Trials(model))
        request.state[self].changes += changes
        # This one is not remembered, as another prefill may suit the same fields.
        changes = changes or await _for_prefill(request, error, Trials(model))
        _make(changes, request)
        return bool(changes) or None

    @hook
    def turn_ended(self, turn: Turn) -> None:
        progress: _Progress | None = turn.request.state.get(self)
        if progress and progress.changes and self._known.getsizeof(progress.changes) <= MAX_REMEMBERED_BYTES:
            self._known[progress.key] = progress.changes


def _make(changes: list[Change], request: Request) -> None:
    for change in changes:
        for name, value in copy.deepcopy(change.fields).items():
            if value is None:
                request.body.pop(name, None)
            else:
                request.body[name] = value
        if change.instruction:
            _instruct(request, change.instruction)
        for place in change.places:
            request.report_repair(change.name, place)
            if change.relaxes and place not in (relaxed := request.notes.get("not_enforced", [])):
                request.notes["not_enforced"] = [*relaxed, place]


async def _search(fields: JSON, trials: Trials) -> list[Change]:
    """Nothing, if the fault is not in these fields or no repair helps."""
    if await trials.accepts(fields) or not await trials.accepts({}):
        return []
    changes = await options.accepted(fields, trials)
    for search in (tools.accepted, constraints.accepted):
        changes += await search(Change.applied(changes, fields), trials)
    return changes if await trials.accepts(Change.applied(changes, fields)) else []


async def _for_prefill(request: Request, error: RequestError, trials: Trials) -> list[Change]:
    """With some templates, the server holds a prefill to the constraints even to render it."""
    prefill = request.messages[-1]
    if prefill["role"] != "assistant" or not (changes := constraints.dropped(request.body)):
        return []
    if error.code == "invalid_prefill":
        return changes
    fields, plain = _fields(request), {"role": "assistant", "content": prefill["content"]}
    is_refused = await trials.accepts(fields) and not await trials.accepts(fields, plain)
    return changes if is_refused and await trials.accepts(Change.applied(changes, fields), plain) else []


def _fields(request: Request) -> JSON:
    return {name: request.body[name] for name in _FIELDS if name in request.body}


def _instruct(request: Request, text: str) -> None:
    """In the system message, where it stays in the same place on every turn."""
    first = request.messages[0]
    if first["role"] not in ("system", "developer"):
        request.messages.insert(0, {"role": "system", "content": text})
    elif isinstance(first["content"], list):
        request.messages[0] = first | {"content": [*first["content"], {"type": "text", "text": text}]}
    else:
        request.messages[0] = first | {"content": f"{first['content']}\n\n{text}"}


def _key(request: Request) -> bytes:
    return hashlib.sha256(orjson.dumps([request.scope, *map(request.body.get, _FIELDS)])).digest()
