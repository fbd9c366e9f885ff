"""GGUF files that have a true header and one tensor, for tests that load no model."""

import struct


def stub(architecture="llama", **numbers):
    def text(value):
        return struct.pack("<Q", len(value)) + value.encode()

    pairs = [text("general.architecture") + struct.pack("<I", 8) + text(architecture)]
    pairs += [text(f"{architecture}.{key}") + struct.pack("<II", 4, value) for key, value in numbers.items()]
    pairs += [text("tokenizer.ggml.tokens") + struct.pack("<IIQ", 9, 8, 1) + text("a")]
    tensor = text("weight") + struct.pack("<IQIQ", 1, 64, 0, 0)
    return b"GGUF" + struct.pack("<IQQ", 3, 1, len(pairs)) + b"".join(pairs) + tensor + bytes(32 + 256)


def write_tree(root, files):
    """`files` are names, or a mapping of them to bytes."""
    for name, body in (files if isinstance(files, dict) else dict.fromkeys(files, stub())).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(body)
    return root
