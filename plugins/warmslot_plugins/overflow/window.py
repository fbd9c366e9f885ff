"""Finding a conversation's cut again, even if its client has dropped old turns since."""

import bisect
import functools

import orjson
from xxhash import xxh3_64_hexdigest

from warmslot.plugin import SYSTEM_ROLES, Request, Storage, listed_tools, text_of

HEAD_MESSAGES = 64
"""A client that drops more than this in one step has made a deep cut of its own."""
KEY_MESSAGES = 4
LOOK_BACK = 256
NAMING_CHARS = 64 * 1024
FILLER_CHARS = 64
"""A message that a repair or a client puts ahead of a window is shorter than this, and a summary is longer."""


class Window:
    """A history less its system messages, which some clients move.

    A turn is stored under its last few messages, with digests of its first ones. Each digest is of one message alone:
    a chain of digests, as `ConversationMemory` has, would change whenever the client dropped a turn.

    No text is stored, and a cut passes only to a history that has the same system prompt, tools, start and end.
    """

    def __init__(self, request: Request, preamble: int) -> None:
        self._scope = request.scope
        self._pinned = request.pinned
        self._places = [at for at, one in enumerate(request.messages) if one["role"] not in SYSTEM_ROLES]
        self._messages = [request.messages[at] for at in self._places]
        fixed = [listed_tools(request.body) or None, *map(text_of, request.messages[:preamble])]
        self._fixed = xxh3_64_hexdigest(orjson.dumps(fixed))
        self._name = functools.cache(self._digest)
        # Now, before a trim has changed any message.
        self._head = [self._name(index) for index in range(min(len(self._messages), HEAD_MESSAGES))]
        self._key = self._key_at(len(self._messages))

    def remember(self, storage: Storage, start: int) -> None:
        """`start` is the first message kept, as a place in the whole history. With 0, all are."""
        turn = {"head": self._head, "length": len(self._messages), "cut": bisect.bisect_left(self._places, start)}
        storage.put(self._scope, self._key, turn)

    def recall(self, storage: Storage) -> tuple[int | None, bool]:
        """Where the last turn's kept messages start, if they are all here, and whether the client dropped any."""
        ends = {self._key_at(end): end for end in range(len(self._messages))[-LOOK_BACK:] if end}
        stored = storage.get_many(self._scope, list(ends))
        for key, turn in sorted(stored.items(), key=lambda item: -ends[item[0]]):
            dropped = turn["length"] - ends[key]
            if not dropped and turn["head"] == self._head[: ends[key]]:
                return self._place(turn["cut"]), False
            if dropped > 0 and self._has_slid(turn["head"]):
                start = self._place(turn["cut"] - dropped) if turn["cut"] > dropped else None
                return start, True
        return None, False

    def _place(self, index: int) -> int:
        return self._places[index] if index else 0

    def _has_slid(self, former: list[str]) -> bool:
        """Whether it opens otherwise than before, with messages that came later then."""
        first = self._head[:KEY_MESSAGES]
        new = sum(len(self._text(index)) for index, name in enumerate(first) if name not in former)
        return first != former[:KEY_MESSAGES] and first[-1] in former and new < FILLER_CHARS

    def _key_at(self, end: int) -> str:
        return xxh3_64_hexdigest("".join([self._fixed, *map(self._name, range(end)[-KEY_MESSAGES:])]).encode())

    def _digest(self, index: int) -> str:
        message = self._messages[index]
        calls = [call["function"]["name"] for call in message.get("tool_calls") or ()]
        return xxh3_64_hexdigest(orjson.dumps([message["role"], self._text(index), calls]))

    def _text(self, index: int) -> str:
        """Without what other plugins have pinned to it, which may be elsewhere on the next turn."""
        text = text_of(self._messages[index])
        for pinned in self._pinned:
            text = text.replace(pinned, "")
        return text.strip()[:NAMING_CHARS]
