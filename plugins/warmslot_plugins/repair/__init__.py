"""Repairs the options, tools and constraints of a request that the template or the server has refused.

Until then, only a response schema is put into words. What is at fault is found by rendering a one-line chat with part
of the request at a time. The repairs that worked are remembered, and made at once when the same fields come again.
"""

import copy
import hashlib
from dataclasses import dataclass, field

import orjson

from warmslot.plugin import JSON, Memo, Model, Plugin, Request, RequestError, Settings, Turn, hook
from warmslot_plugins.repair import constraints, instructions, options, tools
from warmslot_plugins.repair.trials import Change, Trials

MAX_REMEMBERED_BYTES = 16 * 1024**2
_FIELDS = (*options.FIELDS, *constraints.FIELDS, "tools")


@dataclass
class _Progress:
    key: bytes
    changes: list[Change] = field(default_factory=list)


class RepairSettings(Settings):
    show_schema: bool = True
    """Put a response schema that has descriptions after the last message, so that the model reads them."""


class Repair(Plugin):
    settings: RepairSettings

    @hook
    def model_started(self) -> None:
        self._known: Memo[bytes, list[Change]] = Memo(MAX_REMEMBERED_BYTES, lambda made: len(orjson.dumps(made)))

    @hook
    def rewrite_request(self, request: Request) -> None:
        if request.kind != "chat":
            return
        has_schema = request.response_schemas and ("json_schema" in request.body or "response_format" in request.body)
        if has_schema and request.body.get("tools"):
            instructions.state_beside_tools(request)
        elif has_schema and self.settings.show_schema:
            instructions.show_descriptions(request)
        if not self._known:
            return
        key = _key(request)
        if changes := self._known.get(key):
            request.state[self] = _Progress(key, list(changes))
            _make(changes, request)

    @hook(tryfirst=True)
    async def repair_request(self, request: Request, error: RequestError, model: Model) -> bool | None:
        request.state.setdefault(self, _Progress(_key(request)))
        fields = _fields(request)
        changes: list[Change] = []
        if error.code == "invalid_grammar":
            changes = tools.loosened(fields)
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
        for place in change.places:
            request.report_repair(change.name, place)
            if change.relaxes:
                request.report_not_enforced(place)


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
    changes = constraints.dropped(request.body)
    if prefill["role"] != "assistant" or not changes:
        return []
    if error.code == "invalid_prefill":
        return changes
    fields = _fields(request)
    plain = {"role": "assistant", "content": prefill["content"]}
    is_refused = await trials.accepts(fields) and not await trials.accepts(fields, plain)
    return changes if is_refused and await trials.accepts(Change.applied(changes, fields), plain) else []


def _fields(request: Request) -> JSON:
    return {name: request.body[name] for name in _FIELDS if name in request.body}


def _key(request: Request) -> bytes:
    return hashlib.sha256(orjson.dumps([request.scope, *map(request.body.get, _FIELDS)])).digest()
