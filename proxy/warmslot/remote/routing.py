"""How routers agree on where a conversation runs, without talking to each other.

Every router ranks the workers alike, by a hash of the conversation's opening. Bare servers are taken in that order.
Of Warmslots, the first few are asked whether they have met the conversation, and how busy they are. Those that
share a cache also say how long their queue is, and what it would take to move the conversation.
"""

import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import xxhash

from warmslot.plugin import JSON, Request
from warmslot.prompts.conversation import Conversation
from warmslot.shares import ScopedCache

T = TypeVar("T")

HEADER = "X-Warmslot-Conversation"
ASKED = 3
"""With this many asked, and a worker added, a conversation's holder is nearly always still among them."""
MAX_SESSIONS = 50_000
RECENT_SECONDS = 600
MAX_RECENT = 10_000
MOVE_RETURN = 1.5
"""A move must spare this many times what it costs, as a wait is only a guess at the length of others' replies."""


@dataclass(frozen=True, slots=True)
class WorkerLoad:
    """A worker's answer to a router."""

    match: int = 0
    """How many of the conversation's keys, from the least telling, it has met."""

    busy: int = 0
    conversations: int = 0

    silent_seconds: float = math.inf
    """Since it last served the conversation."""

    store: str = ""
    """Equal for workers that can take each other's snapshots from a shared cache. The rest is known only with it."""

    wait_seconds: float = 0.0
    move_seconds: float = math.inf

    @classmethod
    def of(cls, answer: JSON) -> Self:
        """A worker of an earlier release gives only the first three."""

        def seconds(name: str, default: float) -> float:
            return default if answer.get(name) is None else float(answer[name])

        return cls(
            match=int(answer["familiarity"]),
            busy=int(answer["busy"]),
            conversations=int(answer["conversations"]),
            silent_seconds=seconds("silent_seconds", math.inf),
            store=str(answer.get("store", "")),
            wait_seconds=seconds("wait_seconds", 0.0),
            move_seconds=seconds("move_seconds", math.inf),
        )


def keys_of(conversation: Conversation) -> str:
    """The value of `HEADER`, with the most telling digest first."""
    return ",".join(
        filter(None, (conversation.current, conversation.previous, conversation.first, conversation.document))
    )


def conversation_key_in(keys: str) -> str:
    """The one under which its snapshots are stored."""
    return _split(keys)[:3][-1]


def ranked(key: str, workers: dict[T, str]) -> list[T]:
    """Rendezvous hashing over the workers' names: adding a worker changes no order among the others."""
    return sorted(workers, key=lambda worker: xxhash.xxh3_64_intdigest(f"{key}\0{workers[worker]}".encode()))


def best(loads: Sequence[WorkerLoad], *, is_opening: bool) -> int:
    """The index of the load to take. They are in order of rank, which settles ties."""
    least_busy = min(range(len(loads)), key=lambda index: (loads[index].busy, loads[index].conversations))
    holder = max(range(len(loads)), key=lambda index: loads[index].match)
    if not loads[holder].match:
        return least_busy if is_opening else 0
    if is_opening:
        # Many people may open with the same words, so that is only a reason to stay if it costs little.
        return least_busy if loads[holder].busy > loads[least_busy].busy + 1 else holder
    # An agent's keys stay the same from call to call, so all workers that it has been on know them.
    holder = max(range(len(loads)), key=lambda index: (loads[index].match, -loads[index].silent_seconds))
    held = loads[holder]
    sharing = [index for index, load in enumerate(loads) if load.store == held.store]
    quickest = min(sharing, key=lambda index: (loads[index].wait_seconds, loads[index].busy))
    spared = held.wait_seconds - loads[quickest].wait_seconds
    return quickest if spared > MOVE_RETURN * held.move_seconds else holder


class SessionTable:
    """On a worker: the conversations that routers have sent here."""

    def __init__(self) -> None:
        self._known = ScopedCache[tuple[str, str], float](MAX_SESSIONS)
        self._arrivals: deque[float] = deque(maxlen=MAX_RECENT)

    def note(self, request: Request) -> None:
        keys = request.headers.get(HEADER)
        if not keys:
            return
        if not self.match(request.scope, keys):
            self._arrivals.append(time.monotonic())
        for key in _split(keys):
            self._known[request.scope, key] = time.monotonic()

    def match(self, scope: str, keys: str) -> int:
        known = [(scope, key) in self._known for key in _split(keys)]
        return len(known) - known.index(True) if any(known) else 0

    def silent_seconds(self, scope: str, keys: str) -> float | None:
        times = (self._known.get((scope, key)) for key in _split(keys))
        return next((time.monotonic() - seen for seen in times if seen is not None), None)

    def recent_conversations(self) -> int:
        while self._arrivals and self._arrivals[0] < time.monotonic() - RECENT_SECONDS:
            self._arrivals.popleft()
        return len(self._arrivals)


def _split(keys: str) -> list[str]:
    return [key[:32] for key in keys.split(",")[:4]]
