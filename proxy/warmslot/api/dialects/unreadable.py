"""Parts that no model can be given, such as a file that is kept on a vendor's servers."""

from warmslot.plugin import JSON, Message, Request, attachments
from warmslot.validation.fields import invalid

_TYPE = "unreadable"


def unreadable_part(what: str, param: str, problem: str) -> JSON:
    """It stands in the history until `replace_unreadable`, which knows whether it is new."""
    return {"type": _TYPE, _TYPE: (what, param, problem)}


def replace_unreadable(messages: list[Message], origin: Request) -> None:
    for attachment in attachments(messages):
        if isinstance(found := attachment.part.get(_TYPE), tuple):  # No client can send a tuple.
            what, param, problem = found
            if attachment.is_new:
                raise invalid(param, problem)
            attachment.leave_out(origin, what, "it can't be read here")
