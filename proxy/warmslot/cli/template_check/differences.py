"""Where two renderings of a chat differ, and whether a model would notice."""

import difflib
import enum
import re
from dataclasses import dataclass, field

MARKER = re.compile(r"<[^<>\s]+>|\[[A-Z_/]+\]")
PIECE = re.compile(rf"{MARKER.pattern}|\w+|.", re.DOTALL)
JOINED_PIECES = 4
"""Changes with no more than this between them are shown as one."""
LEAD_PIECES = 6


class Kind(enum.StrEnum):
    REFUSAL = "a refusal"
    MARKER = "another marker"
    LOST_TEXT = "lost text"
    ADDED_TEXT = "added text"
    OTHER_TEXT = "other text"
    SPACING = "spacing"


@dataclass(frozen=True)
class Difference:
    kind: Kind
    reference: str
    server: str

    lead: str = field(default="", compare=False)
    """What both have before it."""

    @property
    def matters(self) -> bool:
        return self.kind is not Kind.SPACING


def differences(reference: str, server: str) -> list[Difference]:
    ours, theirs = PIECE.findall(reference), PIECE.findall(server)
    matcher = difflib.SequenceMatcher(None, ours, theirs, autojunk=False)
    found = []
    for group in matcher.get_grouped_opcodes(JOINED_PIECES // 2):
        changes = [opcode for opcode in group if opcode[0] != "equal"]
        _, start, _, their_start, _ = changes[0]
        _, _, end, _, their_end = changes[-1]
        wanted = "".join(ours[start:end])
        given = "".join(theirs[their_start:their_end])
        lead = "".join(ours[max(start - LEAD_PIECES, 0) : start])
        found.append(Difference(_kind_of(wanted, given), wanted, given, lead))
    return found


def _kind_of(reference: str, server: str) -> Kind:
    if _solid(reference) == _solid(server):
        return Kind.SPACING
    wanted, given = (_solid(MARKER.sub("", text)) for text in (reference, server))
    if bool(wanted) != bool(given):
        return Kind.LOST_TEXT if wanted else Kind.ADDED_TEXT
    return Kind.OTHER_TEXT if MARKER.findall(reference) == MARKER.findall(server) else Kind.MARKER


def _solid(text: str) -> str:
    return "".join(text.split())
