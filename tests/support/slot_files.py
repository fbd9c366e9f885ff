"""Made-up files in the layout of llama-server's saved slots."""

import struct


def slot_file(rows, *, prompt=b"", slot=0, streams=1, order=None, turned=False, state=b"", checkpoints=(), **form):
    """Each of the `rows` is one position's K and V. `checkpoints` are pairs of a position and a state."""
    version = form.get("version", 4)
    order = range(len(rows)) if order is None else order
    data = [b"qsgg", struct.pack("<II", version, len(prompt) // 4), prompt, struct.pack("<I", streams)]
    data += [bytes(4 * (slot % streams)), struct.pack("<I", len(rows))]
    data += [struct.pack(f"<iI{form.get('extra', 0)}xi", position, 1, slot) for position in order]
    data += [struct.pack("<II", turned, 1), bytes(8 if version == 4 else 0)]
    data += _tables([rows[position] for position in order], turned)
    data += [bytes(4 * (streams - 1 - slot % streams)), _recurrent(state) if state else b""]
    if checkpoints:
        data += [struct.pack("<4sII", b"SCKP", 1, len(checkpoints))]
    for tokens, earlier in checkpoints:
        blob = struct.pack("<Ii", 0xAF143CD8, slot) + _recurrent(earlier)
        data += [struct.pack("<qiiQ", tokens, 0, tokens - 1, len(blob)), blob, bytes(16)]
    return b"".join(data)


def _tables(rows, turned):
    half = len(rows[0]) // 2
    keys = [struct.pack("<iQ", 1, half), *(row[:half] for row in rows)]
    values = b"".join(row[half:] for row in rows)
    if turned:
        return [*keys, struct.pack("<iII", 1, 1, half), *(values[lane::half] for lane in range(half))]
    return [*keys, struct.pack("<iQ", 1, half), values]


def _recurrent(state):
    return struct.pack("<IiIIIiQ", 1, 0, 0, 0, 1, 0, len(state)) + state


def rows_of(text):
    """A position for each character."""
    return [bytes([byte, 1, byte, 2]) for byte in text.encode()]
