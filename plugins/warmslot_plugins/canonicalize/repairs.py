"""The known repairs of a history, and the one order in which they are made: `REPAIRS`.

Each takes one step of the history, and returns None where it has nothing to change. Its name is what the client is
told. Two modules choose among them: `roles` by trying the template beforehand, and `last_resorts` after a refusal.
"""

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import orjson

from warmslot.plugin import JSON, SYSTEM_ROLES, Message, Request, has_media, reasoning_of, text_of
from warmslot_plugins.canonicalize.probe import said
from warmslot_plugins.canonicalize.shapes import calls_of, is_whole, paired, steps

OPENER = "(The conversation begins.)"
BRIDGE = "(Noted.)"
NUDGE = "(Go on.)"
NO_RESULT = "(This call did not run.)"
NO_TEXT = "(Nothing was said.)"
SHORT_ID_LENGTH = 9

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
    if not any(map(reasoning_of, site.step)):
        return None
    return replace(site, step=list(map(_without_reasoning, site.step)))


def empty_message_filled(site: Site) -> Site | None:
    first = site.step[0]
    if first.get("content") or calls_of(first) or (site.ends and first["role"] == "assistant"):
        return None
    return site.with_first(first | {"content": NO_TEXT})


def arguments_wrapped(site: Site) -> Site | None:
    def whole(call: JSON) -> JSON:
        function = call["function"]
        if is_whole(function):
            return call
        cut = {"cut_off_arguments": function["arguments"]} if function["arguments"] else {}
        return call | {"function": function | {"arguments": orjson.dumps(cut).decode()}}

    calls = calls_of(site.step[0])
    wrapped = list(map(whole, calls))
    return site.with_first(site.step[0] | {"tool_calls": wrapped}) if wrapped != calls else None


def call_ids_shortened(site: Site) -> Site | None:
    """The strictest templates take only ids of nine letters or digits, and the server makes longer ones."""
    first = site.step[0]
    if first["role"] == "tool":
        return _with_fields(site, [(first, {"tool_call_id": _short(first.get("tool_call_id", ""))})])
    calls = []
    changes: list[tuple[Message | None, JSON]] = []
    for number, (call, result) in enumerate(paired(site.step)):
        short = _short(call.get("id") or f"{number} {call['function']}")
        calls.append(call | {"id": short})
        changes.append((result, {"tool_call_id": short}))
    return _with_fields(site, [(first, {"tool_calls": calls}), *changes]) if calls else None


def results_named(site: Site) -> Site | None:
    links = [
        (result, {"name": call["function"]["name"], "tool_call_id": call.get("id", "")})
        for call, result in paired(site.step)
    ]
    return _with_fields(site, links)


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
        asking = said("assistant", "") if step else site.step[0]
        step.append(asking | {"tool_calls": [call]})
        if result:
            step.append(result)
    return replace(site, step=step)


def calls_as_text(site: Site) -> Site | None:
    def spelled(message: Message) -> Message:
        calls = calls_of(message)
        if not calls:
            return message
        text = with_name_as_text(message)
        lines = (f"[Tool call] {one['function']['name']} {one['function']['arguments']}" for one in calls)
        return {"role": "assistant", "content": joined([text, said("assistant", "\n".join(lines))], "\n")}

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
    if later in SYSTEM_ROLES:
        return replace(site, step=[*site.step, said("user", OPENER)]) if site.ends and not site.has_user else None
    if later == "user" or (earlier in (None, "user") and site.has_user):
        return None
    return replace(site, step=[said("user", NUDGE if site.has_user else OPENER), *site.step])


def empty_prefill_dropped(site: Site) -> Site | None:
    last = site.step[-1]
    is_empty = last["role"] == "assistant" and not (last.get("content") or calls_of(last) or reasoning_of(last))
    is_all = len(site.step) == 1 and not site.before
    return replace(site, step=site.step[:-1]) if site.ends and is_empty and not is_all else None


REPAIRS: dict[Repair, int | None] = {
    call_ids_shortened: None,
    results_named: None,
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
"""In order, each with a cost: how far it takes a history from what the client meant.

One with no cost mends ids or names, which a step's shape does not show, so it is made `everywhere` or nowhere.
"""


def candidates(site: Site) -> list[tuple[tuple[Repair, ...], Site]]:
    """Every combination that applies, the empty one included, cheapest first."""
    costs = {repair: cost for repair, cost in REPAIRS.items() if cost}
    found: list[tuple[tuple[Repair, ...], Site]] = [((), site)]
    for repair in costs:
        for made, before in list(found):
            after = repair(before)
            if after:
                found.append(((*made, repair), after))
    return sorted(found, key=lambda candidate: sum(costs[repair] for repair in candidate[0]))


def applied(chosen: Collection[Repair], site: Site) -> Site:
    for repair in REPAIRS:
        if repair in chosen:
            site = repair(site) or site
    return site


def everywhere(chosen: Collection[Repair], request: Request) -> None:
    """For repairs that add and drop no message. Each stays the same object, as plugins know them by identity."""
    for repair in filter(chosen.__contains__, REPAIRS):
        for index, step in steps(request.messages):
            site = repair(Site([], step, has_user=True))
            if not site:
                continue
            request.report_repair(repair.__name__, f"messages[{index}]")
            for message, repaired in zip(step, site.step, strict=True):
                message.clear()
                message.update(repaired)


def with_name_as_text(message: Message) -> Message:
    """A tool's name stays where it is: the call shows it."""
    if not message.get("name") or message["role"] == "tool":
        return message
    unnamed = {key: value for key, value in message.items() if key != "name"}
    return unnamed | {"content": joined([said("user", f"{message['name']}:"), message], " ")}


def joined(messages: Sequence[Message], separator: str) -> str | list[JSON]:
    if any(map(has_media, messages)):
        return [part for message in messages for part in _parts(message)]
    return separator.join(filter(None, map(text_of, messages)))


def _with_fields(site: Site, changes: Sequence[tuple[Message | None, JSON]]) -> Site | None:
    """With new fields in some of the step's messages, if that changes any."""
    fields = {id(message): new for message, new in changes}
    step = [message | fields.get(id(message), {}) for message in site.step]
    return replace(site, step=step) if step != site.step else None


def _without_reasoning(message: Message) -> Message:
    return {key: message[key] for key in ("role", "content", "name", "tool_calls", "tool_call_id") if key in message}


def _short(identity: str) -> str:
    is_short = len(identity) == SHORT_ID_LENGTH and identity.isascii() and identity.isalnum()
    return identity if is_short else hashlib.sha256(identity.encode()).hexdigest()[:SHORT_ID_LENGTH]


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
