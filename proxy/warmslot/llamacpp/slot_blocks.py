"""Cutting a slot's file into blocks, and joining them again. Both hold only a few megabytes at a time.

Block 0 has the prompt and the cells. Each next one has the K and V of 256 positions, in all layers, so it stays the
same while its conversation grows, and in every conversation that was restored from it. Then the state and each
checkpoint are a block. Only block 0 and the outline depend on the slot that was saved.

The joined file is the server's own, but with its cells in the order of their positions.
"""

import contextlib
import itertools
import tempfile
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple, TypeAlias

from warmslot.llamacpp.slot_file import CHECKPOINTS_HEADER, CHECKPOINTS_MAGIC, Outline, SlotFile, parse

PIECE_BYTES = 512 * 1024
"""Bytes pass through one buffer of this size. A fresh one for each piece would take twice as long, in page faults."""
BATCH_BYTES = 4 * 1024**2
"""Of a transposed V. A block's part of one lane is too small for a read of its own, so many lanes go together."""

Piece: TypeAlias = tuple[int, bytes | memoryview]
"""A block's number, and its next bytes. They may be overwritten once the next piece is asked for."""

Fill: TypeAlias = Callable[[int, memoryview], object]
"""Fills a buffer with the next bytes of the block with that number."""

_Wanted: TypeAlias = list[tuple[int, list[range]]]
"""Blocks' numbers, each with where the file has its cells."""


class _Span(NamedTuple):
    """Bytes of the file that lie together in one block."""

    block: int
    size: int


