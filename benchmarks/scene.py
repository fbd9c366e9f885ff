"""What a workload's script has to hand: prose, a contender, and a client that keeps a record."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from benchmarks.contenders import Contender
from benchmarks.prose import Prose
from benchmarks.ruler import Ruler
from warmslot.plugin import JSON, Message


@dataclass(frozen=True)
class Exchange:
    body: JSON
    answer: JSON
    seconds: float
    new: tuple[Message, ...]

    follows: "Exchange | None"
    """The conversation's previous turn."""

    @property
    def waited(self) -> int:
        return int(self.answer["timings"]["prompt_n"])

    @property
    def was_cut(self) -> bool:
        return bool(self.answer["choices"][0]["finish_reason"] == "length")


class Scene:
    def __init__(self, contender: Contender, ruler: Ruler, seed: int) -> None:
        self.contender = contender
        self.ruler = ruler
        self.prose = Prose(ruler, seed)
        self.random = random.Random(seed)
        self.exchanges: list[Exchange] = []
        self.refused = 0

    def conversation(self, system: str, model: str | None = None) -> "Conversation":
        return Conversation(self, system, model or self.contender.rig.names[0])

    def ask(
        self, body: JSON, session: str, new: Sequence[Message] = (), follows: Exchange | None = None
    ) -> Exchange | None:
        """None if the prompt is refused as too long."""
        body, started = {"temperature": 0, "model": self.contender.rig.names[0]} | body, time.perf_counter()
        if not (answer := self.contender.chat(body, session)):
            self.refused += 1
            return None
        self.exchanges.append(Exchange(body, answer, time.perf_counter() - started, tuple(new), follows))
        return self.exchanges[-1]

    def user(self, tokens: int) -> Message:
        return {"role": "user", "content": self.prose.passage(tokens)}


@dataclass
class Conversation:
    """Like most chat clients, it trims each reply and drops its reasoning."""

    scene: Scene
    system: str
    model: str
    history: list[Message] = field(default_factory=list)
    last: Exchange | None = None

    def send(self, new: Message, fields: JSON) -> Message:
        """Return the reply as the server gave it. The client's own form of it is `history[-1]`."""
        self.history.append(new)
        body = {"messages": [{"role": "system", "content": self.system}, *self.history], "model": self.model} | fields
        if not (exchange := self.scene.ask(body, f"session-{id(self)}", [new], self.last)):
            self.history.append({"role": "assistant", "content": "Yes"})
            return self.history[-1]
        self.last = exchange
        reply: Message = exchange.answer["choices"][0]["message"]
        self.history.append({"role": "assistant", "content": (reply.get("content") or "").strip()})
        return reply
