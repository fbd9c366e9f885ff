"""The known repairs for one step of a history. Each returns None where it has nothing to change."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import orjson

from warmslot.plugin import JSON, Message, reasoning_of, text_of
from warmslot_plugins.canonicalize.probe import said
from warmslot_plugins.canonicalize.shapes import INSTRUCTING, calls_of, is_whole, paired

OPENER = "(The conversation begins.)"
BRIDGE = "(Noted.)"
NUDGE = "(Go on.)"
NO_RESULT = "(This call did not run.)"
NO_TEXT = "(Nothing was said.)"

SYNONYMS = {"developer": "system", "human": "user", "ai": "assistant", "model": "assistant", "bot": "assistant"}
_LABELS = {"system": "[System message]", "developer": "[System message]", "tool": "[Tool result]"}


@dataclass(frozen=True, slots=True)
class Site:
    """A step, and as much of its place as a repair may depend on."""

    before: list[Message]
    """The message before the step, if there is one."""

    step: list[Message]
    has_user: bool

    ends: bool = False
    """Whether the history ends here."""

    @property
    def roles(self) -> tuple[str | None, str | None]:
        """Of the two messages that meet."""
        return self.before[0]["role"] if self.before else None, self.step[0]["role"] if self.step else None

    def with_first(self, message: Message) -> "Site":
        return replace(self, step=[message, *self.step[1:]])


Repair: TypeAlias = Callable[[Site], Site | None]


def role_renamed(site: Site) -> Site | None:
    role = SYNONYMS.get(site.step[0]["role"])
    return site.with_first(site.step[0] | {"role": role}) if role else None


def sent_as_user(site: Site) -> Site | None:
    return None if site.roles[1] in ("user", "assistant", "tool") else site.with_first(_as_user(site.step[0]))


def reasoning_dropped(site: Site) -> Site | None:
    first = site.step[0]
    return site.with_first(without_reasoning(first)) if reasoning_of(first) else None


def empty_message_filled(site: Site) -> Site | None:
    first = site.step[0]
    if first.get("content") or calls_of(first) or (site.ends and first["role"] == "assistant"):
        return None
    return site.with_first(first | {"content": NO_TEXT})


def arguments_wrapped(site: Site) -> Site | None:
    def whole(call: JSON) -> JSON:
        function = call["function"]
        cut = {"cut_off_arguments": function["arguments"]} if function["arguments"] else {}
        return call if is_whole(function) else call | {"function": function | {"arguments": orjson.dumps(cut).decode()}}

    calls = calls_of(site.step[0])
    return site.with_first(site.step[0] | {"tool_calls": ours}) if (ours := list(map(whole, calls))) != calls else None


def result_added(site: Site) -> Site | None:
    if len(calls_of(site.step[0])) < len(site.step):
        return None
    results = [
        result or said("tool", NO_RESULT) | {"tool_call_id": call.get("id", ""), "name": call["function"]["name"]}
        for call, result in paired(site.step)
    ]
    return replace(site, step=[site.step[0], *results])


def calls_split(site: Site) -> Site | None:
    if len(calls_of(site.step[0])) < 2:
        return None
    step: list[Message] = []
    for call, result in paired(site.step):
        step += [(said("assistant", "") if step else site.step[0]) | {"tool_calls": [call]}, *filter(None, [result])]
    return replace(site, step=step)


def calls_as_text(site: Site) -> Site | None:
    def spelled(message: Message) -> Message:
        if not (calls := calls_of(message)):
            return message
        text = with_name_as_text(message)
        lines = (f"[Tool call] {one['function']['name']} {one['function']['arguments']}" for one in calls)
        return said("assistant", "") | {"content": joined([text, said("assistant", "\n".join(lines))], "\n")}

    return replace(site, step=list(map(spelled, site.step))) if calls_of(site.step[0]) else None


def results_as_text(site: Site) -> Site | None:
    step: list[Message] = []
    for message in site.step:
        if message["role"] != "tool":
            step.append(message)
        elif step and step[-1]["role"] == "user":
            step[-1] = _merged(step[-1], _as_user(message))
        else:
            step.append(_as_user(message))
    return replace(site, step=step) if step != site.step else None


def messages_merged(site: Site) -> Site | None:
    earlier, later = (SYNONYMS.get(role or "", role) for role in site.roles)
    if earlier != later or later == "tool" or calls_of(site.before[0]):
        return None
    return replace(site, before=[], step=[_merged(site.before[0], site.step[0]), *site.step[1:]])


def reply_added(site: Site) -> Site | None:
    earlier, later = site.roles
    is_waiting = earlier == "tool" or (earlier == "assistant" and calls_of(site.before[0]))
    return replace(site, step=[said("assistant", BRIDGE), *site.step]) if is_waiting and later == "user" else None


def user_message_added(site: Site) -> Site | None:
    earlier, later = site.roles
    if later in INSTRUCTING:
        return replace(site, step=[*site.step, said("user", OPENER)]) if site.ends and not site.has_user else None
    if later == "user" or (earlier in (None, "user") and site.has_user):
        return None
    return replace(site, step=[said("user", NUDGE if site.has_user else OPENER), *site.step])


def empty_prefill_dropped(site: Site) -> Site | None:
    last = site.step[-1]
    is_empty = last["role"] == "assistant" and not (last.get("content") or calls_of(last) or reasoning_of(last))
    is_all = len(site.step) == 1 and not site.before
    return replace(site, step=site.step[:-1]) if site.ends and is_empty and not is_all else None


# In the order in which they combine. The cost says how far each takes a history from what the client meant.
COSTS: dict[Repair, int] = {
    role_renamed: 1,
    sent_as_user: 4,
    reasoning_dropped: 8,
    empty_message_filled: 2,
    arguments_wrapped: 1,
    result_added: 1,
    calls_split: 2,
    calls_as_text: 20,
    results_as_text: 16,
    messages_merged: 1,
    reply_added: 2,
    user_message_added: 3,
    empty_prefill_dropped: 1,
}


def candidates(site: Site) -> list[tuple[tuple[Repair, ...], Site]]:
    """Every combination that applies, the empty one included, cheapest first."""
    found: list[tuple[tuple[Repair, ...], Site]] = [((), site)]
    for repair in COSTS:
        found += [((*made, repair), after) for made, before in found if (after := repair(before))]
    return sorted(found, key=lambda candidate: sum(COSTS[repair] for repair in candidate[0]))


def applied(repairs: Sequence[Repair], site: Site) -> Site:
    return functools.reduce(lambda so_far, repair: repair(so_far) or so_far, repairs, site)


def without_reasoning(message: Message) -> Message:
    return {key: message[key] for key in ("role", "content", "name", "tool_calls", "tool_call_id") if key in message}


def with_name_as_text(message: Message) -> Message:
    """A tool's name stays where it is: the call shows it."""
    if not message.get("name") or message["role"] == "tool":
        return message
    unnamed = {key: value for key, value in message.items() if key != "name"}
    return unnamed | {"content": joined([said("user", f"{message['name']}:"), message], " ")}


def joined(messages: Sequence[Message], separator: str) -> str | list[JSON]:
    parts = [part for message in messages for part in _parts(message)]
    if any(part["type"] != "text" for part in parts):
        return parts
    return separator.join(filter(None, map(text_of, messages)))


def _as_user(message: Message) -> Message:
    label = _LABELS.get(message["role"], f"[{message['role']}]")
    return {"role": "user", "content": joined([said("user", label), with_name_as_text(message)], "\n")}


def _merged(first: Message, second: Message) -> Message:
    if first.get("name") != second.get("name"):
        first = with_name_as_text(first)
        second = with_name_as_text(second)
    return first | second | {"role": first["role"], "content": joined([first, second], "\n\n")}


def _parts(message: Message) -> list[JSON]:
    content = message.get("content")
    return content if isinstance(content, list) else [{"type": "text", "text": content or ""}]
