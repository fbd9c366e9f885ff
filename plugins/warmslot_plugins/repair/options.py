"""Options that a template checks against a list of its own."""

from collections.abc import Iterator
from typing import Any

from warmslot.plugin import JSON
from warmslot_plugins.repair.trials import Change, Trials

_EFFORT = "reasoning_effort"
_VARIABLES = "chat_template_kwargs"
FIELDS = (_EFFORT, _VARIABLES)
_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_SWITCHES = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


async def accepted(fields: JSON, trials: Trials) -> list[Change]:
    """Each option that is refused beside those before it gets the nearest value that is not, or is dropped."""
    given = [(_VARIABLES, *variable) for variable in (fields.get(_VARIABLES) or {}).items()]
    if _EFFORT in fields:
        given.append(("", _EFFORT, fields[_EFFORT]))
    kept: JSON = {}
    notes = []
    for holder, name, value in given:
        place = f"{holder}.{name}".lstrip(".")
        for nearby in (value, *_nearby(value)):
            option = {holder: kept.get(holder, {}) | {name: nearby}} if holder else {name: nearby}
            if await trials.accepts(kept | option):
                kept |= option
                if nearby is not value:
                    notes.append(("option_changed", f"{place}={str(nearby).lower()}"))
                break
        else:
            notes.append(("option_dropped", place))
    return [Change(repair, [place], dict.fromkeys(FIELDS) | kept) for repair, place in notes]


def _nearby(value: Any) -> Iterator[Any]:
    """Of two levels that are equally near, the higher comes first."""
    word = str(value).lower()
    if word in _LEVELS:
        just_above = _LEVELS.index(word) + 0.25
        nearest = sorted(_LEVELS, key=lambda level: abs(_LEVELS.index(level) - just_above))
        yield from (level for level in nearest if level != value)
    elif word in _SWITCHES and not isinstance(value, bool):
        yield _SWITCHES[word]