class _Rows(NamedTuple):
    """Bytes of the file that belong to cells: `lanes` runs, each with `item` bytes for every cell."""

    groups: list[tuple[int, int]]
    """For each block in turn: its number, and how many cells it takes."""

    cells: int
    lanes: int
    item: int

    @property
    def size(self) -> int:
        return self.lanes * self.cells * self.item

    def batches(self) -> Iterator[tuple[int, memoryview]]:
        """How many lanes to take next, and a buffer of their size."""
        lane_size = self.cells * self.item
        most = min(max(BATCH_BYTES // lane_size, 1), self.lanes)
        buffer = memoryview(bytearray(most * lane_size))
        for lanes in _portions(self.lanes, most):
            yield lanes, buffer[: lanes * lane_size]


def block_sizes(outline: Outline) -> list[int]:
    sizes: Counter[int] = Counter()
    for part in _parts(outline):
        if isinstance(part, _Span):
            sizes[part.block] += part.size
        elif isinstance(part, _Rows):
            for block, cells in part.groups:
                sizes[block] += part.lanes * cells * part.item
    return list(sizes.values())


def file_size(outline: Outline) -> int:
    return sum(map(_size, _parts(outline)))


def cut(file: BufferedIOBase, parsed: SlotFile, blocks: Container[int]) -> Iterator[Piece]:
    """The bytes of these blocks, in the file's order."""
    buffer = _buffer(parsed.outline)
    runs = list(_runs(parsed))
    offset = 0
    for part in _parts(parsed.outline):
        if isinstance(part, _Span) and part.block in blocks:
            yield from _read(file, offset, part, buffer)
        elif isinstance(part, _Rows):
            wanted = [(block, own) for (block, _), own in zip(part.groups, runs, strict=True) if block in blocks]
            if part.lanes == 1:
                yield from _cut_rows(file, offset, part, wanted, buffer)
            else:
                yield from _cut_lanes(file, offset, part, wanted)
        offset += _size(part)


def join(outline: Outline, fill: Fill, file: BufferedIOBase) -> None:
    buffer = _buffer(outline)

    def copy(block: int, total: int) -> None:
        for size in _portions(total, len(buffer)):
            fill(block, buffer[:size])
            file.write(buffer[:size])

    for part in _parts(outline):
        if isinstance(part, bytes):
            file.write(part)
        elif isinstance(part, _Span):
            copy(part.block, part.size)
        elif part.lanes == 1:
            for block, cells in part.groups:
                copy(block, cells * part.item)
        else:
            _join_lanes(part, fill, file)


def drop_checkpoints(file: BufferedIOBase, positions: Sequence[int]) -> int:
    """Shorten a file in place to the checkpoints that serve these positions. Returns its new size."""
    outline = parse(file).outline
    kept = outline.serving(positions).checkpoints
    start = file_size(replace(outline, checkpoints=()))
    source = target = start + CHECKPOINTS_HEADER.size
    for checkpoint in outline.checkpoints:
        size = len(checkpoint.header) + checkpoint.size + len(checkpoint.footer)
        if checkpoint in kept:
            _move(file, source, target, size)
            target += size
        source += size
    if not kept:
        return file.truncate(start)
    file.seek(start)
    file.write(_checkpoints_header(len(kept)))
    return file.truncate(target)


def rearrange(path: Path, scratch: Path) -> Outline:
    """For the self-test: cut a file and join it in place, with its halves swapped and only its last checkpoint."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(path.open("r+b"))
        outline, order = parse(file)
        half = len(order) // 2
        blocks = [stack.enter_context(tempfile.TemporaryFile(dir=scratch)) for _ in block_sizes(outline)]
        for number, data in cut(file, SlotFile(outline, order[half:] + order[:half]), range(len(blocks))):
            blocks[number].write(data)
        for each in (file, *blocks):
            each.seek(0)
        join(outline, lambda number, buffer: blocks[number].readinto(buffer), file)
        drop_checkpoints(file, [outline.cells])
    return outline


def _parts(outline: Outline) -> Iterator[bytes | _Span | _Rows]:
    """The whole file, in order. What comes as bytes is in no block."""
    counts = list(_portions(outline.cells, outline.block_cells))
    yield _Span(0, outline.opening)
    yield _Rows([(0, count) for count in counts], outline.cells, 1, outline.cell_size)
    groups = list(enumerate(counts, 1))
    for table in outline.tables:
        yield table.header
        yield _Rows(groups, outline.cells, table.lanes, table.item)
    yield outline.empty_streams
    numbers = itertools.count(1 + len(groups))
    if outline.state:
        yield _Span(next(numbers), outline.state)
    if outline.checkpoints:
        yield _checkpoints_header(len(outline.checkpoints))
    for checkpoint in outline.checkpoints:
        yield checkpoint.header
        yield _Span(next(numbers), checkpoint.size)
        yield checkpoint.footer


def _runs(parsed: SlotFile) -> Iterator[list[range]]:
    """For each block of rows, where the file has its cells. Most often they lie together."""
    step = parsed.outline.block_cells
    for start in range(0, len(parsed.order), step):
        runs: list[range] = []
        for cell in parsed.order[start : start + step]:
            if runs and runs[-1].stop == cell:
                runs[-1] = range(runs[-1].start, cell + 1)
            else:
                runs.append(range(cell, cell + 1))
        yield runs


def _cut_rows(file: BufferedIOBase, offset: int, rows: _Rows, wanted: _Wanted, buffer: memoryview) -> Iterator[Piece]:
    for block, runs in wanted:
        for run in runs:
            yield from _read(file, offset + run.start * rows.item, _Span(block, len(run) * rows.item), buffer)


def _cut_lanes(file: BufferedIOBase, offset: int, rows: _Rows, wanted: _Wanted) -> Iterator[Piece]:
    file.seek(offset)
    for _, batch in rows.batches():
        file.readinto(batch)
        lanes = range(0, len(batch), rows.cells * rows.item)
        for block, runs in wanted:
            spans = [(run.start * rows.item, run.stop * rows.item) for run in runs]
            yield block, b"".join([batch[lane + start : lane + stop] for lane in lanes for start, stop in spans])


def _join_lanes(rows: _Rows, fill: Fill, file: BufferedIOBase) -> None:
    for lanes, batch in rows.batches():
        spans = []
        start = 0
        for block, cells in rows.groups:
            size = cells * rows.item
            fill(block, batch[start : start + lanes * size])
            spans.append((start, size))
            start += lanes * size
        for lane in range(lanes):
            file.writelines([batch[start + lane * size : start + (lane + 1) * size] for start, size in spans])


def _read(file: BufferedIOBase, offset: int, span: _Span, buffer: memoryview) -> Iterator[Piece]:
    file.seek(offset)
    for size in _portions(span.size, len(buffer)):
        file.readinto(buffer[:size])
        yield span.block, buffer[:size]


def _buffer(outline: Outline) -> memoryview:
    return memoryview(bytearray(min(PIECE_BYTES, file_size(outline))))


def _move(file: BufferedIOBase, source: int, target: int, size: int) -> None:
    """Towards the file's start, so that no byte is overwritten before it has been read."""
    if source == target:
        return
    buffer = memoryview(bytearray(min(PIECE_BYTES, size)))
    for done in range(0, size, len(buffer)):
        piece = buffer[: size - done]
        file.seek(source + done)
        file.readinto(piece)
        file.seek(target + done)
        file.write(piece)


def _checkpoints_header(count: int) -> bytes:
    return CHECKPOINTS_HEADER.pack(CHECKPOINTS_MAGIC, 1, count)


def _portions(total: int, most: int) -> Iterator[int]:
    return (min(most, total - start) for start in range(0, total, most))


def _size(part: bytes | _Span | _Rows) -> int:
    return len(part) if isinstance(part, bytes) else part.size
