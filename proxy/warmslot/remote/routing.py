"""How routers agree on where a conversation runs, without talking to each other.

Every router ranks the workers alike, by a hash of the conversation's opening. Bare servers are taken in that order.
Of Warmslots, the first few are asked whether they have met the conversation, and how busy they are.
"""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import xxhash

from warmslot.plugin import Request
from warmslot.prompts.conversation import Conversation
from warmslot.shares import ScopedCache

T = TypeVar("T")

HEADER = "X-Warmslot-Conversation"
ASKED = 3
"""With this many asked, and a worker added, a conversation's holder is nearly always still among them."""
MAX_SESSIONS = 50_000
RECENT_SECONDS = 600
MAX_RECENT = 10_000


@dataclass(frozen=True, slots=True)
class WorkerLoad:
    """A worker's answer to a router."""

    match: int = 0
    """How many of the conversation's keys, from the least telling, it has met."""

    busy: int = 0
    conversations: int = 0


def keys_of(conversation: Conversation) -> str:
    """The value of `HEADER`, with the most telling digest first."""
    return f"{conversation.current},{conversation.previous},{conversation.first}"


def ranked(key: str, workers: dict[T, str]) -> list[T]:
    """Rendezvous hashing over the workers' names: adding a worker changes no order among the others."""
    return sorted(workers, key=lambda worker: xxhash.xxh3_64_intdigest(f"{key}\0{workers[worker]}".encode()))


def best(loads: Sequence[WorkerLoad], *, is_opening: bool) -> int:
    """The index of the load to take. They are in order of rank, which settles ties."""
    least_busy = min(range(len(loads)), key=lambda index: (loads[index].busy, loads[index].conversations))
    holder = max(range(len(loads)), key=lambda index: loads[index].match)
    if not loads[holder].match:
        return least_busy if is_opening else 0
    # Many people may open with the same words, so that is only a reason to stay if it costs little.
    return least_busy if is_opening and loads[holder].busy > loads[least_busy].busy + 1 else holder


class SessionTable:
    """On a worker: the conversations that routers have sent here."""

    def __init__(self) -> None:
        self._known = ScopedCache[tuple[str, str], None](MAX_SESSIONS)
        self._arrivals: deque[float] = deque(maxlen=MAX_RECENT)

    def note(self, request: Request) -> None:
        keys = request.headers.get(HEADER)
        if not keys:
            return
        if not self.match(request.scope, keys):
            self._arrivals.append(time.monotonic())
        for key in _split(keys):
            self._known[request.scope, key] = None

    def match(self, scope: str, keys: str) -> int:
        known = [(scope, key) in self._known for key in _split(keys)]
        return len(known) - known.index(True) if any(known) else 0

    def recent_conversations(self) -> int:
        while self._arrivals and self._arrivals[0] < time.monotonic() - RECENT_SECONDS:
            self._arrivals.popleft()
        return len(self._arrivals)


def _split(keys: str) -> list[str]:
    return [key[:32] for key in keys.split(",")[:3]]
