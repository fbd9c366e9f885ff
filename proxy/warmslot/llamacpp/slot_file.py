"""The layout of the file in which llama-server saves a slot.

It is little-endian, with no padding:

    header       magic, version, and the length of the prompt in 4-byte words
    prompt
    attention    a cell for each token, with its position; then, layer by layer, every cell's K, and then their V
    state        of a hybrid model, its recurrent state; of a sliding-window model, the window's attention
    checkpoints  earlier copies of that state, oldest first

The file does not say which of these it has, or how wide a cell is. So each known form is tried, and one is believed
only if it accounts for every byte.
"""

import contextlib
import io
import struct
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

BLOCK_CELLS = 256
CHECKPOINTS_HEADER = struct.Struct("<4sII")
CHECKPOINTS_MAGIC = b"SCKP"

_MAGIC = b"qsgg"
_SHAPE_WORDS = {2: 2, 4: 4}
"""For each known version. Version 4 adds the rotations of K and V."""
_CELL_SIZES = (12, 20, 24)
"""A position, a count of 1 and the slot's number. Some models add two coordinates, and later builds the token."""
_STATE_MAGIC = 0xAF143CD8
_MAX_READ = 64 * 1024**2
"""The cells of two million tokens fit. A wrong guess at the layout must not read gigabytes."""
_MAX_SMALL = 4096
"""A bound on each count of streams, layers or checkpoints, and on the bytes that follow a checkpoint's state."""


class UnknownLayoutError(ValueError):
    pass


@dataclass(frozen=True, slots=True)
class Table:
    """One layer's K or V: `lanes` runs, each with `item` bytes for every cell. Only a transposed V has several."""

    header: bytes
    lanes: int
    item: int


@dataclass(frozen=True, slots=True)
class Checkpoint:
    tokens: int

    header: bytes
    """It has the slot's number. The `size` bytes of state that follow it are the same in any slot."""

    size: int
    footer: bytes


@dataclass(frozen=True, slots=True)
class Outline:
    """A file's parts, in order: the bytes of the small ones, and the sizes of the large ones.

    A file of an unknown layout is all `opening`.
    """

    opening: int
    cells: int = 0
    cell_size: int = 0
    tables: tuple[Table, ...] = ()
    empty_streams: bytes = b""
    state: int = 0
    checkpoints: tuple[Checkpoint, ...] = ()
    block_cells: int = BLOCK_CELLS

    def serving(self, positions: Collection[int]) -> Self:
        """With only the checkpoints from which the server would go on to one of these positions."""
        counts = [checkpoint.tokens for checkpoint in self.checkpoints]
        needed = {max((count for count in counts if count <= position), default=None) for position in positions}
        return replace(self, checkpoints=tuple(one for one in self.checkpoints if one.tokens in needed))


class SlotFile(NamedTuple):
    outline: Outline

    order: list[int]
    """The cells' indexes, by position. The server writes them as they lie in its cache, which others may share."""


def parse(file: io.BufferedIOBase) -> SlotFile:
    """Raises UnknownLayoutError. It reads only the cells and the headers."""
    for cell_size in _CELL_SIZES:
        with contextlib.suppress(UnknownLayoutError):
            return _Parser(file, cell_size).parse()
    raise UnknownLayoutError("no known layout accounts for all of the file")


def attention_at(file: io.BufferedIOBase, offset: int, cell_size: int) -> Outline | None:
    """The attention section that starts there, if one does. The file is left at its end."""
    parser = _Parser(file, cell_size)
    file.seek(offset)
    with contextlib.suppress(UnknownLayoutError):
        return parser.attention().outline
    return None


def _require(condition: object) -> None:
    if not condition:
        raise UnknownLayoutError


