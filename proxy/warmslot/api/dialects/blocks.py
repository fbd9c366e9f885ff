"""The base of the dialects whose reply is a row of blocks, each opened, filled and closed before the next."""

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import orjson

from warmslot.api.dialects.base import BuiltInDialect
from warmslot.pipeline.json_list import JsonList, dumps
from warmslot.plugin import JSON, Delta, Reply


def named_event(data: JSON) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), dumps(data))


@dataclass(slots=True)
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    pieces: list[str] = field(default_factory=list)
    """The text, or a call's arguments."""
    logprobs: JsonList = field(default_factory=JsonList)
    call_id: str = ""
    name: str = ""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockDialect(BuiltInDialect):
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._current: Block | None = None
        self._announced = False
        self._calls: dict[int, Block] = {}
        self._held: list[Delta] = []

    @abc.abstractmethod
    def opening(self, block: Block) -> bytes: ...

    @abc.abstractmethod
    def piece(self, block: Block, text: str, logprobs: Sequence[JSON]) -> bytes: ...

    @abc.abstractmethod
    def closing(self, block: Block) -> bytes: ...

    def take_whole(self, reply: Reply) -> None:
        """Make the blocks of a reply that was not streamed."""
        if reply.reasoning:
            self.blocks.append(Block("reasoning", 0, [reply.reasoning]))
        if reply.content:
            self.blocks.append(Block("text", len(self.blocks), [reply.content], JsonList(reply.logprobs)))
        for call in reply.tool_calls:
            function = call["function"]
            block = Block("call", len(self.blocks), [function["arguments"]], call_id=call["id"], name=function["name"])
            self.blocks.append(block)

    def delta(self, index: int, delta: Delta) -> bytes:
        data = b""
        if self.wants_no_tokens(index):
            return data
        if not self._calls:
            data = self._words(delta)
        elif delta.content or delta.reasoning:
            # A closed block can't be opened again, so words among the calls wait for the end.
            self._held.append(delta)
        for piece in delta.tool_calls:
            data += self._call(piece)
        return data

    def close_blocks(self) -> bytes:
        return b"".join(map(self._words, self._held)) + self._close()

    def _words(self, delta: Delta) -> bytes:
        data = b""
        if delta.reasoning:
            data += self._add("reasoning", delta.reasoning, ())
        if delta.content:
            data += self._add("text", delta.content, delta.logprobs)
        return data

    def _add(self, kind: Literal["reasoning", "text"], text: str, logprobs: Sequence[JSON]) -> bytes:
        data = b""
        block = self._current
        if not block or block.kind != kind:
            block = Block(kind, len(self.blocks))
            data = self._begin(block) + self._announce(block)
        block.pieces.append(text)
        block.logprobs.extend(logprobs)
        return data + self.piece(block, text, logprobs)

    def _call(self, piece: JSON) -> bytes:
        data = b""
        block = self._calls.get(piece["index"])
        if not block:
            block = self._calls[piece["index"]] = Block("call", len(self.blocks))
            data = self._begin(block)
        function = piece.get("function", {})
        block.call_id = piece.get("id") or block.call_id
        block.name += function.get("name") or ""
        # A call is announced with its first arguments, when its name is surely whole.
        if arguments := function.get("arguments"):
            data += self._announce(block) + self.piece(block, arguments, ())
            block.pieces.append(arguments)
        return data

    def _begin(self, block: Block) -> bytes:
        data = self._close()
        self.blocks.append(block)
        self._current = block
        self._announced = False
        return data

    def _announce(self, block: Block) -> bytes:
        if self._announced or block is not self._current:
            return b""
        self._announced = True
        return self.opening(block)

    def _close(self) -> bytes:
        block = self._current
        if not block:
            return b""
        data = self._announce(block) + self.closing(block)
        self._current = None
        return data


def arguments_object(arguments: str) -> Any:
    """A call that was cut short has no arguments. The reply says that it was cut."""
    try:
        is_object = isinstance(orjson.loads(arguments), dict)
    except orjson.JSONDecodeError:
        return {}
    # Passed as it was written, since parsing would round long numbers.
    return orjson.Fragment(arguments) if is_object else {}


def reasoning_tokens(reply: Reply) -> int:
    """The server counts no such thing, so this is the reasoning's share of the reply's characters."""
    calls = sum(len(call["function"]["name"]) + len(call["function"]["arguments"]) for call in reply.tool_calls)
    characters = len(reply.reasoning) + len(reply.content) + calls
    return math.ceil(reply.generated_tokens * len(reply.reasoning) / characters) if characters else 0
