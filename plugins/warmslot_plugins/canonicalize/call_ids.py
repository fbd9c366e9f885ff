"""Call ids in the one form that the strictest templates take: nine letters or digits."""

import hashlib
from collections.abc import Callable

from warmslot.plugin import Message, Request
from warmslot_plugins.canonicalize.shapes import calls_of, paired, steps

LENGTH = 9


def shorten(request: Request) -> bool:
    """The messages stay the same objects, as other plugins know them by identity. Returns whether any changed."""
    is_changed = False
    for index, step in steps(request.messages):
        changes: list[tuple[Message, Message]] = []
        calls = []
        for number, (call, result) in enumerate(paired(step)):
            calls.append(call | {"id": _short(call.get("id") or f"{number} {call['function']}")})
            changes += [(result, {"tool_call_id": calls[-1]["id"]})] if result else []
        if calls:
            changes.append((step[0], {"tool_calls": calls}))
        elif step[0]["role"] == "tool":
            changes.append((step[0], {"tool_call_id": _short(step[0].get("tool_call_id", ""))}))
        if any(message | change != message for message, change in changes):
            is_changed = True
            request.report_repair("call_ids_shortened", f"messages[{index}]")
            for message, change in changes:
                message |= change
    return is_changed


def renamed(message: Message, rename: Callable[[str], str]) -> Message:
    if calls := calls_of(message):
        return message | {"tool_calls": [call | {"id": rename(call["id"])} for call in calls]}
    return message | {"tool_call_id": rename(message["tool_call_id"])} if message["role"] == "tool" else message


def _short(identity: str) -> str:
    is_short = len(identity) == LENGTH and identity.isascii() and identity.isalnum()
    return identity if is_short else hashlib.sha256(identity.encode()).hexdigest()[:LENGTH]