class _Parser:
    def __init__(self, file: io.BufferedIOBase, cell_size: int) -> None:
        self._file = file
        self._cell_size = cell_size
        self._end = file.seek(0, io.SEEK_END)
        file.seek(0)
        _require(self._read(4) == _MAGIC)
        version, words = self._unpack("II")
        _require(version in _SHAPE_WORDS)
        self._shape_words = _SHAPE_WORDS[version]
        self._skip(4 * words)

    def parse(self) -> SlotFile:
        outline, order = self.attention()
        start = self._file.tell()
        self._skip_if_there(self.attention)
        self._skip_if_there(self._recurrent)
        outline = replace(outline, state=self._file.tell() - start, checkpoints=self._checkpoints())
        _require(self._file.tell() == self._end)
        return SlotFile(outline, order)

    def attention(self) -> SlotFile:
        """Unless the cache is unified, it has a stream for each slot, and all but one of them are empty."""
        streams = self._count()
        cells = 0
        while not cells:
            _require(streams)
            streams -= 1
            (cells,) = self._unpack("I")
        opening = self._file.tell()
        order = self._order(cells)
        tables = self._tables(cells)
        empty_streams = self._read(4 * streams)
        _require(not any(empty_streams))
        return SlotFile(Outline(opening, cells, self._cell_size, tables, empty_streams), order)

    def _order(self, cells: int) -> list[int]:
        words = memoryview(self._read(cells * self._cell_size)).cast("i")
        step = self._cell_size // 4
        _require(set(words[1::step]) == {1})
        _require(len(set(words[step - 1 :: step])) == 1)
        positions = words[::step]
        return sorted(range(cells), key=positions.__getitem__)

    def _tables(self, cells: int) -> tuple[Table, ...]:
        """The first table's header starts with the shape of them all."""
        start = self._file.tell()
        is_transposed, layers, *_ = self._unpack("I" * self._shape_words)
        _require(is_transposed in (0, 1) and 0 < layers <= _MAX_SMALL)
        tables = []
        for number in range(2 * layers):
            lanes = 1
            if is_transposed and number >= layers:
                _, item, lanes = self._unpack("iII")
            else:
                _, item = self._unpack("iQ")
            _require(item and lanes)
            tables.append(Table(self._since(start), lanes, item))
            start = self._skip(lanes * cells * item)
        return tuple(tables)

    def _recurrent(self) -> None:
        """Its count of layers includes those of attention, so it says only how many tensors there are at most."""
        cells, _, sequences, is_transposed = self._unpack("IiII")
        _require((cells, sequences, is_transposed) == (1, 0, 0))
        for _ in range(2 * self._count()):
            _, size = self._unpack("iQ")
            self._skip(size)
            if self._peek(4) in (b"", CHECKPOINTS_MAGIC):
                return

    def _checkpoints(self) -> tuple[Checkpoint, ...]:
        if self._peek(4) != CHECKPOINTS_MAGIC:
            return ()
        _, version, count = CHECKPOINTS_HEADER.unpack(self._read(CHECKPOINTS_HEADER.size))
        _require(version == 1 and 0 < count <= _MAX_SMALL)
        return tuple(self._checkpoint() for _ in range(count))

    def _checkpoint(self) -> Checkpoint:
        """It has three blobs. The first is the state, after 8 bytes. The others are for a draft model."""
        start = self._file.tell()
        tokens, _, _, length, magic, _ = self._unpack("qiiQIi")
        _require(magic == _STATE_MAGIC and length > 8)
        header = self._since(start)
        start = self._skip(length - 8)
        for _ in range(2):
            (size,) = self._unpack("Q")
            _require(size <= _MAX_SMALL)
            self._skip(size)
        return Checkpoint(tokens, header, length - 8, self._since(start))

    def _skip_if_there(self, section: Callable[[], object]) -> None:
        start = self._file.tell()
        try:
            section()
        except UnknownLayoutError:
            self._file.seek(start)

    def _count(self) -> int:
        (count,) = self._unpack("I")
        _require(count <= _MAX_SMALL)
        return count

    def _unpack(self, fields: str) -> tuple[int, ...]:
        layout = struct.Struct(f"<{fields}")
        return layout.unpack(self._read(layout.size))

    def _read(self, size: int) -> bytes:
        _require(size <= min(self._end - self._file.tell(), _MAX_READ))
        data = self._file.read(size)
        _require(len(data) == size)
        return data

    def _peek(self, size: int) -> bytes:
        data = self._file.read(size)
        self._file.seek(-len(data), io.SEEK_CUR)
        return data

    def _since(self, start: int) -> bytes:
        size = self._file.tell() - start
        self._file.seek(start)
        return self._read(size)

    def _skip(self, size: int) -> int:
        _require(size <= self._end - self._file.tell())
        return self._file.seek(size, io.SEEK_CUR)
