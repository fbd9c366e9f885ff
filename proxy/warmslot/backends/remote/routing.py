"""How fronts agree on where a conversation runs, without talking to each other.

Every front ranks the nodes alike, by a hash of the conversation's opening. Bare servers are taken in that order.
Of Warmslots, the first few are asked whether they have met the conversation, and how busy they are.
"""

import time
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import orjson
import xxhash

from warmslot.plugin import Request

T = TypeVar("T")

HEADER = "X-Warmslot-Conversation"
ASKED = 3
"""With this many asked, and a node added, a conversation's holder is nearly always still among them."""
OPENING_CHARS = 256
MAX_VISITS = 50_000
RECENT_SECONDS = 600
MAX_RECENT = 10_000


@dataclass(frozen=True, slots=True)
class SessionKey:
    """Digests of a conversation's user messages: the first, all but the last, and all."""

    first: str
    previous: str
    current: str
    is_opening: bool

    @classmethod
    def of(cls, request: Request) -> Self:
        said = [message["content"] for message in request.messages if message["role"] == "user"]
        digest, digests = xxhash.xxh3_128(request.scope.encode()), []
        for content in said or [str(request.body.get("prompt"))[:OPENING_CHARS]]:
            digest.update(orjson.dumps(content))
            digests.append(digest.hexdigest())
        has_reply = any(message["role"] == "assistant" for message in request.messages[:-1])
        return cls(digests[0], digests[-2:][0], digests[-1], request.kind == "chat" and not has_reply)

    @property
    def keys(self) -> str:
        """The most telling first."""
        return f"{self.current},{self.previous},{self.first}"


@dataclass(frozen=True, slots=True)
class WorkerLoad:
    """A node's answer to a front."""

    familiarity: int = 0
    busy: int = 0
    conversations: int = 0


def ranked(key: str, workers: dict[T, str]) -> list[T]:
    """Rendezvous hashing over the nodes' names: adding a node changes no order among the others."""
    return sorted(workers, key=lambda worker: xxhash.xxh3_64_intdigest(f"{key}\0{workers[worker]}".encode()))


def best(offers: Sequence[WorkerLoad], *, is_opening: bool) -> int:
    """The index of the offer to take. They are in order of rank, which settles ties."""
    calmest = min(range(len(offers)), key=lambda index: (offers[index].busy, offers[index].conversations))
    holder = max(range(len(offers)), key=lambda index: offers[index].familiarity)
    if not offers[holder].familiarity:
        return calmest if is_opening else 0
    # Many people may open with the same words, so that is only a reason to stay if it costs little.
    return calmest if is_opening and offers[holder].busy > offers[calmest].busy + 1 else holder


class SessionTable:
    """On a node: the conversations that fronts have sent here."""

    def __init__(self) -> None:
        self._known: OrderedDict[tuple[str, str], None] = OrderedDict()
        self._arrivals: deque[float] = deque(maxlen=MAX_RECENT)

    def note(self, request: Request) -> None:
        if not (keys := request.headers.get(HEADER)):
            return
        if not self.familiarity(request.scope, keys):
            self._arrivals.append(time.monotonic())
        for key in _split(keys):
            self._known[request.scope, key] = None
            self._known.move_to_end((request.scope, key))
        while len(self._known) > MAX_VISITS:
            self._known.popitem(last=False)

    def familiarity(self, scope: str, keys: str) -> int:
        known = [(scope, key) in self._known for key in _split(keys)]
        return len(known) - known.index(True) if any(known) else 0

    def recent_conversations(self) -> int:
        while self._arrivals and self._arrivals[0] < time.monotonic() - RECENT_SECONDS:
            self._arrivals.popleft()
        return len(self._arrivals)


def _split(keys: str) -> list[str]:
    return [key[:32] for key in keys.split(",")[:3]]
