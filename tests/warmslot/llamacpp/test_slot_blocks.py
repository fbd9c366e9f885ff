import io
import random
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.slot_files import slot_file
from tests.support.snapshots import joined
from warmslot.llamacpp import slot_blocks
from warmslot.llamacpp.slot_file import UnknownLayoutError, parse

HYBRID = {"state": b"now", "checkpoints": [(100, b"first"), (200, b"second"), (250, b"third")]}
FORMS = st.fixed_dictionaries(
    {
        "version": st.sampled_from([2, 4]),
        "extra": st.sampled_from([0, 8, 12]),
        "turned": st.booleans(),
        "slot": st.integers(0, 2),
        "streams": st.sampled_from([1, 3]),
    }
)


def rows(count):
    source = random.Random(0)
    return [source.randbytes(6) for _ in range(count)]


def cut(data):
    parsed = parse(file := io.BytesIO(data))
    blocks = [b""] * len(slot_blocks.block_sizes(parsed.outline))
    for number, piece in slot_blocks.cut(file, parsed, range(len(blocks))):
        blocks[number] += piece
    return parsed.outline, blocks


@given(FORMS, st.sampled_from([{}, HYBRID]), st.integers(1, 700), st.integers(), st.sampled_from([5, 1000, 10**6]))
def test_joining_gives_the_file_with_its_cells_in_order(form, kind, count, seed, piece_bytes):
    order = random.Random(seed).sample(range(count), count)
    with mock.patch.multiple(slot_blocks, PIECE_BYTES=piece_bytes, BATCH_BYTES=piece_bytes):
        outline, blocks = cut(slot_file(rows(count), order=order, **form, **kind))
        data = joined(outline, blocks)
    assert data == slot_file(rows(count), **form, **kind)
    assert (list(map(len, blocks)), len(data)) == (slot_blocks.block_sizes(outline), slot_blocks.file_size(outline))


@pytest.mark.parametrize("turned", [False, True])
def test_a_conversation_that_grows_in_another_slot_and_order_keeps_its_whole_blocks(turned):
    _, before = cut(slot_file(rows(600), streams=3, turned=turned, **HYBRID))
    order = [*range(300, 700), *range(300)]
    later = HYBRID | {"state": b"later"}
    _, after = cut(slot_file(rows(700), slot=2, streams=3, order=order, turned=turned, **later))
    assert [block in after for block in before] == [False, True, True, False, False, True, True, True]


@pytest.mark.parametrize(("positions", "kept"), [([], []), ([99], []), ([201], [1]), ([100, 250], [0, 2])])
def test_only_the_checkpoints_that_serve_the_positions_are_kept(positions, kept):
    file = io.BytesIO(slot_file(rows(300), **HYBRID))
    size = slot_blocks.drop_checkpoints(file, positions)
    expected = slot_file(rows(300), state=b"now", checkpoints=[HYBRID["checkpoints"][number] for number in kept])
    assert (file.getvalue(), size) == (expected, len(expected))


def test_a_file_with_a_byte_unaccounted_for_or_a_later_version_is_unknown():
    data = slot_file(rows(3), **HYBRID)
    ends = {len(slot_file(rows(3))), len(slot_file(rows(3), state=b"now"))}
    files = [data[:size] for size in range(len(data)) if size not in ends]
    for unknown in [*files, data + b"\0", data + b"SDFT\1\0\0\0", slot_file(rows(3), version=5)]:
        with pytest.raises(UnknownLayoutError):
            parse(io.BytesIO(unknown))
